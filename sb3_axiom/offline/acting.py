"""Any kind of policy, asked what it would have done on each step of a log."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.builtin.memory import REACH
from sb3_axiom.checks import suggestion
from sb3_axiom.data import prepare
from sb3_axiom.data.encoding import EncodedSteps
from sb3_axiom.data.fields import take
from sb3_axiom.data.fingerprints import Seen, fingerprints, seen_before
from sb3_axiom.data.preparing import Prepared
from sb3_axiom.data.recording import checked_policy, predictor
from sb3_axiom.export import load_safetensors
from sb3_axiom.files.fit_folder import policy_in, rows_of
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import CHUNK
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import build, describe
from sb3_axiom.zoo.runs.trained import load_trained


class RawRule(NamedTuple):
    """A function from a table's row to the decision as the table would hold it."""

    decide: Callable[[dict[str, Any]], Any]


class _Row(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(
            f"the function reads {name!r}, which is not among the observations; {suggestion(name, self):.400}"
        )


def opened(policy: Any, raw: bool = False) -> tuple[Any, np.ndarray | None]:
    """Something with ``predict``, or a function; and the fingerprints of the rows that trained it, if those are known."""
    known = None
    if isinstance(policy, str | os.PathLike):
        path = policy_in(Path(policy))
        loaders: dict[str, Any] = {".onnx": OnnxPolicy, ".safetensors": load_safetensors}
        policy, known = loaders.get(path.suffix.lower(), lambda path: load_trained(path).model)(path), rows_of(path)
    policy = checked_policy(policy)
    if getattr(policy, "frames", None) is not None:
        raise ValueError(
            "this file stacks frames, which estimate does not; give the model, and a log of stacked frames"
        )
    if raw and hasattr(policy, "predict"):
        raise ValueError("raw=True is for a function of a row; a model or a file knows its columns, so leave it out")
    if isinstance(policy, AxiomAlgorithm) and policy._axiom.training_rows:
        known = np.concatenate(policy._axiom.training_rows)
    return RawRule(policy) if raw else policy, known


def reach_of(policy: Any) -> int:
    """How many steps back the values of this policy may depend on."""
    if isinstance(policy, AxiomAlgorithm):
        stages = policy.policy.shared.stages
        return max(getattr(x, "reach", REACH if x.state_size else 1) for x in stages.members) if stages else 0
    return REACH * bool(getattr(policy, "state_size", 0) or hasattr(getattr(policy, "policy", None), "lstm_actor"))


def _as_seen_by(policy: Any, logged: Dataset) -> tuple[EncodedSteps, ObservationCodec]:
    if (space := _spaces_of(policy)[0]) is None:
        return logged.steps, logged.observation_codec
    codec = ObservationCodec(describe(space))
    return logged.log.encode(codec, logged.action_codec, "log"), codec


def rows_seen(policy: Any, known: np.ndarray, logged: Dataset) -> Seen:
    return seen_before(fingerprints(_as_seen_by(policy, logged)[0]), known)


def _spaces_of(policy: Any) -> tuple[spaces.Space | None, spaces.Space | None]:
    if isinstance(policy, OnnxPolicy):
        return build(policy.observation_codec.description), build(policy.action_codec.description)
    return getattr(policy, "observation_space", None), getattr(policy, "action_space", None)


def prepared_for(policy: Any, source: Any) -> Prepared:
    """The log in the policy's terms, and its spaces: with every input that the log has, whichever the policy reads."""
    log, _, actions = prepare(source, *_spaces_of(policy), codebook=getattr(policy, "codebook", None))
    return prepare(log, None, actions)


def actions_on(policy: Any, logged: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The policy's encoded actions in each observation and in the next. They may lie outside the log's action space."""
    (steps, codec), cuts = _as_seen_by(policy, logged), np.flatnonzero(logged.is_cut)
    here, there = dict(steps.observations), dict(steps.next_observations)
    is_function = _spaces_of(policy)[0] is None and not isinstance(policy, RawRule)
    if is_function and (codebook := logged.log.codebook) and any(column.offset for column in codebook.inputs):
        raw = replace(codebook, inputs=[replace(column, offset=0.0) for column in codebook.inputs])
        here, there = (raw.expand(codebook.contract(side)) for side in (here, there))  # A function knows no offsets.
    mask = logged.steps.observations.get(MASK_KEY)
    if mask is not None and not (isinstance(policy, OnnxPolicy) and MASK_KEY not in policy.metadata["inputs"]):
        here[MASK_KEY], there[MASK_KEY] = mask, logged.steps.next_observations[MASK_KEY]
    # The observation after a cut is asked about in its turn, as the last of its episode.
    asked = {key: np.insert(values, cuts + 1, there[key][cuts], axis=0) for key, values in here.items()}
    is_extra = np.insert(np.zeros(len(logged), bool), cuts + 1, True)
    if isinstance(policy, RawRule):
        answers = _by_rule(policy, logged)
    elif not hasattr(policy, "predict"):
        rows = ({key: x[row].copy() for key, x in asked.items()} for row in range(len(is_extra)))
        try:
            answers = [policy(row if MASK_KEY in row else codec.nested(row)) for row in rows]
        except IndexError as error:
            advice = "for a function that reads a row by its columns' names, pass raw=True"
            raise IndexError(f"the policy failed on an observation, which is an array ({error}); {advice}") from error
    elif reach_of(policy):
        answers = _in_order(policy, asked, codec, logged, cuts)
    else:
        predict = predictor(policy)
        batches = ({key: x[at : at + CHUNK] for key, x in asked.items()} for at in range(0, len(is_extra), CHUNK))
        answers = [x for batch in batches for x in predict(batch if MASK_KEY in batch else codec.from_arrays(batch))]
    encoded = _encoded(answers, logged.action_codec)
    if mask is not None:
        _check_legal(encoded[~is_extra], mask, logged)
    return encoded[~is_extra], np.roll(encoded, -1, axis=0)[~is_extra]


def _in_order(policy: Any, asked: Arrays, codec: ObservationCodec, logged: Dataset, cuts: np.ndarray) -> list[Any]:
    """For a policy with a state, which is told what the operator really did. Episodes run side by side, in lanes."""
    is_start = np.insert(logged.position == 0, cuts + 1, False)
    applied = np.roll(np.insert(logged.steps.actions, cuts + 1, 0, axis=0), 1, axis=0)
    starts, n_rows = np.flatnonzero(is_start), len(is_start)
    span = max(np.diff(starts, append=n_rows).max(), n_rows // CHUNK)
    firsts = starts[np.unique(starts // span, return_index=True)[1]]
    ends, predict, answers = np.append(firsts[1:], n_rows), predictor(policy), [None] * n_rows
    for step in range((ends - firsts).max()):
        rows = np.minimum(firsts + step, ends - 1)
        batch, done = take(asked, rows), logged.action_codec.decode(applied[rows])
        told = [None if first else action for first, action in zip(is_start[rows], done, strict=True)]
        actions = predict(batch if MASK_KEY in batch else codec.from_arrays(batch), is_start[rows], told)
        for lane in np.flatnonzero(firsts + step < ends):
            answers[rows[lane]] = actions[lane]
    return answers


def _by_rule(rule: RawRule, logged: Dataset) -> Any:
    codebook, codec = logged.log.codebook, logged.action_codec
    if not (codebook and codebook.roles and codebook.actions):
        raise ValueError(
            "raw=True needs a table with a column for each observation and action; leave it out for arrays"
        )
    # The log itself has the numbers as they were written, before float32.
    here, there = (codebook.contract(side) for side in (logged.log.observations, logged.log.next_observations))
    cuts, cells = np.flatnonzero(logged.is_cut), {}
    for column, values in zip(codebook.inputs, np.insert(here, cuts + 1, there[cuts], axis=0).T, strict=True):
        words = column.categories
        cells[column.name] = [
            None if x != x else words[int(x)] if words else int(x) if x % 1 == 0 else x for x in values.tolist()
        ]
    unused = codec.middle
    rows = (_Row(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True))
    numbers = np.array([codebook.numbers_of(rule.decide(row), unused) for row in rows])
    return codec.native(numbers[:, : codec.n_branches], numbers[:, codec.n_branches :])


def _encoded(actions: Any, codec: ActionCodec) -> np.ndarray:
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
