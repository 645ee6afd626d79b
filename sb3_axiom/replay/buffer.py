"""The replay buffer: the agent's experience and, beside it, demonstrations that are never overwritten."""

import copy
import math
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_axiom import registry
from sb3_axiom.data import EncodedSteps, Transitions
from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.native.calls import Cache, Chain, Step
from sb3_axiom.native.machine import usable_memory
from sb3_axiom.replay import overrides, saved, statistics
from sb3_axiom.replay.batch import Batch, Drawn, Rows
from sb3_axiom.replay.drawing import drawing_steps, normalized
from sb3_axiom.replay.experience import ExperienceReader
from sb3_axiom.replay.rules import PriorityChain, TdPriority, TrapCap
from sb3_axiom.replay.sampler import Sampler
from sb3_axiom.replay.storage import Arrival, Storage
from sb3_axiom.replay.tables import Tables
from sb3_axiom.replay.terms import RewardTerm, RewardTerms, SavedTerm
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import build, describe

FORMAT_VERSION = 3
#: Demonstrations that come one by one get room for so many at once. Memory that is not yet written costs nothing.
_ROOM_FOR_DEMOS = 50_000
_SETTINGS = struct.Struct("7d")  # It fills an array several times as quickly as NumPy does.


class AxiomReplayBuffer(Tables, ReplayBuffer):  # type: ignore[override]
    """A replay buffer with n-step returns, priorities, demonstrations and reward terms, for every supported space.

    The first arguments are those of SB3's ``ReplayBuffer``, and the others are the algorithms'. ``buffer_size``,
    ``pos`` and ``size()`` count steps of the VecEnv, as in SB3; ``n_transitions`` counts transitions. Each observation
    is stored once, whatever ``optimize_memory_usage`` says.
    """

    #: Whether ``sample`` gives n-step windows. Code that was written for SB3's default does not look at their discounts.
    samples_windows = True

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        per: bool = False,
        per_alpha: float = 0.6,
        per_eps: float = 1e-3,
        demo_fraction: float = 0.25,
        demo_priority_bonus: float = 0.3,
        traps: Callable[..., Any] | None = None,
        trap_aware: bool = False,
        trap_penalty: float = 0.0,
        priority_rules: Sequence[Callable[[np.ndarray, Rows], np.ndarray]] = (),
        info_keys: Sequence[str] = (),
        reward_terms: Sequence[RewardTerm] = (),
    ) -> None:
        # SB3's constructor is not called: it would allocate its own arrays.
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_codec = ObservationCodec(describe(observation_space))
        self.action_codec = ActionCodec(describe(action_space, "action"))
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self.n_steps, self.gamma, self.per, self.demo_fraction = n_steps, gamma, per, demo_fraction
        self._trap_term: RewardTerm | None = None
        if traps is not None or trap_penalty:
            self._trap_term = registry.reward_term({saved.TRAP_TERM: {"rule": traps, "price": trap_penalty}})
        terms = reward_terms if self._trap_term is None else [self._trap_term, *reward_terms]
        self.terms = RewardTerms(terms, self.observation_codec, self.action_codec)
        self.reader = ExperienceReader(self.observation_codec, self.action_codec, self.terms, info_keys)
        td = TdPriority(per_alpha, per_eps, demo_priority_bonus)
        self.rules = PriorityChain(td, TrapCap(trap_aware), priority_rules)
        self.experience = self._make_sampler(max(buffer_size, n_envs))
        self.demos: Sampler | None = None
        self.sampled = statistics.Sampled()
        #: Whether rewards are stored as they were before a VecNormalize inside a VecFrameStack. Release 0.1's were not.
        self.has_raw_rewards = True
        self._chains = Cache()

    def _make_storage(self, capacity: int) -> Storage:
        leaves, width = self.observation_codec.leaves, self.action_codec.width
        return Storage(capacity, leaves, width, self.info_keys, list(self.terms.by_name))

    def _make_sampler(self, capacity: int) -> Sampler:
        with self._allocating(capacity):
            return Sampler(self._make_storage(capacity), self.per)

    def check_memory(self) -> None:
        """Refuse a size that could never be filled on this machine."""
        storage = self.experience.storage
        with self._allocating(storage.capacity):
            if storage.expected_bytes + 64 * self.per * storage.capacity > usable_memory():
                raise MemoryError
            storage.make_room(len(storage.lanes), 1)

    @contextmanager
    def _allocating(self, capacity: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            each, total = self._make_storage(10_000).expected_bytes / 10_000 + 64 * self.per, usable_memory()
            advice = f"this job may use {total / 1e9:.1f} GB; lower it to well under {int(total / each):,}"
            if capacity * each <= total:
                advice = "the system refused that much; lower it, or raise this process's limit (such as `ulimit -v`)"
            raise MemoryError(f"buffer_size={capacity:,} needs {capacity * each / 1e9:,.1f} GB, and {advice}") from None

    @property
    def n_transitions(self) -> int:
        """How many transitions are held, demonstrations apart."""
        return self.experience.storage.size

    @property
    def n_demo(self) -> int:
        return self.demos.storage.size if self.demos else 0

    @property
    def n_sampled(self) -> dict[str, int]:
        return self.sampled.state_dict()

    @property
    def is_empty(self) -> bool:
        return not (self.n_transitions or self.demos)

    @property
    def info_keys(self) -> list[str]:
        return self.reader.info_keys

    @property
    def reward_terms(self) -> list[RewardTerm]:
        """The trap penalty, if there is a trap rule, and then the user's terms."""
        return list(self.terms.by_name.values())

    @property
    def has_trap_rule(self) -> bool:
        return any(term.marks_traps for term in self.terms.by_name.values())

    @property
    def trap_penalty(self) -> float:
        return 0.0 if self._trap_term is None else self._trap_term.price

    @trap_penalty.setter
    def trap_penalty(self, price: float) -> None:
        if self._trap_term is not None:
            self._trap_term.price = price
        elif price:
            raise ValueError("trap_penalty cannot be set on a replay buffer that was made with no trap rule")

    def own(self, feature: str) -> "AxiomReplayBuffer":
        """For a feature that needs this class, which what stands for one of SB3's refuses."""
        return self

    def follow(self, env: VecEnv) -> None:
        """The steps come from another env from now on."""
        self.n_envs = env.num_envs

    def reset(self) -> None:
        """Forget all but the demonstrations."""
        self.experience = self._make_sampler(self.experience.storage.capacity)
        self.terms.totals.clear()
        self._chains.clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        *,
        envs: np.ndarray | None = None,
        as_given: tuple[Any, Any, np.ndarray] | None = None,
    ) -> None:
        """Add one step of each env. Actions are encoded: choices counted from 0, then parameters in [-1, 1].

        :param envs: Add the steps of these envs only.
        :param as_given: For the reward terms: ``obs``, ``next_obs`` and ``reward`` in the environment's units.
        """
        reader = self.reader
        arrival = reader.read(obs, next_obs, action, reward, done, infos, self.handle_timeout_termination, envs)
        if self.terms.by_name:
            steps = arrival.steps if as_given is None else reader.as_given(arrival, *as_given)
            self._measure(arrival, steps, infos if envs is None else [infos[index] for index in envs])
        self.put(arrival, len(infos))

    def _measure(self, arrival: Arrival, steps: EncodedSteps, infos: list[dict[str, Any]]) -> None:
        self.reader.measure(arrival, steps, infos)
        self._newest = arrival

    def put(self, arrival: Arrival, n_lanes: int, is_demo: bool = False) -> None:
        """Add steps that have been read and measured, one for each of some of the ``n_lanes`` episodes under way."""
        sampler = self.reserve_demos(len(arrival.slots)) if is_demo else self.experience
        sampler.storage.make_room(n_lanes, 2 * len(arrival.slots))
        layout, chain = self._chains.get(key := (id(arrival), is_demo), (None, None))
        if layout != (now := (sampler, sampler.storage.version)):
            self._chains[key] = _, chain = now, Chain([self.reader.checking(arrival), *sampler.adding(arrival)])
        chain()
        self._announce(sampler, arrival)

    def adding(self, arrival: Arrival, infos: list[dict[str, Any]]) -> list[Step]:
        """The steps with which ``add`` goes on once it has filled an arrival, and its storage has made room."""
        steps = [self.reader.checking(arrival), *self.experience.adding(arrival)]
        if self.terms.by_name:
            steps.insert(0, partial(self._measure, arrival, arrival.steps, infos))
        return (
            [*steps, partial(self._announce, self.experience, arrival)]
            if self.terms.by_name or self.rules.own
            else steps
        )

    def _announce(self, sampler: Sampler, arrival: Arrival) -> None:
        """Tell the priority rules and the reward terms of the steps that have just been stored."""
        terms, is_demo = self.terms, sampler is self.demos
        if self.rules.own or (self.rules.cap.active and True in arrival.is_trap.tolist()):
            self.rules.admit(sampler, arrival.slots, arrival.is_trap, is_demo, self.n_steps)
        if terms.listeners:
            terms.announce(arrival.amounts, arrival.lanes, arrival.steps.ends)

    def reserve_demos(self, count: int) -> Sampler:
        """The demonstrations, with room for so many more."""
        old, needed = self.demos, self.n_demo + count
        if old and needed <= old.storage.capacity:
            return old
        capacity = max(2 * needed, _ROOM_FOR_DEMOS)
        self.demos = self._make_sampler(capacity)
        if old:
            self.demos.load_state_dict(saved.resized(old.state_dict(), capacity))
        return self.demos

    def newest_amounts(self, n_envs: int) -> np.ndarray:
        """``[envs, terms]``: the reward terms' amounts in the last ``add``."""
        if len(self._newest.lanes) == n_envs:
            return self._newest.amounts
        amounts = np.zeros((n_envs, len(self.terms.by_name)))
        amounts[self._newest.lanes] = self._newest.amounts
        return amounts

    def cut(self, lane: int | None = None) -> None:
        """End the episodes under way, because their envs are about to be reset; or that in one lane."""
        for sampler in filter(None, (self.demos, self.experience)):
            sampler.storage.cut(lane)
        totals = self.terms.totals
        for key in list(totals) if lane is None else [(column, lane) for column, _ in self.terms.listeners]:
            totals.pop(key, None)

    def add_steps(self, steps: EncodedSteps, goes_on: bool = False) -> None:
        """Add logged episodes as ordinary experience. The last stays under way if ``steps.ends`` does not end it.

        :param goes_on: Whether the first goes on with the one that the call before has left under way.
        """
        count, capacity = len(steps.rewards), self.experience.storage.capacity
        if count > capacity:
            raise ValueError(f"{count:,} transitions do not fit in buffer_size={capacity:,}; raise buffer_size")
        self._add_episodes(self.experience, self.reader.read_log(steps, is_demo=False), goes_on)

    def set_demos(self, steps: EncodedSteps) -> None:
        """Hold these demonstrations, beside ``buffer_size`` other transitions."""
        arrival, self.demos = self.reader.read_log(steps, is_demo=True), self._make_sampler(len(steps.rewards))
        self._add_episodes(self.demos, arrival)

    def _add_episodes(self, sampler: Sampler, arrival: Arrival, goes_on: bool = False) -> None:
        if not goes_on:
            sampler.storage.cut()
        sampler.storage.make_room(1, len(arrival.slots) + int(arrival.steps.ends.sum()) + 1)
        Chain(sampler.adding(arrival, is_log=True))()
        self.rules.admit(sampler, arrival.slots, arrival.is_trap, sampler is self.demos, self.n_steps)

    def draw(
        self,
        batch_size: int,
        rng: np.random.Generator,
        beta: float = 1.0,
        env: VecNormalize | None = None,
        reward_scale: float = 1.0,
    ) -> tuple[Batch, Rows]:
        """Draw a batch, demonstrations first.

        Importance weights are normalised within each of the two: correcting for the quota would cancel it.

        :param beta: The exponent of the importance weights.
        :param env: Normalises observations and rewards with its current statistics.
        :param reward_scale: On the rewards, after that.
        """
        as_floats = () if env is None else observation_moments(env)
        drawn = Drawn(batch_size, self.observation_codec.leaves, as_floats, self.action_codec, self.info_keys)
        self.aim(drawn, beta, env, reward_scale)
        for step in self.drawing(drawn, rng, env, heed_overrides=False):
            step()
        return drawn.batch, drawn.rows

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A batch in SB3's form. If you override or wrap this, the updates learn from what you return."""
        n_steps, self.n_steps = self.n_steps, self.n_steps if self.samples_windows else 1
        try:
            batch, _ = self.draw(batch_size, np.random.default_rng(np.random.randint(2**31)), env=env)
        finally:
            self.n_steps = n_steps
        return overrides.as_samples(batch.map(self.to_torch), self.observation_codec)

    def update_priorities(self, rows: Rows, td_errors: np.ndarray) -> None:
        """Pass a batch's TD errors down the chain of rules. Without ``per`` there is nothing to do."""
        for step in self.prioritising(rows, td_errors, heed_overrides=False):
            step()

    # The calls above run the steps below one by one. An update has the same steps in its native chain.

    @property
    def layout(self) -> Any:
        """The steps hold for as long as this stays equal."""
        td, sampler = self.rules.td, self.experience
        rules = td.alpha, td.eps, td.demo_bonus, self.rules.cap.active, *self.rules.own
        versions = sampler.storage.version, self.demos and self.demos.storage.version
        return sampler, self.demos, versions, rules, self.sample, self.draw, self.update_priorities

    def _overridden(self) -> set[str]:
        """The calls that a subclass, a patch or a wrapper on the instance has replaced."""
        calls = {name: getattr(self, name) for name in _OWN_CALLS}
        return {name for name, call in calls.items() if getattr(call, "__func__", call) is not _OWN_CALLS[name]}

    def aim(self, drawn: Drawn, beta: float, env: VecNormalize | None, factor: float) -> None:
        """Tell the steps of ``drawing`` the other arguments of ``draw``, and the settings and prices as they are now."""
        if not (self.demos or self.experience.storage.n_added):
            raise ValueError("the replay buffer is empty: call learn() or add_transitions() first, or give demos")
        scale, limit = factor, math.inf
        if env is not None and env.norm_reward:
            scale, limit = factor / math.sqrt(env.ret_rms.var + env.epsilon), factor * env.clip_reward
        settings = self.n_steps, self.gamma, scale, limit, beta, self.demo_fraction, factor
        _SETTINGS.pack_into(drawn.settings.data, 0, *settings)
        if self.terms.by_name:
            self.terms.read_prices()

    def drawing(
        self, drawn: Drawn, rng: np.random.Generator, env: VecNormalize | None, heed_overrides: bool = True
    ) -> list[Step]:
        """The steps that fill ``drawn`` with a batch: through the user's ``sample`` or ``draw``, if there is one."""
        if heed_overrides and (step := overrides.drawing(self, self._overridden(), drawn, rng, env)):
            return [step]
        steps = drawing_steps(self.demos, self.experience, self.terms.prices, self.observation_codec, drawn, rng, env)
        return [*steps, self.sampled.counting(drawn.rows), *self._relabelling(drawn, rng, env)]

    def _relabelling(self, drawn: Drawn, rng: np.random.Generator, env: VecNormalize | None) -> list[Step]:
        """The steps with which hindsight changes a batch that has been drawn."""
        return []

    def prioritising(self, rows: Rows, td_errors: np.ndarray, heed_overrides: bool = True) -> list[Step]:
        """The steps that set a batch's priorities: through the user's ``update_priorities``, if there is one."""
        if heed_overrides and "update_priorities" in self._overridden():
            return [partial(self.update_priorities, rows, td_errors)]
        if self.experience.tree is None:
            return []
        if not td_errors.shape == rows.slots.shape == rows.is_demo.shape == rows.is_trap.shape:
            raise ValueError(f"got TD errors of shape {td_errors.shape} for {len(rows.slots)} transitions")
        priorities = np.empty(len(td_errors))
        setting = [x.prioritising(rows, priorities, x is self.demos) for x in (self.demos, self.experience) if x]
        return [*self.rules.applying(td_errors, rows, priorities), *setting]

    def unmeasured(self, everything: bool, env: VecNormalize | None) -> Iterator[tuple[Arrays, np.ndarray]]:
        """The observations and rewards that were added since the last call, or all of them, in chunks."""
        chunk = max(1, 2**22 // max(1, sum(leaf.size for leaf in self.observation_codec.leaves)))
        for sampler in filter(None, (self.demos, self.experience)):
            for observations, rewards in sampler.unmeasured(everything, chunk):
                yield normalized(observations, self.observation_codec, env), self._normalize_reward(rewards, env)

    def recent_reward(self, n: int) -> float | None:
        """The mean reward of the newest ``n`` transitions, before reward terms and scaling. None if there are none."""
        rewards = self.experience.storage.rewards[self.experience.storage.newest(n)]
        return float(rewards.mean(dtype=np.float64)) if len(rewards) else None

    def stats(self) -> dict[str, float]:
        """What has been replayed so far, and the priorities now; ``docs/traps.md`` defines each figure."""
        return self._figures(fresh=True)

    def _figures(self, fresh: bool) -> dict[str, float]:
        priorities = self.sampled.mean_priorities(self.experience, self.n_steps, self.reader.n_traps > 0, fresh)
        return statistics.figures(priorities, self.n_sampled, self.rules.cap, self.n_demo)

    def logged(self) -> dict[str, float]:
        """Those of ``stats()`` that are about something that is on, and the reward terms' own figures."""
        names = statistics.PRIORITIES * self.per + statistics.DEMOS * bool(self.demos)
        names += statistics.TRAPS * self.has_trap_rule
        figures = {name: value for name, value in self._figures(fresh=False).items() if name in names} if names else {}
        return figures | self.terms.logged()

    def to_transitions(self, demos: bool = False) -> Transitions:
        """The agent's experience, or the demonstrations, in the environment's units."""
        sampler = self.demos if demos else self.experience
        if sampler is None or not sampler.storage.size:
            raise ValueError(f"the replay buffer holds no {'demonstrations' if demos else 'experience'}")
        return self.reader.to_transitions(sampler.storage.to_steps())

    def state_dict(self) -> dict[str, Any]:
        """The contents, as arrays and plain values. The settings are the model's, and are left out."""
        return {
            "format_version": FORMAT_VERSION,
            "observation_space": self.observation_codec.description,
            "action_space": self.action_codec.description,
            "n_envs": self.n_envs,
            "experience": self.experience.state_dict(),
            "demos": self.demos.state_dict() if self.demos else None,
            "n_sampled": self.n_sampled,
            "n_traps": self.reader.n_traps,
            "has_raw_rewards": self.has_raw_rewards,
            "reward_terms": self.terms.state_dict(),
            **self.rules.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], grows: bool = True) -> None:
        """Take over all that a buffer held, growing to its size if need be. Its demonstrations, if any, replace ours.

        :param grows: With False, keep the newest steps that fit.
        """
        state = self._checked(state)
        self._load(state, max(self.experience.storage.capacity, grows * state["experience"]["storage"]["capacity"]))

    def take_over(self, other: "AxiomReplayBuffer") -> None:
        """Take the contents of a buffer that was unpickled, as far as they fit in our own size."""
        state, capacity = self._checked(other.state_dict() | other.state_of_rules), self.experience.storage.capacity
        if other.n_transitions > capacity:
            warnings.warn(
                f"the saved buffer holds {other.n_transitions:,} transitions, and only the newest fit in "
                f"buffer_size={capacity:,}; raise buffer_size to keep them all",
                stacklevel=3,
            )
        self._load(state, capacity)

    def _checked(self, state: dict[str, Any]) -> dict[str, Any]:
        state = saved.upgraded(state, FORMAT_VERSION)
        for name in ("observation_space", "action_space"):
            if build(state[name]) != getattr(self, name):
                raise ValueError(f"the saved buffer's {name} is {build(state[name])}, not {getattr(self, name)}")
        saved.check(state, self.observation_codec.leaves, self.action_codec)
        saved.warn_of_gaps(state, self.info_keys, self.terms.by_name)
        return state

    def _load(self, state: dict[str, Any], capacity: int) -> None:
        self.experience = self._make_sampler(capacity)
        self.experience.load_state_dict(saved.resized(state["experience"], capacity))
        if state["demos"] is not None:
            self.demos = self._make_sampler(state["demos"]["storage"]["capacity"])
            self.demos.load_state_dict(state["demos"])
        self.sampled.load_state_dict(state["n_sampled"])
        self.reader.n_traps, self.has_raw_rewards = state["n_traps"], state["has_raw_rewards"]
        self.terms.load_state_dict(state["reward_terms"])
        self.rules.load_state_dict(state)
        if self._trap_term is not None and saved.TRAP_TERM not in state["reward_terms"]:
            self.reader.mark_traps(self.experience.storage, self._trap_term)
        self._chains.clear()

    # SB3 pickles buffers. The pickle holds only the state above, so that it outlives changes to these classes.

    def _pickled(self) -> dict[str, Any]:
        names = ("n_steps", "gamma", "per", "info_keys", "demo_fraction", "handle_timeout_termination")
        td, settings = self.rules.td, {name: getattr(self, name) for name in names}
        settings |= {"per_alpha": td.alpha, "per_eps": td.eps, "demo_priority_bonus": td.demo_bonus}
        return self.state_dict() | {"settings": settings | {"trap_aware": self.rules.cap.active}}

    def __getstate__(self) -> dict[str, Any]:
        return saved.with_checksums(self._pickled())

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved.verify_checksums(state, FORMAT_VERSION)
        terms = [
            SavedTerm(name, **rest) for name, rest in saved.upgraded(state, FORMAT_VERSION)["reward_terms"].items()
        ]
        both_spaces = build(state["observation_space"]), build(state["action_space"])
        settings = state["settings"] | {"trap_penalty": 0.0, "reward_terms": terms}
        AxiomReplayBuffer.__init__(self, 1, *both_spaces, "cpu", state["n_envs"], **settings)
        self._trap_term = self.terms.by_name.get(saved.TRAP_TERM)
        self.load_state_dict(state)
        #: What a buffer without its model's rules cannot hold, for ``take_over``.
        self.state_of_rules = {"rules": state["rules"]}

    def __deepcopy__(self, memo: dict[int, Any]) -> "AxiomReplayBuffer":
        clone = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return clone


_OWN_CALLS = {
    name: getattr(AxiomReplayBuffer, name) for name in ("sample", "draw", "update_priorities", *overrides.INNER_CALLS)
}
