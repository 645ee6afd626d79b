"""The state of the observation stages in each of a VecEnv's episodes."""

import numpy as np

from sb3_axiom.engines.selection import N_CHECKED_RUNS, make_engine
from sb3_axiom.networks.stages import Stages
from sb3_axiom.spaces import Arrays


class Streams:
    """The stages run once a step, and again where an episode has ended or a callback has edited the observation."""

    def __init__(self, stages: Stages, n_envs: int, engine: str = "auto", verbose: int = 0) -> None:
        self.stages, self.engine = stages, make_engine(stages.as_function, stages._anchor.device, engine, verbose)
        #: As it was before the current observation. It stays in place.
        self.state = np.zeros((n_envs, stages.size), np.float32)
        self._inputs = {
            x.name: np.zeros((n_envs, *x.shape), np.float32 if x.dtype.kind == "f" else x.dtype)
            for x in stages.env_codec.leaves
        }
        self._run = self.engine.bind(self._inputs, self.state)
        #: The bytes of the observations that the features and the following state belong to.
        self._known: list[bytes] | None = None

    def restart(self, rows: np.ndarray | slice = slice(None)) -> None:
        """Begin new episodes."""
        self.state[rows], self._known = 0, None

    def resume(self, state: np.ndarray) -> "Streams":
        """Go on with other episodes, from their ``state``."""
        if state.tobytes() != self.state.tobytes():
            self.state[...], self._known = state, None
        return self

    def prepare(self, like: Arrays) -> Arrays:
        """Have the engine record and check the stages now. Gives such observations with features."""
        for _ in range(N_CHECKED_RUNS):
            results = self._run()
        return {**like, **{key: results[key] for key in self.stages.keys}}

    def seen(self, observations: Arrays) -> Arrays:
        """The current observations, with their features."""
        if (given := [observations[key].tobytes() for key in self._inputs]) != self._known:
            for key, values in self._inputs.items():
                values[...] = observations[key]
            results, self._known = self._run(), None
            if results["\0faults"][0] != 0:
                raise ValueError("an observation stage gave features or a state that are NaN or infinite")
            self._features = {key: results[key].copy() for key in self.stages.keys}
            self._following, self._known = results["\0state"], given
        return {**observations, **self._features}

    def advance(
        self, observations: Arrays, actions: np.ndarray, next_observations: Arrays, ends: np.ndarray
    ) -> tuple[Arrays, Arrays]:
        """Take in a step, and give both of its observations with their features."""
        seen = self.seen(observations)
        self.state[...], self._known = self._following, None
        self.stages.set_action(self.state, actions)
        following = self.seen(next_observations)
        if any(ends.tolist()):
            self.restart(ends)
        return seen, following
