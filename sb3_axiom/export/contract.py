"""What an ONNX file takes and gives, and what lies between its raw inputs and the policy."""

import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.checks import check_integer, check_option
from sb3_axiom.envs.normalization import Statistics, statistics_of
from sb3_axiom.envs.pipeline import Pipeline, active_wrappers
from sb3_axiom.runtime.policy import STATE_KEY, input_dtype
from sb3_axiom.runtime.spaces.leaves import channels_last
from sb3_axiom.runtime.spaces.sets import for_file, presence_key
from sb3_axiom.runtime.state import ACTION_OFFSET
from sb3_axiom.spaces import MASK_KEY, Arrays, Description, Leaf, ObservationCodec
from sb3_axiom.spaces.description import describe
from sb3_axiom.stock.checkpoints import read_normalizer
from sb3_axiom.stock.views import is_axiom, view_of

OUTPUTS = ("action", "parameters", "q_values", "quantiles", "valid", "next_state")
#: The outputs with an entry for each action.
BY_ACTION = ("q_values", "quantiles")
#: Wrappers that the file or ``OnnxPolicy`` takes the place of.
_REPLACED = ("VecNormalize", "VecFrameStack", "VecTransposeImage")


class Contract:
    """The contract of one file. The arguments are those of ``export_onnx``.

    A raw observation has its images transposed first, and is normalised second.
    """

    def __init__(self, model: BaseAlgorithm, vec_normalize: Any, frame_stack: int | None, channels: str | None) -> None:
        self.view = view = view_of(model)
        self.masked = view.is_masked
        #: The observation as the policy takes it, and the action.
        self.seen, self.actions = view.codecs
        pipeline, is_unknown = view.pipeline, view.met_unknown_wrappers
        self.statistics = _statistics(view.statistics, vec_normalize, pipeline, is_unknown)
        self.transposed = self._transposed(pipeline, channels, is_unknown)
        self.stacking = self._stacking(pipeline, frame_stack)
        self.wrappers = _wrappers_to_reproduce(pipeline or {})
        #: The observation as the file takes it.
        self.raw = ObservationCodec(_with_bounds(self.seen, self.to_raw))
        #: For each normalised leaf, its mean and standard deviation.
        self.moments: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._padding: dict[str, list[Any]] = {}
        for key, moments in (self.statistics or {}).get("observations", {}).items():
            self._add_moments(key, moments)

        self.budget, self.max_change = (
            view.budget,
            getattr(model, "max_change", None) if is_axiom(type(model)) else None,
        )
        for constraint in view.constraints(model.policy):
            for key in (key for key in self.moments if constraint.keys is None or key in constraint.keys):
                raise ValueError(f"vec_normalize would normalise {key!r}, which {constraint.purpose}")

        self.constraints = [type(x).__name__ for x in view.constraints(model.policy)[bool(self.actions.n_branches) :]]
        if (stages := view.stages(model.policy)) and self.moments:
            raise ValueError(
                "this model's memory or stages take the observation in the env's units; give no vec_normalize"
            )

        #: Each input's type and shape, by leaf name.
        self.inputs = {leaf.name: (input_dtype(leaf), leaf.shape) for leaf in self.raw.inputs}
        if self.masked or self.raw.mask:
            self.inputs[MASK_KEY] = (np.dtype(bool), (self.raw.mask.size if self.raw.mask else self.actions.n_actions,))
        self.input_names = {key: key for key in self.inputs}
        #: The inputs whose second axis is free, for the rows of a set, with that axis's name.
        self.row_axes: dict[str, str] = {}
        for leaf in self.raw.sets:
            self._add_set(leaf)
        for key in self.inputs.keys() & ({*OUTPUTS, "", "state"} if stages else {*OUTPUTS[:-1], ""}):
            free = (f"{key}_{n}" for n in range(2, len(self.inputs) + 3) if f"{key}_{n}" not in self.inputs)
            self.input_names[key] = next(free)
        self.state_size = stages.size if stages else 0
        if stages:
            self.inputs[STATE_KEY], self.input_names[STATE_KEY] = (np.dtype(np.float32), (stages.size,)), "state"

    def _add_set(self, leaf: Leaf) -> None:
        if leaf.name in self.moments or self.stacking:
            raise ValueError(f"{leaf.name!r} is a set of rows, which takes neither vec_normalize nor frame_stack")
        keys = [leaf.name, *[MASK_KEY] * (leaf.by_row and self.masked)]
        if leaf.row is not None:
            if (key := presence_key(leaf)) in self.inputs:
                raise ValueError(
                    f"the file needs the name {key!r} for the rows of {leaf.name!r}; rename that observation"
                )
            self.input_names[key] = key
            keys.append(key)
        self.row_axes |= dict.fromkeys(keys, "rows" if leaf.by_row else f"rows_{self.raw.sets.index(leaf)}")

    def ports(self, raw: Arrays) -> Arrays:
        """A batch by the names of the file's inputs, in their order."""
        arrays = for_file(self.raw.sets, raw)
        return {name: arrays[key] for key, name in self.input_names.items()}

    def _transposed(self, pipeline: Pipeline | None, channels: str | None, is_unknown: bool) -> list[str]:
        check_option("channels", channels, (None, "first", "last"))
        images = [leaf for leaf in self.seen.inputs if leaf.is_image]
        first = [leaf.name for leaf in images if not channels_last(leaf.shape)]
        if channels and not images:
            raise ValueError(f"channels={channels!r} was given, but the observation has no image")
        if channels == "first" and len(first) < len(images):
            raise ValueError("channels='first' was given, but the model's env gave its images with their channels last")
        if channels:
            return first if channels == "last" else []
        is_unknown |= pipeline is not None and "transposed" not in pipeline  # A run's config does not tell either.
        if is_unknown and first:
            _warn(
                "SB3's zip does not say how the env laid out its images, so the file takes them with their channels "
                "last; confirm or change that with channels='last' or 'first' (--channels)"
            )
        return first if is_unknown else (pipeline or {}).get("transposed", [])

    def _stacking(self, pipeline: Pipeline | None, n: int | None) -> dict[str, Any] | None:
        recorded = (pipeline or {}).get("frame_stack")
        if n is not None:
            check_integer("frame_stack", n, 1)
        if recorded and n not in (None, recorded["n"]):
            raise ValueError(f"frame_stack={n} was given, but the model was trained on {recorded['n']} frames")
        n = recorded["n"] if recorded else n
        if n in (None, 1):
            return None
        axes = {}
        for leaf in self.seen.leaves:
            # VecFrameStack's own choice: an image's channels, and otherwise the last axis.
            usual = 0 if leaf.is_image and not channels_last(leaf.shape) else len(leaf.shape) - 1
            axis = axes[leaf.name] = (recorded or {}).get("axes", {}).get(leaf.name, usual)
            if leaf.kind != "box" or leaf is self.seen.mask or not leaf.shape or leaf.shape[axis] % n:
                raise ValueError(f"observation {leaf.name!r}, of shape {leaf.shape}, cannot be a stack of {n} frames")
        if pipeline and not recorded and "VecFrameStack" not in pipeline["vec_wrappers"]:
            raise ValueError(f"frame_stack={n} was given, but the model was trained with no VecFrameStack")
        return {"n": n, "axes": axes}

    def _add_moments(self, key: str, moments: dict[str, Any]) -> None:
        assert self.statistics is not None
        mean, std = np.array(moments["mean"]), np.sqrt(np.array(moments["var"]) + self.statistics["epsilon"])
        shapes = {leaf.name: leaf.shape for leaf in self.seen.leaves}
        if key in shapes and self.stacking and mean.shape != shapes[key] and mean.ndim == len(shapes[key]):
            # The frames were normalised and then stacked on zeros, which in raw units are the mean.
            self._padding[key] = self.to_raw(key, mean).astype(np.float32).tolist()
            mean, std = (np.concatenate([x] * self.stacking["n"], self.stacking["axes"][key]) for x in (mean, std))
        if mean.shape != shapes.get(key):
            raise ValueError(
                f"VecNormalize has statistics of shape {np.shape(moments['mean'])} for {key!r}, and the model takes "
                f"{shapes}; if a VecFrameStack came after it, give its size as frame_stack (--frame-stack)"
            )
        self.moments[key] = mean, std

    @property
    def clip(self) -> float:
        """The limit on a normalised value."""
        return self.statistics["clip_obs"] if self.statistics else math.inf

    def to_raw(self, key: str, values: np.ndarray) -> np.ndarray:
        """A leaf's array, or a batch of them, from the policy's layout to the environment's."""
        return np.moveaxis(values, -3, -1) if key in self.transposed else values

    def to_seen(self, raw: Arrays) -> Arrays:
        """What the wrappers make of a batch of the file's inputs, computed as they do."""
        seen = {}
        for leaf in self.seen.leaves:
            values = np.moveaxis(raw[leaf.name], -1, 1) if leaf.name in self.transposed else raw[leaf.name]
            seen[leaf.name] = values = values if leaf.has_rows else values.reshape(len(values), *leaf.shape)
            if leaf.name in self.moments:
                mean, std = self.moments[leaf.name]
                seen[leaf.name] = np.clip((values - mean) / std, -self.clip, self.clip).astype(np.float32)
        return seen

    def describe(self) -> dict[str, Any]:
        """The part of the file's metadata that a caller needs."""
        optional = {
            "budget": self.budget and self.budget.terms,
            "constraints": self.constraints,
            "max_change": self.max_change is not None and [x if x < math.inf else None for x in self._max_changes()],
            "state": self.state_size and {"size": self.state_size, "action_offset": ACTION_OFFSET},
        }
        return {
            "observation_space": self.raw.description,
            "action_space": self.actions.description,
            "inputs": {key: name for key, name in self.input_names.items() if key != STATE_KEY},
            "masked": self.masked,
            "normalized": list(self.moments),
            "frame_stack": self.stacking and self._describe_frames(self.stacking["n"], self.stacking["axes"]),
            "wrappers": self.wrappers,
        } | {name: value for name, value in optional.items() if value}

    def _max_changes(self) -> list[float]:
        return np.broadcast_to(np.array(self.max_change).ravel(), self.actions.n_parameters).astype(float).tolist()

    def _describe_frames(self, n: int, seen_axes: dict[str, int]) -> dict[str, Any]:
        axes = {key: (axis - 1) % 3 if key in self.transposed else axis for key, axis in seen_axes.items()}
        # VecFrameStack repeats each bound in place, although the frames lie end to end.
        space = _with_bounds(self.raw, lambda key, bound: bound.take(range(0, bound.shape[axes[key]], n), axes[key]))
        return {"n": n, "axes": axes, "frame_space": space, "padding": self._padding}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)


