"""An ordinary step of a ``LeanVecEnv``, stored and acted on straight from that env's own arrays."""

from typing import Any

import numpy as np

from sb3_axiom.learner.behaviour import Behaviour
from sb3_axiom.learner.collector import Collector
from sb3_axiom.native.arrays import copying
from sb3_axiom.native.calls import Chain
from sb3_axiom.replay import AxiomReplayBuffer


class InPlace:
    """The parts' own steps, bound to arrays that stay where they are.

    :param collector: One that ``fits``.
    """

    def __init__(self, collector: Collector, behaviour: Behaviour) -> None:
        env: Any = collector.env.env
        self.key = self.key_of(collector)
        self._codec, arrival = collector.codec, collector.replay.reader.blank(env.num_envs)
        self.current, self.actions, rewards, following = arrival.steps[:4]
        given = self._codec.to_arrays(env.buf_obs.get(None, env.buf_obs))
        #: The observation that the next step starts from, as a VecEnv gives it.
        self.observation = self._codec.from_arrays(self.current)
        #: Stores a step that has ended no episode, once ``actions`` has its encoded actions, and moves ``observation`` on.
        self.store = Chain(
            [
                *collector.env.checking(),
                copying(env.buf_rews, rewards),
                *(copying(given[key], values) for key, values in following.items()),
                *collector.replay.adding(arrival, env.buf_infos),
                *(copying(given[key], values) for key, values in self.current.items()),
            ]
        )
        #: Gives the behaviour that observation. None where it must be given by ``Behaviour.act``.
        self.load = Chain(steps) if (steps := behaviour.loading(self.current)) else None
        self._joined: dict[tuple[Chain | None, Chain], Chain] = {}

    @staticmethod
    def fits(collector: Collector) -> bool:
        """Whether nothing stands between the env's arrays and the buffer's."""
        has_halves = any(leaf.dtype == np.float16 for leaf in collector.codec.leaves)  # numba has none.
        is_ours = isinstance(collector.replay, AxiomReplayBuffer) and not collector.replay.info_keys
        return is_ours and collector.env.is_lean and not (collector.streams or has_halves)

    @staticmethod
    def key_of(collector: Collector) -> Any:
        """The steps hold for as long as this stays equal."""
        return collector, collector.replay.layout

    def start_from(self, observation: Any) -> Any:
        """Take over an observation that came another way. Gives ``observation``."""
        for key, values in self._codec.to_arrays(observation).items():
            self.current[key][...] = values
        return self.observation

    def joined(self, updates: Chain | None, exploring: Chain) -> Chain:
        """The updates, if any, and then the choice of the next actions."""
        if (updates, exploring) not in self._joined:
            self._joined = dict(list(self._joined.items())[-16:])
            self._joined[updates, exploring] = Chain(filter(None, (updates, self.load, exploring)))
        return self._joined[updates, exploring]
