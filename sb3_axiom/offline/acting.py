"""Any kind of policy, asked what it would have done on each step of a log."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_axiom.data import Transitions, prepare
from sb3_axiom.data.recording import checked_policy, predictor
from sb3_axiom.export import load_safetensors
from sb3_axiom.files.fit_folder import policy_in
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import CHUNK
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import build, describe
from sb3_axiom.zoo.runs.trained import load_trained


def opened(policy: Any) -> Any:
    """Something with ``predict``, or a function."""
    if isinstance(policy, str | os.PathLike):
        path = policy_in(Path(policy))
        loaders: dict[str, Any] = {".onnx": OnnxPolicy, ".safetensors": load_safetensors}
        policy = loaders.get(path.suffix.lower(), lambda path: load_trained(path).model)(path)
    policy = checked_policy(policy)
    if getattr(policy, "frames", None) is not None:
        raise ValueError(
            "this file stacks frames, which estimate does not; give the model, and a log of stacked frames"
        )
    return policy


def _spaces_of(policy: Any) -> tuple[spaces.Space | None, spaces.Space | None]:
    if isinstance(policy, OnnxPolicy):
        return build(policy.observation_codec.description), build(policy.action_codec.description)
    return getattr(policy, "observation_space", None), getattr(policy, "action_space", None)


def prepared_for(policy: Any, source: Any) -> tuple[Transitions, spaces.Space, spaces.Space]:
    """The log in the policy's terms, and its spaces: with every input that the log has, whichever the policy reads."""
    log, _, actions = prepare(source, *_spaces_of(policy), codebook=getattr(policy, "codebook", None))
    return prepare(log, None, actions)


def actions_on(policy: Any, logged: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The policy's encoded actions in each observation and in the next. They may lie outside the log's action space."""
    steps, codec = logged.steps, logged.observation_codec
    if (space := _spaces_of(policy)[0]) is not None:
        codec = ObservationCodec(describe(space))
        steps = logged.log.encode(codec, logged.action_codec, "log")
    mask = logged.steps.observations.get(MASK_KEY)
    here, there, cuts = dict(steps.observations), dict(steps.next_observations), np.flatnonzero(logged.is_cut)
    if space is None and (codebook := logged.log.codebook) and any(column.offset for column in codebook.inputs):
        raw = replace(codebook, inputs=[replace(column, offset=0.0) for column in codebook.inputs])
        here, there = (raw.expand(codebook.contract(side)) for side in (here, there))  # A function knows no offsets.
    if mask is not None:
        here[MASK_KEY], there[MASK_KEY] = mask, logged.steps.next_observations[MASK_KEY]
    actions = _act(policy, here, codec, logged.action_codec)
    if mask is not None:
        _check_legal(actions, mask, logged)
    following = np.roll(actions, -1, axis=0)
    if len(cuts):
        following[cuts] = _act(policy, {key: x[cuts] for key, x in there.items()}, codec, logged.action_codec)
    return actions, following


def _act(policy: Any, observations: Arrays, codec: ObservationCodec, action_codec: ActionCodec) -> np.ndarray:
    n_rows, actions = len(next(iter(observations.values()))), []
    if hasattr(policy, "predict"):
        predict = predictor(policy)
        if isinstance(policy, OnnxPolicy) and MASK_KEY not in policy.metadata["inputs"]:
            observations = {key: x for key, x in observations.items() if key != MASK_KEY}
        for start in range(0, n_rows, CHUNK):
            batch = {key: x[start : start + CHUNK] for key, x in observations.items()}
            actions += list(predict(batch if MASK_KEY in batch else codec.from_arrays(batch)))
    else:
        rows = ({key: x[row].copy() for key, x in observations.items()} for row in range(n_rows))
        actions = [policy(row if MASK_KEY in row else codec.nested(row)) for row in rows]
    return _encoded(actions, action_codec)


def _encoded(actions: list[Any], codec: ActionCodec) -> np.ndarray:
    by_leaf = {}
    for leaf in codec.leaves:
        try:
            parts = [np.zeros(leaf.size) if (x := leaf.pick(action)) is None else x for action in actions]
            values = np.array([np.ravel(x) for x in parts], float).reshape(len(actions), leaf.size)
            is_valid = np.isfinite(values).all() and (leaf.dtype.kind == "f" or (values == values.round()).all())
        except (LookupError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"the policy gives actions such as {actions[0]!r:.80}, and not all of them fit the log's action space, "
                f"{build(codec.description)}; give finite numbers in that form, and a label as its number"
            )
        by_leaf[leaf.name] = values
    return codec.encode(by_leaf, clips=False)


def _check_legal(actions: np.ndarray, mask: np.ndarray, logged: Dataset) -> None:
    codec = logged.action_codec
    columns = actions[:, : codec.n_branches].astype(np.int64).clip(0, codec.branches - 1) + codec.offsets[:-1]
    for row in np.flatnonzero(~np.take_along_axis(mask.reshape(len(mask), -1), columns, axis=1).all(axis=1))[:1]:
        raise ValueError(
            f"for {logged.log.origin.at('observations', row)}, the policy chooses an action that the log's {MASK_KEY!r} "
            "forbids, so it could not be run there; make it obey the mask"
        )


def in_own_units(rows: np.ndarray, codec: ActionCodec) -> Arrays:
    """Encoded actions as an array for each leaf."""
    return codec.by_leaf(rows[:, : codec.n_branches] + codec.starts, codec.unscaled(rows[:, codec.n_branches :]))
