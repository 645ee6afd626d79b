"""What an environment returns, brought to the shape and the type that its space declares."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_axiom.runtime.spaces.sets import check_count, with_flags
from sb3_axiom.spaces import Leaf

NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_OLD_API = (
    "the env follows Gym's old API, in which {}. In Gymnasium's, reset(self, *, seed=None, options=None) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)"
)


class BadValue(ValueError):
    """The environment returned something that cannot be learned from."""


def reset_env(env: Any, **arguments: Any) -> tuple[Any, Any]:
    """``env.reset(**arguments)``. An observation alone could pass for the pair, if it has two entries."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if found := re.search(r"reset\(\) got an unexpected keyword argument ('seed'|'options')", str(error)):
            raise BadValue(_OLD_API.format(f"reset takes no {found[1]}")) from error
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise BadValue(_OLD_API.format("reset returns the observation alone"))
    return result[0], result[1]


def refuse_old_step(error: ValueError) -> None:
    """Name the cause, if this is Python's error on unpacking the result of ``step``. Any wrapper may have met it first."""
    if "unpack (expected 5, got 4)" in str(error):
        raise BadValue(_OLD_API.format("step returns four values")) from error


def reshaped(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """``value`` in ``shape`` if only axes of length 1 tell them apart, and otherwise in its own."""
    array = np.asarray(value)
    if array.shape != shape and array.squeeze().shape == tuple(length for length in shape if length != 1):
        return array.reshape(shape)
    return array


def fitted(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype, n_envs: int | None = None) -> np.ndarray:
    """One part of an observation, or of a batch from ``n_envs``, as a new array: the env may write into its own again."""
    array, wanted = np.asarray(value), shape if n_envs is None else (n_envs, *shape)
    if array.shape != wanted and (array := reshaped(array, wanted)).shape != wanted:
        batch = "" if n_envs is None else f" for each of {n_envs} env(s)"
        raise BadValue(f"the env's observation {name!r} has shape {array.shape}, but its space declares {shape}{batch}")
    given = array.dtype
    if given is dtype or dtype.kind == "f":
        return array.astype(dtype, "C")
    if given.kind == "f" and not np.isfinite(array).all():
        raise BadValue(f"the env's observation {name!r} holds {array[~np.isfinite(array)][0]}, not a finite number")
    cast = array.astype(dtype, "C")
    # Comparing bytes is several times as quick, and tells only -0.0 from 0 wrongly.
    if cast.astype(given).tobytes() != array.tobytes() and (cast != array).any():
        warnings.warn(
            f"the env's observation {name!r} has a fraction, or a number too large, which is cut to fit its space's "
            f"{dtype}; round it in the env, or declare a Box of floats",
            stacklevel=1,
        )
    return cast


def padded_rows(leaf: Leaf, rows: Any, action_space: Any) -> np.ndarray:
    """The rows of one of the env's Sequences, in the leaf's shape."""
    try:
        table = with_flags(leaf, rows, leaf.shape[0])
        if leaf.shape[0]:  # A recording has no limit.
            check_count(leaf, len(table), None if getattr(action_space, "n", None) == leaf.shape[0] else False)
    except ValueError as error:
        raise BadValue(f"the env's {error}") from None
    return table


def part(observation: Any, name: Any) -> Any:
    """One entry of a Dict or Tuple observation."""
    try:
        return observation[name]
    except (LookupError, TypeError):
        raise missing_part(name) from None


def missing_part(name: Any) -> BadValue:
    return BadValue(f"the env's observation has no {name!r}, which its space declares")


def one_each(name: str, value: Any, n_envs: int) -> np.ndarray:
    """A step's rewards or ends, with one axis."""
    array = np.asarray(value)
    if array.size != n_envs or array.dtype.kind not in "biuf":
        raise BadValue(f"the env's {name} must be one number{' for each env' * (n_envs > 1)}, not {value!r:.80}")
    return array.reshape(n_envs)


def check_finite(name: str, value: Any) -> float:
    """A reward or a score of one env, as a float."""
    number = float(value if isinstance(value, NUMBERS) else one_each(name, value, 1).item())
    if not math.isfinite(number):
        raise BadValue(f"the env's {name} is {number}, not a finite number")
    return number


def warn_of_lost_ends() -> None:
    warnings.warn(
        "each episode's last observation is the same as the next one's first, so it has probably been lost: have the "
        "env return a new array each time, and a VecEnv put the last one in info['terminal_observation']",
        stacklevel=1,
    )
