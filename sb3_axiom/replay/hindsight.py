"""Hindsight experience replay (Andrychowicz et al. 2017), in our own buffer."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from sb3_axiom.checks import check_integer, check_option
from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.batch import Drawn
from sb3_axiom.replay.buffer import AxiomReplayBuffer
from sb3_axiom.replay.drawing import normalized
from sb3_axiom.replay.sampler import LIMIT, SCALE
from sb3_axiom.replay.storage import ADDED, CLOSED, FOLLOWING, NEXT_ROW, PREVIOUS, Storage

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_FINAL, _EPISODE = GoalSelectionStrategy.FINAL.value, GoalSelectionStrategy.EPISODE.value
# The columns of the index. A step's POSITION in its episode counts from 1. With b the lowest set bit of that, AHEAD and
# BEHIND are the slots b steps later and earlier, or -1. As in a Fenwick tree, any step is then O(log² n) hops away.
POSITION, AHEAD, BEHIND = range(3)


class HindsightBuffer(AxiomReplayBuffer):
    """What ``replay_buffer_class=HerReplayBuffer`` gives. Its own arguments are that class's.

    Each row of a batch, but for demonstrations, has its goal replaced with the chance ``her_ratio``, by one that its episode
    achieved. An episode under way is drawn from too, as far as it has come.
    """

    env: VecEnv | None = None
    #: A storage, its index, and how many of its transitions have been indexed. It is built by drawing, and never saved.
    _index: tuple[Storage, np.ndarray, np.ndarray] | None = None

    def __init__(
        self,
        *args: Any,
        env: VecEnv | None = None,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_integer("n_sampled_goal", n_sampled_goal, 0)
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        check_option("goal_selection_strategy", strategy, ("future", "final", "episode"))
        self.env, self.n_sampled_goal = env, n_sampled_goal
        self.her_ratio, self.goal_selection_strategy = (
            1 - 1 / (n_sampled_goal + 1),
            GoalSelectionStrategy[strategy.upper()],
        )
        shapes = {leaf.name: leaf.shape for leaf in self.observation_codec.leaves}
        if DESIRED not in shapes or shapes.get(ACHIEVED) != shapes[DESIRED]:
            raise ValueError(
                f"HerReplayBuffer needs a Dict observation with an {ACHIEVED!r} and a {DESIRED!r} of one shape, not {shapes}"
            )

    def follow(self, env: VecEnv) -> None:
        super().follow(env)
        self.env = env

    set_env = follow

    def truncate_last_trajectory(self) -> None:
        """As in SB3: end the episodes under way, so that none of their goals comes from the next steps."""
        if (self.experience.storage.lanes != CLOSED).any():
            self.cut()
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated; if the env is still in that episode, give "
                "load_replay_buffer truncate_last_traj=False",
                stacklevel=3,
            )

    @property
    def layout(self) -> Any:
        return super().layout, self.her_ratio, self.goal_selection_strategy

    def _relabelling(self, drawn: Drawn, rng: np.random.Generator, env: VecNormalize | None) -> list[Step]:
        storage = self.experience.storage
        if self._index is None or self._index[0] is not storage:
            self._index = storage, np.zeros((storage.capacity, 3), np.int64), np.zeros(1, np.int64)
        _, index, n_indexed = self._index
        rows, how = np.empty(drawn.size, np.int64), (float(self.her_ratio), self.goal_selection_strategy.value)
        return [
            Call(_extend_index, storage.links, storage.counts, index, n_indexed),
            Call(_choose_goals, storage.links, storage.counts, index, drawn.slots, drawn.bounds, rng, *how, rows),
            partial(self._relabel, drawn, rows, env),
        ]

    def _relabel(self, drawn: Drawn, rows: np.ndarray, env: VecNormalize | None) -> None:
        storage, (chosen,) = self.experience.storage, (rows >= 0).nonzero()
        if self.env is None:
            raise ValueError("HerReplayBuffer needs the env, for its compute_reward; give one to load() or set_env()")
        if not len(chosen):
            return
        ends = drawn.pool_rows[1, chosen]
        achieved, goals = storage.columns[ACHIEVED].read(ends), storage.columns[ACHIEVED].read(rows[chosen])
        (rewards,) = self.env.env_method("compute_reward", achieved, goals, [{} for _ in chosen], indices=[0])
        if np.size(rewards) != len(chosen) or not np.isfinite(rewards).all():
            raise ValueError(
                f"for {len(chosen)} goals, compute_reward must give as many finite numbers, not {rewards!r:.80}"
            )
        scale, limit = drawn.settings[[SCALE, LIMIT]].tolist()
        rewards = (np.ravel(rewards) - self.terms.charges(storage.amounts[drawn.slots[chosen]])) * scale
        drawn.batch.rewards[chosen] = np.maximum(np.minimum(rewards, limit), -limit)
        if env is not None:
            goals = normalized(storage.observations(ends) | {DESIRED: goals}, self.observation_codec, env)[DESIRED]
        drawn.observations[DESIRED][:, chosen] = goals

    def _pickled(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("n_sampled_goal", "her_ratio", "goal_selection_strategy")}
        return super()._pickled() | {"hindsight": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(state["hindsight"])

    def __deepcopy__(self, memo: dict[int, Any]) -> AxiomReplayBuffer:
        memo.setdefault(id(self.env), self.env)  # Unless it is being copied with a model.
        return super().__deepcopy__(memo)


@kernel
def _is_earlier(other: int, slot: int, n_added: int, capacity: int) -> bool:
    """Whether a pointer backwards from ``slot`` still holds. A slot that has been overwritten is the newer one."""
    return other >= 0 and (other - n_added) % capacity < (slot - n_added) % capacity


@kernel
def _extend_index(links: np.ndarray, counts: np.ndarray, index: np.ndarray, n_indexed: np.ndarray) -> None:
    n_added, capacity = counts[ADDED], len(links)
    for number in range(max(n_indexed[0], n_added - capacity), n_added):
        slot = number % capacity
        other = int(links[slot, PREVIOUS])
        position = index[other, POSITION] + 1 if other >= 0 and links[other, FOLLOWING] == slot else 1
        index[slot, POSITION], index[slot, AHEAD], index[slot, BEHIND] = position, -1, -1
        # The steps 1, 2, 4, ... before this one skip to it, up to the one that it skips back to.
        later = slot
        while position > 1 and _is_earlier(other, later, n_added, capacity):
            if position - index[other, POSITION] == position & -position:
                index[slot, BEHIND] = other
                break
            index[other, AHEAD] = slot
            later, other = other, index[other, BEHIND]
    n_indexed[0] = n_added


@kernel
def _advance(links: np.ndarray, index: np.ndarray, slot: int, target: int) -> int:
    """The step at the position ``target`` of a slot's episode, or its last one if it has not come so far."""
    while index[slot, POSITION] < target and links[slot, FOLLOWING] >= 0:
        position = index[slot, POSITION]
        can_skip = index[slot, AHEAD] >= 0 and position + (position & -position) <= target
        slot = index[slot, AHEAD] if can_skip else links[slot, FOLLOWING]
    return slot


@kernel
def _choose_goals(
    links: np.ndarray, counts: np.ndarray, index: np.ndarray, slots: np.ndarray, bounds: np.ndarray,
    rng: np.random.Generator, ratio: float, strategy: int, rows: np.ndarray,
) -> None:  # fmt: skip
    """For each of a batch, the row of the pool that has its new goal, or -1. The future begins with the step itself."""
    for i in range(len(slots)):
        rows[i], slot = -1, slots[i]
        if i < bounds[1] or rng.random() >= ratio:
            continue
        goal = _advance(links, index, slot, 2**62)
        while strategy == _EPISODE and links[slot, PREVIOUS] >= 0 and links[links[slot, PREVIOUS], FOLLOWING] == slot:
            can_skip = _is_earlier(index[slot, BEHIND], slot, counts[ADDED], len(links))
            slot = index[slot, BEHIND] if can_skip else links[slot, PREVIOUS]
        if strategy != _FINAL:
            first = index[slot, POSITION]
            goal = _advance(links, index, slot, first + int(rng.random() * (index[goal, POSITION] - first + 1)))
        rows[i] = links[goal, NEXT_ROW]
