"""Checks of how episodes end: ``terminated`` says that nothing follows, and ``truncated`` that the env stopped looking."""

import numpy as np

from sb3_axiom.diagnosis import regression
from sb3_axiom.diagnosis.evidence import Evidence, Finding, certain

_FEWEST_EPISODES = 5


def _limit(run: Evidence, flags: np.ndarray) -> int | None:
    """The length at which no episode goes on, if these flags end episodes there."""
    longest = int(run.lengths.max())
    return longest if np.sum(flags[run.last] & (run.lengths == longest)) >= _FEWEST_EPISODES else None


@certain
def limit_below_demos(run: Evidence) -> Finding | None:
    limit, demos = _limit(run, run.truncated), run.demos
    if limit is None or demos is None or not demos.terminated[demos.last].all() or demos.lengths.min() <= limit:
        return None
    return Finding(
        "time_limit",
        f"the env cuts episodes after {limit:,} steps, but the demonstrations need {demos.lengths.min():,} to "
        f"{demos.lengths.max():,} to reach their end. Raise the time limit, as in "
        f"max_episode_steps={2 * demos.lengths.max()}.",
    )


def end_as_truncation(run: Evidence) -> Finding | None:
    """The task has a last step, which the observation counts towards, and the env reports it as a time limit."""
    limit, clocks = _limit(run, run.truncated), np.flatnonzero(run.clocks & run.counters)
    if (
        limit is None
        or not len(clocks)
        or run.terminated.any()
        or run.success_rate is not None
        or not np.ptp(run.rewards)
    ):
        return None
    name, end = run.inputs[clocks[0]].code("obs"), run.next_observations[run.truncated, clocks[0]]
    return Finding(
        "time_limit",
        f"every episode ends after {limit:,} steps with truncated=True, and {name} is a clock. So the agent adds the "
        f"value of a future from {name} = {np.median(end):g} on, which it never sees, and does not plan for the end. If "
        "the task is over then, return terminated=True at that step. If it goes on, take the clock out of the observation.",
    )


def limit_as_termination(run: Evidence) -> Finding | None:
    limit = _limit(run, run.terminated)
    if limit is None or limit < 10 or run.truncated.sum() >= _FEWEST_EPISODES or run.clocks.any():
        return None
    ends = run.terminated & (run.time == limit - 1)
    if _shows_in_observation(run, ends):
        return None
    return Finding(
        "time_limit",
        f"{ends.sum():,} episodes end after exactly {limit:,} steps with terminated=True, and nothing in the "
        "observation shows that end. The agent takes it for a sudden death in whatever state it was in. If it is only "
        "a time limit, return truncated=True and terminated=False. If the task is over then, put the time left into "
        "the observation.",
    )


def goal_as_truncation(run: Evidence) -> Finding | None:
    early = run.truncated & (run.time < run.lengths.max() - 1)
    lengths = run.time[early] + 1
    if len(np.unique(lengths)) < _FEWEST_EPISODES or early.sum() < 2 * _FEWEST_EPISODES:
        return None
    if not _shows_in_observation(run, early):
        return None
    return Finding(
        "time_limit",
        f"{len(lengths):,} episodes end with truncated=True after {lengths.min():,} to {lengths.max():,} steps, in "
        "states that the observation tells apart. That is no time limit, but the agent values those states as if the "
        "episode went on. Return terminated=True for a goal or a failure; step() gives obs, reward, terminated, "
        "truncated, info in that order.",
    )


def _shows_in_observation(run: Evidence, ends: np.ndarray) -> bool:
    """Whether the last observations of these episodes differ from those of their other steps.

    The others are from the second half of each episode, since a start differs from an end in any task.
    """
    is_own = ends[run.last][run.episode]
    others = np.flatnonzero(is_own & ~ends & (2 * run.time >= run.lengths[run.episode]))
    last = regression.sample(np.flatnonzero(ends))[:2000]
    if len(others) < len(last):
        return True
    rows = np.sort(np.append(last, np.random.default_rng(0).permutation(others)[: 5 * len(last)]))
    features = regression.expanded(regression.state_features(run, run.next_observations[rows]))
    return bool(regression.unexplained(features, ends[rows, None].astype(float))[0] < 0.7)
