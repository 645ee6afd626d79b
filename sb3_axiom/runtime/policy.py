"""``OnnxPolicy``: SB3's ``predict``, from an exported file."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .checks import check_format_version, check_integer, check_number
from .checksum import verify_checksum
from .exploration import Exploration, epsilon_greedy
from .frames import FrameStack
from .pruning import pruned
from .spaces.actions import ActionCodec
from .spaces.budget import Budget
from .spaces.codebook import Codebook
from .spaces.leaves import Leaf
from .spaces.observations import MASK_KEY, Arrays, ObservationCodec
from .spaces.sets import for_file, presence_key
from .state import ACTION_OFFSET, State, StateWatch, checked_state, override
from .telemetry import disable_telemetry

ONNX_FORMAT = 2
#: The entry of the file's metadata that holds ours, as JSON.
METADATA_KEY = "sb3_axiom"
#: The state among a batch's arrays. No leaf of an observation has this name.
STATE_KEY = "\0state"
_DOUBLE_TO_SINGLE = (np.dtype(np.float64), np.dtype(np.float32))


def input_dtype(leaf: Leaf) -> np.dtype:
    """The type in which a file takes a part of the observation."""
    return np.dtype(np.uint8 if leaf.is_image else np.float32 if leaf.kind == "box" else np.int64)


def describe_leaf(leaf: Leaf) -> str:
    """The values that one part of a space takes, in a few words."""
    if leaf.row is not None:
        return f"any number of rows of {describe_leaf(leaf.row)}"
    if leaf.by_row and not leaf.shape:
        return "the number of a row, or -1 for none"
    low, high = (
        f"{bound.flat[0]:g}" if len(set(bound.flat)) == 1 else f"[{', '.join(f'{x:g}' for x in bound.flat)}]"
        for bound in (leaf.low, leaf.high)
    )
    return f"{leaf.dtype} {list(leaf.shape)} from {low} to {high}"


class OnnxPolicy:
    """A policy that ``export_onnx`` wrote. Threads may share one, as long as no two ``decide`` for one stream at once.

    :param path: The file, or its bytes.
    :param threads: How many threads one call may use. One is fastest for a small network.
    :param providers: onnxruntime's execution providers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        threads: int = 1,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
    ) -> None:
        import onnxruntime as ort  # Not at the top: training uses the spaces of this package, and needs no session.

        disable_telemetry()
        check_integer("threads", threads, 1)
        name, content = ("the model", path) if isinstance(path, bytes) else (path, Path(path).read_bytes())
        verify_checksum(name, content)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4  # Errors are raised, not printed too.
        start = partial(ort.InferenceSession, sess_options=options, providers=list(providers), enable_fallback=False)
        try:
            self.session = start(content)
            text = self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        except Exception as error:  # onnxruntime's errors have no base of their own.
            raise ValueError(f"{name} is damaged or is not an ONNX file: {' '.join(str(error).split())}") from error
        if text is None:
            raise ValueError(f"{name} is an ONNX file that sb3-axiom did not write; make one with export_onnx")
        try:
            #: Everything that the file says of itself.
            self.metadata: dict[str, Any] = json.loads(text)
            check_format_version(name, "ONNX", self.metadata["format_version"], ONNX_FORMAT)
            self._read_metadata()
        except (json.JSONDecodeError, LookupError, TypeError) as error:
            raise ValueError(f"{name} has damaged metadata ({error!r}); export it again") from error
        # The quantiles may cost many times what the action does. The other outputs lie on the way to it.
        has_quantiles = any(output.name == "quantiles" for output in self.session.get_outputs())
        self._acting = (
            start(pruned(content, [*self._wanted, "valid", *["next_state"] * bool(self.state_size)]))
            if has_quantiles
            else self.session
        )

    def _read_metadata(self) -> None:
        self.observation_codec = codec = ObservationCodec(self.metadata["observation_space"])
        self.action_codec = actions = ActionCodec(self.metadata["action_space"])
        self.frames = FrameStack(self.metadata["frame_stack"]) if self.metadata["frame_stack"] else None
        #: For a model that was made from a log: how that log's columns stand for observations and actions.
        self.codebook = Codebook.from_dict(self.metadata["codebook"]) if "codebook" in self.metadata else None
        #: The costs and the limit that the file keeps, if it has any.
        self.budget = Budget(self.metadata["budget"], codec, actions) if "budget" in self.metadata else None
        #: How many numbers the file's input ``state`` has; 0 for a policy without observation stages.
        self.state_size: int = self.metadata.get("state", {}).get("size", 0)
        reason = "remembers its episode" if self.state_size else "stacks frames"
        self._watch = StateWatch(reason, needs_only_action=self.state_size == ACTION_OFFSET + actions.width)
        self._streams: dict[Hashable, State | None] = {}
        self._masked: bool = self.metadata["masked"]
        forms = {leaf.name: (leaf.shape, input_dtype(leaf)) for leaf in codec.inputs}
        forms[MASK_KEY] = ((codec.mask.size if codec.mask else actions.n_actions,), np.dtype(bool))
        forms |= {presence_key(leaf): (leaf.shape[:1], np.dtype(bool)) for leaf in codec.sets if leaf.row}
        self._inputs = [(key, name, *forms[key]) for key, name in self.metadata["inputs"].items()]
        self._takes_mask = MASK_KEY in self.metadata["inputs"]
        self._wanted = ["action", "parameters"] if actions.kind == "hybrid" else ["action"]

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: np.ndarray | bool | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
        *,
        applied: Any = None,
    ) -> tuple[Any, State | None]:
        """The action for one observation, or one for each of a batch, in the environment's own form.

        :param observation: As the environment gives it: flat or nested, not normalised, and one frame at a time.
        :param state: With memory, ``max_change`` or stacked frames, what the last call returned; None at the start.
        :param episode_start: For such a model, true for each observation that is the first of an episode.
        :param deterministic: Must be true, since a file holds the greedy policy alone.
        :param action_masks: True for each legal action, with branches end to end; or put it in the observation.
        :param applied: What was really done at the step before, if that was not the policy's action. For a batch it has
            an action, or None, for each observation.
        :return: The action, and the state for the next call.
        """
        if not deterministic:
            raise ValueError("an ONNX file acts deterministically; for exploration, use the model that it came from")
        observation = self.codebook.centred(observation) if self.codebook else observation
        stacks = self.frames if self.frames is not None and not self._is_stacked(observation) else None
        if stacks or self.state_size:
            self._watch.note(state, episode_start, None if stacks else applied)
        elif feed := self._ready_feed(observation, action_masks):
            *results, valid = self._acting.run([*self._wanted, "valid"], feed)
            if valid[0]:  # Otherwise the checks below say what is wrong.
                return self.action_codec.single(self._native(*results)), state
        arrays, is_batch = self._check(stacks.codec if stacks else self.observation_codec, observation, action_masks)
        own = None
        if self.state_size and state is not None:  # The file's own state comes after any frames.
            state, own = (state[:-1], state[-1:]) if stacks else (None, state)
        if stacks:
            arrays, state = stacks.push(arrays, state, episode_start)
        if self.state_size:
            memory = checked_state(own, episode_start, (len(next(iter(arrays.values()))), self.state_size))
            arrays[STATE_KEY] = override(memory, applied, is_batch, self.action_codec)
            *results, memory = self._run([*self._wanted, "next_state"], arrays)
            actions, state = self._native(*results), (*(state or ()), memory)
        else:
            actions = self.act(arrays)
        return actions if is_batch else self.action_codec.single(actions), state

    def decide(
        self, record: Mapping[str, Any], *, stream: Hashable = None, episode_start: bool = False, applied: Any = None
    ) -> Any:
        """The decision for one row of the table that the policy was fitted to, as that table would hold it.

        :param record: The row's cells by column name: numbers, text, and None or NaN for a blank. Others are passed over.
        :param stream: With memory or ``max_change``: any key for the machine or customer whose row this is. Its state is kept
            here until ``forget``, so give each stream's rows in their order.
        :param episode_start: Whether the stream starts afresh with this row. A new one always does.
        :param applied: What was really done at the stream's row before, in the form of a decision, if not the policy's.
        :return: A label or a number or, for an action of several columns, a dict of them by name.
        """
        codebook = self._need_codebook("decide")
        if not hasattr(record, "items"):
            raise TypeError(f"decide takes one row as a mapping by column name, not a {type(record).__name__}")
        observation, state, applied = self._from_row(record, stream, episode_start, applied, "decide(row")
        action, state = self.predict(observation, state, state is None, applied=applied)
        if self.state_size:
            self._streams[stream] = state
        return codebook.decision(action)

    def _from_row(
        self, record: Mapping[str, Any], stream: Hashable, episode_start: Any, applied: Any, call: str
    ) -> tuple[Arrays, State | None, Any]:
        """The observation, the stream's state and the applied action, as ``predict`` takes them."""
        codebook, codec = self._need_codebook("a row"), self.action_codec
        if self.state_size and stream is None:
            raise ValueError(f"this policy remembers earlier rows, so say whose row this is: {call}, stream='line 1')")
        leaves = codebook.expand(codebook.read(record)[None])
        observation = {leaf.name: leaves[leaf.name].reshape(leaf.shape) for leaf in self.observation_codec.leaves}
        if not self.state_size:
            return observation, None, None
        state = None if episode_start else self._streams.get(stream)
        if applied is not None and codebook.actions:
            last = codec.middle if state is None else state[0][0, ACTION_OFFSET:]
            numbers = codebook.numbers_of(applied, last)[None]
            applied = codec.single(codec.native(numbers[:, : codec.n_branches], numbers[:, codec.n_branches :]))
        return observation, state, applied

    def explore(
        self,
        observation: Any,
        rate: float,
        *,
        rng: np.random.Generator | None = None,
        state: State | None = None,
        episode_start: np.ndarray | bool | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
        applied: Any = None,
        stream: Hashable = None,
    ) -> Exploration:
        """The policy's choice or, with the chance ``rate``, any legal one; and the probability of what was chosen.

        It needs a Discrete action. The other arguments are those of ``predict`` or, for a row, of ``decide``.

        :param observation: A row as ``decide`` takes it, or one observation or a batch as ``predict`` does.
        :param rng: For the draws. Keep one generator for all calls.
        """
        self._check_explorable(rate, rng)
        codebook = self.codebook if self.codebook and self._is_record(observation, self.codebook) else None
        if codebook and state is not None:
            raise ValueError("a row's state is kept by its stream, so give stream= in place of state=")
        if codebook:
            observation, state, applied = self._from_row(
                observation, stream, episode_start, applied, "explore(row, rate"
            )
            episode_start = state is None
        elif stream is not None:
            raise ValueError("stream= goes with a row; with an observation, pass the state back as to predict")
        greedy, state = self.predict(observation, state, episode_start, deterministic, action_masks, applied=applied)
        codec, n_rows = self.action_codec, np.size(greedy)
        legal = np.ones((n_rows, codec.n_actions), bool)
        if codec.by_row:
            legal = self.observation_codec.legal_rows(self.check(observation, action_masks)[0])
        elif self._masked:
            legal = np.reshape(observation[MASK_KEY] if action_masks is None else action_masks, (n_rows, -1)) != 0
        # With no generator, each call seeds its own: the workers of a server that forks would otherwise all draw alike.
        choices, chances = epsilon_greedy(np.ravel(greedy) - codec.starts, legal, rate, np.random.default_rng(rng))
        action = codec.decode(choices[:, None])
        if self.state_size and state:
            override(state[-1], action, True, codec)
        if np.ndim(greedy):
            return Exploration(action, chances, state)
        if codebook and self.state_size:
            self._streams[stream] = state
        action = codec.single(action)
        return Exploration(codebook.decision(action) if codebook else action, float(chances[0]), state)

    def _check_explorable(self, rate: float, rng: Any) -> None:
        check_number("rate", rate, high=1)
        if not isinstance(rng, np.random.Generator | None):
            raise TypeError(
                f"rng must be a generator that serves all calls, np.random.default_rng(seed), not {rng!r:.80}"
            )
        if self.action_codec.description["type"] != "Discrete":
            raise ValueError(
                f"explore needs a Discrete action, and this policy has a {self.action_codec.description['type']}"
            )
        if self.budget or set(self.metadata.get("constraints", ())) - {"Support"}:
            raise ValueError(
                "explore keeps masks alone, and a random action could break this policy's budget or constraints"
            )

    def forget(self, stream: Hashable) -> None:
        """Drop the state that ``decide`` keeps for a stream, if it has one."""
        self._streams.pop(stream, None)

    def unfamiliar(self, observation: Any) -> list[str]:
        """The names of the inputs that lie outside what the policy's log had, where its decision is a guess.

        Those are a number beyond the log's range, a new category, and a blank in a column that had none.

        :param observation: A row as ``decide`` takes it, or one observation or a batch as ``predict`` does.
        """
        codebook = self._need_codebook("unfamiliar")
        if not self._is_record(observation, codebook):
            return codebook.unfamiliar(
                codebook.contract(self.observation_codec.batch(codebook.centred(observation))[0])
            )
        return codebook.unfamiliar(codebook.read(observation, strict=False)[None])

    def _is_record(self, value: Any, codebook: Codebook) -> bool:
        """A row has one cell for each column. A mapping with none of the observation's keys is a row that lacks some."""
        if not hasattr(value, "items"):
            return False
        is_whole = all(column.name in value and np.ndim(value[column.name]) == 0 for column in codebook.inputs)
        keys = {key for leaf in self.observation_codec.inputs for key in (leaf.name, *leaf.path[:1])}
        return is_whole or not any(key in value for key in keys)

    def _need_codebook(self, call: str) -> Codebook:
        if self.codebook is None:
            raise ValueError(
                f"{call} needs a policy that was made from a log, by fit or from_logs: this file knows no columns or ranges"
            )
        return self.codebook

    def outputs(self, observation: Any, action_masks: np.ndarray | None = None, state: State | None = None) -> Arrays:
        """Every output of the file by name, batched as ``observation`` is. Frames must be stacked already.

        :param state: For a file with a state: what the ``predict`` of the step before returned; None at the start.
        """
        arrays, is_batch = self.check(observation, action_masks)
        if self.state_size:
            self._watch.note(state, None)
            arrays[STATE_KEY] = checked_state(
                state and state[-1:], None, (len(next(iter(arrays.values()))), self.state_size)
            )
        return {name: values if is_batch else values[0] for name, values in self.run(arrays).items()}

    def check(self, observation: Any, action_masks: np.ndarray | None = None) -> tuple[Arrays, bool]:
        """A checked batch for each leaf, and whether the input was a batch. Frames must be stacked already."""
        observation = self.codebook.centred(observation) if self.codebook else observation
        return self._check(self.observation_codec, observation, action_masks)

    def act(self, arrays: Arrays) -> Any:
        """The environment's actions for what ``check`` gave."""
        return self._native(*self._run(self._wanted, arrays))

    def run(self, arrays: Arrays) -> Arrays:
        """Every output of the file by name, for what ``check`` gave."""
        results = zip(self.session.get_outputs(), self.session.run(None, self._feed(arrays)), strict=True)
        return {output.name: values for output, values in results}

    def _run(self, names: list[str], arrays: Arrays) -> list[np.ndarray]:
        *results, valid = self._acting.run([*names, "valid"], self._feed(arrays))
        if "constraints" in self.metadata and not valid.all():
            raise ValueError(f"in row {valid.argmin()}, the constraints {self.metadata['constraints']} leave no action")
        return results

    def _feed(self, arrays: Arrays) -> Arrays:
        if self.state_size and STATE_KEY not in arrays:
            raise ValueError(
                "this policy remembers its episode, so it needs the steps in their order, with their actions"
            )
        arrays = for_file(self.observation_codec.sets, arrays)
        feed = {name: arrays[key].astype(dtype, copy=False) for key, name, _, dtype in self._inputs}
        return feed | {"state": arrays[STATE_KEY]} if self.state_size else feed

    def _ready_feed(self, observation: Any, action_masks: Any) -> Arrays | None:
        """The file's inputs, if this is one observation made of fitting arrays. The file then checks its values."""
        is_flat = isinstance(observation, dict)
        if not self._takes_mask and (action_masks is not None or (is_flat and MASK_KEY in observation)):
            return None
        feed = {}
        for key, name, shape, dtype in self._inputs:
            if key == MASK_KEY and action_masks is not None:
                value: Any = action_masks
            elif is_flat:
                value = observation.get(key)
            else:
                value = observation if self.observation_codec.is_plain and key != MASK_KEY else None
            if not shape and isinstance(value, int | np.integer):
                value = np.array(value)
            if type(value) is not np.ndarray or value.shape != shape:
                return None
            if value.dtype != dtype:
                # Many envs give doubles. One too large for float32 becomes infinite, which the file notices.
                if (value.dtype, dtype) != _DOUBLE_TO_SINGLE:
                    return None
                value = value.astype(dtype)
            feed[name] = value[None]
        return feed

    def _is_stacked(self, observation: Any) -> bool:
        """Whether the caller has stacked the frames, which is right only where an episode begins with zeros."""
        assert self.frames is not None
        leaf = self.observation_codec.inputs[0]
        value = observation.get(leaf.name) if isinstance(observation, Mapping) else observation
        is_stacked = isinstance(value, np.ndarray) and leaf.shape in (value.shape, value.shape[1:])
        return is_stacked and not self.frames.padding

    def _check(self, codec: ObservationCodec, observation: Any, action_masks: Any) -> tuple[Arrays, bool]:
        arrays, is_batch = codec.batch(observation, action_masks, self.action_codec.n_actions or None, pads=False)
        if MASK_KEY in arrays and not self._takes_mask:
            raise ValueError(f"{MASK_KEY!r} was given, but the model was trained without masks, so its file takes none")
        if self._takes_mask and MASK_KEY not in arrays:
            raise ValueError(
                f"this model was trained with action masks: pass action_masks, or put {MASK_KEY!r} in the observation"
            )
        if self._masked:
            self.action_codec.check_mask(arrays[MASK_KEY])
        if self.budget:
            self.budget.check_limit(arrays)
        return arrays, is_batch

    def _native(self, action: np.ndarray, parameters: np.ndarray | None = None) -> Any:
        codec = self.action_codec
        if not codec.is_nested:
            return action.astype(codec.leaves[0].dtype, copy=False)
        rows = action[:, None] if action.ndim == 1 else action
        return codec.native(rows, rows[:, :0] if parameters is None else parameters)