def _with_bounds(codec: ObservationCodec, change: Callable[[str, np.ndarray], np.ndarray]) -> Description:
    """A flat observation space with the bounds of each Box, and so its shape, changed."""

    def part(leaf: Leaf, description: Description) -> Description:
        if leaf.kind != "box":
            return description
        low, high = (change(leaf.name, bound) for bound in leaf.typed_bounds())
        return description if low.shape == leaf.shape else describe(spaces.Box(low, high, dtype=leaf.dtype.type))

    if not codec.is_dict:
        return part(codec.leaves[0], codec.description)
    pairs = zip(codec.leaves, codec.description["spaces"], strict=True)
    return {**codec.description, "spaces": [[key, part(leaf, description)] for leaf, (key, description) in pairs]}


def _statistics(
    statistics: Statistics | None, given: Any, pipeline: Pipeline | None, is_unknown: bool
) -> Statistics | None:
    if isinstance(given, str | os.PathLike):
        given = read_normalizer(Path(given))
    if isinstance(given, VecNormalize):
        # Not an error, since a stock model may have been loaded with a bare env.
        if pipeline and statistics is None and "VecNormalize" not in pipeline["vec_wrappers"]:
            _warn("the model's env had no VecNormalize, so vec_normalize is right only if it was trained in another")
        return statistics_of(given)
    if given is not None and given is not False:
        raise TypeError(f"vec_normalize must be a VecNormalize, the path of a saved one, False or None, not {given!r}")
    if statistics is not None and given is False:
        raise ValueError("vec_normalize=False was given, but the model was trained under VecNormalize")
    if statistics is None and "VecNormalize" in (pipeline or {}).get("vec_wrappers", ()):
        raise ValueError("the model was trained under VecNormalize; give its statistics as vec_normalize")
    if statistics is None and is_unknown and given is None:
        _warn(
            "SB3's zip does not say whether the model was trained under VecNormalize, so the file normalises nothing; "
            "give the statistics as vec_normalize (--vec-normalize), or False (--no-vec-normalize) if there were none"
        )
    return statistics


def _wrappers_to_reproduce(pipeline: Pipeline) -> list[str]:
    names = active_wrappers(pipeline)
    replaced = sorted(names.index(name) for name in _REPLACED if name in names)
    kept = [name for index, name in enumerate(names) if index not in replaced]
    if kept:
        _warn(
            f"the model was trained behind {', '.join(kept)}, which the file does not hold: its caller must do the same"
        )
    if replaced and (outside := [name for index, name in enumerate(names[: replaced[-1]]) if index not in replaced]):
        _warn(
            f"{', '.join(outside)} came after {names[replaced[-1]]}, which the file takes the place of, so the file is "
            "right only if that left observations as they were"
        )
    return kept
