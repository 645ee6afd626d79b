"""What a policy sees beside the observation: the protocol of an observation stage, and the chain that holds them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_axiom import registry
from sb3_axiom.native.arrays import as_tensor
from sb3_axiom.networks.layers import check_initialised
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.runtime.state import ACTION_OFFSET, State, StateWatch, checked_state, override
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec, by_name
from sb3_axiom.spaces.description import describe

#: ``Stages.as_function`` on arrays, as an engine runs it.
Staging = Callable[[Arrays, np.ndarray], Arrays]


class ObservationStage(nn.Module):
    """Adds features to the observation, from a state that it carries through an episode: a filter, say, or an integral.

    It runs in training, on logs and demonstrations, in ``predict`` and in the exported file, so it is written in torch. Its
    features are stored with each step, so it has no weights to learn.
    """

    #: How many numbers it keeps from one step to the next.
    state_size = 0
    #: A factor for each feature, which applies once ``normalize_obs`` has standardised it. Many features, all as loud as the
    #: observation, slow learning down.
    gains: Sequence[float] | None = None
    #: The env's observation and action as named arrays. Both are set before ``setup``.
    observation_codec: ObservationCodec
    action_codec: ActionCodec

    @property
    def key(self) -> str:
        """The name of its features in the observation that the policy and the constraints see."""
        return type(self).__name__

    def setup(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Set ``state_size``, build tables, and refuse spaces that will not do."""

    def forward(
        self, observations: Tensors, last_action: th.Tensor, state: th.Tensor, is_first: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """``[batch, n]`` features, and the next ``[batch, state_size]`` state.

        :param observations: By leaf name, in the env's units, with the features of the stages before this one.
        :param last_action: ``[batch, width]``: the choices counted from 0, and then the parameters in [-1, 1], or
            beyond if an override was out of bounds.
        :param is_first: ``[batch, 1]``: true at an episode's first step, where the other two are zeros. A stage with no
            state has all that it needs if ``predict`` is given ``applied``, so that makes it false.
        """
        raise NotImplementedError


class Stages(nn.Module):
    """A policy's stages, on one ``[batch, size]`` state: two flags, the last action in the env's units, and theirs.

    :param specs: For each: the object, its name, or its name with its settings.
    """

    _anchor: th.Tensor
    shift: th.Tensor
    scale: th.Tensor

    def __init__(self, specs: Sequence[Any], observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.arguments = list(specs), observation_space, action_space
        #: The observation as the env gives it.
        self.env_codec = ObservationCodec(describe(observation_space))
        self.action_codec = actions = ActionCodec(describe(action_space, "action"))
        self.members = [self._built(spec, observation_space, action_space) for spec in specs]
        self.keys = [stage.key for stage in self.members]
        self.layers = nn.ModuleList(self.members).eval()
        self.sizes = [1, 1, actions.width, *(stage.state_size for stage in self.members)]
        self.size, self.action_columns = sum(self.sizes), slice(ACTION_OFFSET, ACTION_OFFSET + actions.width)
        self.watch = StateWatch("remembers its episode", needs_only_action=self.size == self.action_columns.stop)
        # From an encoded action to the env's units, and the tables that lead back.
        self._shift = np.array([[*actions.starts, *(actions.high + actions.low) / 2]], np.float32)
        self._spans = np.array([[*[1] * actions.n_branches, *actions.half_span]], np.float32)
        self._is_scaled = bool(self._shift.any() or (self._spans != 1).any())
        self._whole = np.flatnonzero(actions.is_whole)
        tables = {
            "_anchor": [],
            "shift": self._shift,
            "scale": 1 / np.where(self._spans > 0, self._spans, np.inf),
        }
        for name, values in tables.items():
            self.register_buffer(name, th.tensor(values, dtype=th.float32), persistent=False)

        parts = dict(by_name(getattr(observation_space, "spaces", observation_space)))
        for stage in self.members:
            if stage.key in parts or self.keys.count(stage.key) > 1:
                raise ValueError(
                    f"the observation stage {type(stage).__name__} needs a key of its own, and {stage.key!r} is also that of "
                    "another stage, or of a part of the observation; rename that one"
                )
        example = {x.name: np.clip(0, x.low, x.high).astype(x.dtype)[None] for x in self.env_codec.leaves}
        seen, _ = self.on_arrays(example, np.zeros((1, self.size), np.float32))
        parts |= {x.key: spaces.Box(-np.inf, np.inf, seen[x.key].shape[1:], np.float32) for x in self.members}
        #: What the policy sees.
        self.observation_space = spaces.Dict(list(parts.items()))

    def _built(self, spec: Any, observation_space: spaces.Space, action_space: spaces.Space) -> ObservationStage:
        stage = registry.observation_stage(spec)
        if not isinstance(stage, ObservationStage):
            raise ValueError(f"an observation stage must extend sb3_axiom.ObservationStage, and {stage!r:.80} does not")
        check_initialised(stage)
        stage.observation_codec, stage.action_codec = self.env_codec, self.action_codec
        stage.setup(observation_space, action_space)
        if any(parameter.requires_grad for parameter in stage.parameters()):
            raise ValueError(
                f"nothing would train the weights of {type(stage).__name__}; freeze them with requires_grad_(False), or "
                "put them into a features extractor"
            )
        return stage

    def forward(self, observations: Tensors, state: th.Tensor) -> tuple[Tensors, th.Tensor]:
        """The stages' features by key, and the next state, which still lacks the action that is about to be chosen."""
        has_begun, has_action, in_units, *own = state.split(self.sizes, dim=1)
        last_action = (in_units - self.shift) * self.scale
        features: Tensors = {}
        for n, stage in enumerate(self.members):
            is_first = (has_begun if stage.state_size else has_action) == 0
            result = stage({**observations, **features}, th.where(is_first, 0.0, last_action), own[n], is_first)
            shapes = [tuple(x.shape) for x in result] if isinstance(result, tuple | list) else type(result).__name__
            if len(shapes) != 2 or len(shapes[0]) != 2 or shapes[1][1:] != (stage.state_size,):
                raise ValueError(
                    f"{type(stage).__name__} must return features of shape (batch, n) and a state of shape (batch, "
                    f"{stage.state_size}), not {shapes}"
                )
            values, following = result
            features[stage.key], own[n] = values.float(), following.float()
        flags = [th.ones_like(has_begun)] * ACTION_OFFSET
        return features, th.cat([*flags, in_units, *(x for x in own if x.shape[1])], dim=1)

    def with_action(self, state: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """:param actions: ``[batch, width]``, in the env's units."""
        return th.cat([state[:, :ACTION_OFFSET], actions, state[:, self.action_columns.stop :]], dim=1)

    def set_action(self, state: np.ndarray, actions: np.ndarray) -> State:
        """As ``with_action``, in place and for encoded actions. Gives what ``predict`` returns."""
        rows = np.asarray(actions).reshape(len(state), -1)
        state[:, self.action_columns] = rows * self._spans + self._shift if self._is_scaled else rows
        if self._whole.size:  # As the env got them.
            codec, columns = self.action_codec, ACTION_OFFSET + self.action_codec.n_branches + self._whole
            state[:, columns] = np.floor(state[:, columns] + 0.5).clip(codec.low[self._whole], codec.high[self._whole])
        return (state,)

    def as_function(self, observations: Tensors, state: th.Tensor) -> Tensors:
        """``forward``, for an engine. Beside the features it gives the next state, and 0 if all is finite."""
        with th.no_grad():
            features, following = self(observations, state)
        faults = (th.cat([*features.values(), following], dim=1) * 0).sum().reshape(1)
        return {name: x.contiguous() for name, x in (features | {"\0state": following, "\0faults": faults}).items()}

    def _through_torch(self, observations: Arrays, state: np.ndarray) -> Arrays:
        device = self._anchor.device
        tensors = {key: as_tensor(values, device) for key, values in observations.items()}
        return {name: x.cpu().numpy() for name, x in self.as_function(tensors, as_tensor(state, device)).items()}

    def on_arrays(
        self, observations: Arrays, state: np.ndarray, run: Staging | None = None
    ) -> tuple[Arrays, np.ndarray]:
        """The observations with the features, and the next state."""
        results = (run or self._through_torch)(observations, state)
        return observations | {key: results[key] for key in self.keys}, results["\0state"]

    def resume(
        self,
        observations: Arrays,
        state: State | None,
        episode_start: Any,
        applied: Any = None,
        is_batch: bool = True,
        run: Staging | None = None,
    ) -> tuple[Arrays, np.ndarray]:
        """The same, from the arguments of ``predict``."""
        self.watch.note(state, episode_start, applied)
        values = checked_state(state, episode_start, (len(next(iter(observations.values()))), self.size))
        return self.on_arrays(observations, override(values, applied, is_batch, self.action_codec), run)

    def on_log(self, steps: Any, carried: np.ndarray | None = None) -> Any:
        """``EncodedSteps``, with the features in both observations. The episodes are run side by side.

        :param carried: The state before the first observation. The one before the last next observation is left in it.
        """
        rows = np.flatnonzero(np.append(True, steps.ends[:-1]))
        state = np.zeros((len(rows), self.size), np.float32)
        state[0] = 0 if carried is None else carried
        seen, state = self.on_arrays(_rows_of(steps.observations, rows), state)
        first = {x.key: np.zeros((len(steps.ends), seen[x.key].shape[1]), np.float32) for x in self.members}
        last = {key: values.copy() for key, values in first.items()}
        while len(rows):
            self.set_action(state, steps.actions[rows])
            if carried is not None and rows[-1] == len(steps.ends) - 1:
                carried[...] = state[-1]
            following, state = self.on_arrays(_rows_of(steps.next_observations, rows), state)
            for key in first:
                first[key][rows], last[key][rows] = seen[key], following[key]
            goes_on = ~steps.ends[rows]
            rows, seen, state = rows[goes_on] + 1, _rows_of(following, goes_on), state[goes_on]
        return steps._replace(observations=steps.observations | first, next_observations=steps.next_observations | last)


def _rows_of(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {key: values[rows] for key, values in arrays.items()}
