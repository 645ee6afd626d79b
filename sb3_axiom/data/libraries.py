"""Steps that other libraries hold: an SB3 replay buffer, a Minari dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_axiom.data.account import Account
from sb3_axiom.data.episodes import LAST_OBSERVATIONS, count_ends, only
from sb3_axiom.data.fields import Origin, as_field, check_lengths, concatenate, named, numeric_infos, take


def read_sb3_buffer(buffer: Any) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``: each environment's steps in turn, oldest first."""
    size, account = buffer.buffer_size, Account()
    slots = (np.arange(size) + buffer.pos) % size if buffer.full else np.arange(buffer.pos)
    if buffer.full and buffer.optimize_memory_usage:
        slots = slots[1:]
        account.note("dropped", "dropped each environment's oldest step, whose observation the buffer has overwritten")
    if not len(slots):
        raise ValueError("the log is empty: it has no steps")

    def rows(stored: Any, space: Any = None, at: np.ndarray = slots) -> Any:
        if isinstance(stored, dict):
            return {key: rows(part, space[key], at) for key, part in stored.items()}
        return stored[at].swapaxes(0, 1).reshape(len(at) * buffer.n_envs, *(() if space is None else space.shape))

    observations = rows(buffer.observations, buffer.observation_space)
    dones, timeouts = rows(buffer.dones) != 0, rows(buffer.timeouts) != 0
    if buffer.optimize_memory_usage:
        next_observations = rows(buffer.observations, buffer.observation_space, (slots + 1) % size)
        next_observations[dones] = observations[dones]  # The slot holds the next episode's first observation.
        if dones.any():
            what = "the buffer keeps no time limits, so every episode's end is read as terminal"
            account.note("ends", what, advice="if some are not, fill it without optimize_memory_usage")
    else:
        next_observations = rows(buffer.next_observations, buffer.observation_space)
    space = buffer.action_space
    actions = rows(buffer.actions, space)
    if isinstance(space, spaces.Box):
        actions = space.low + (actions + 1) * (0.5 * (space.high - space.low))

    terminations = dones & ~timeouts
    ends = dones.copy()
    ends[len(slots) - 1 :: len(slots)] = True
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rows(buffer.rewards),
        "next_observations": next_observations,
        "terminations": terminations,
        "truncations": ends & ~terminations,
        "account": account,
    }


def open_minari(source: str | Path) -> Any:
    """The dataset with this id or in this folder. Nothing is downloaded."""
    try:
        import minari
    except ImportError as error:
        raise ImportError(f"{source} names a Minari dataset; to read it, pip install 'sb3-axiom[minari]'") from error
    if isinstance(source, Path):
        return minari.MinariDataset(source / "data")
    try:
        return minari.load_dataset(source, download=False)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{source} is neither a file nor a Minari dataset on this machine; to fetch one: minari download {source}"
        ) from None


def read_minari(dataset: Any) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``."""
    passed_over: set[str] = set()
    episodes = [_episode(episode, passed_over) for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise ValueError("the log is empty: it has no steps")
    # A field that only some episodes have would have to be made up for the others.
    shared = [key for key in episodes[0]["infos"] if all(key in episode["infos"] for episode in episodes)]
    for episode in episodes:
        episode["infos"] = {key: episode["infos"][key] for key in shared}
    fields: dict[str, Any] = {name: concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    steps = np.flatnonzero(fields.pop("is_whole"))
    columns = {name: list(named(name, fields[name])) for name in ("observations", "actions", "infos")}
    account = Account(
        columns={name: keys for name, keys in columns.items() if keys},
        passed_over=sorted(passed_over - {*columns["infos"]}),
        ends=count_ends(fields),
    )
    return {**only(steps, fields, Origin(), account, LAST_OBSERVATIONS), "account": account}


def _episode(episode: Any, passed_over: set[str]) -> dict[str, Any]:
    observations = as_field("observations", _without_text("observations/", episode.observations, passed_over))
    passed_over.update(f"infos/{key}" for key in episode.infos or ())
    truncations = np.array(episode.truncations, bool)
    truncations[-1] |= not episode.terminations[-1]
    n_steps, n_observations = len(episode), check_lengths({"observations": observations})
    if n_observations - n_steps not in (0, 1):
        raise ValueError(f"episode {episode.id} has {n_observations} observations for {n_steps} steps")
    steps = np.arange(n_steps)
    return {
        "observations": take(observations, steps),
        "actions": as_field("actions", _without_text("actions/", episode.actions, passed_over)),
        "rewards": episode.rewards,
        "next_observations": take(observations, np.minimum(steps + 1, n_observations - 1)),
        "terminations": episode.terminations,
        "truncations": truncations,
        "is_whole": (steps + 1 < n_observations) | np.array(episode.terminations, bool),
        # Minari's collector stores the reset's info first.
        "infos": {key: x[-n_steps:] for key, x in numeric_infos(episode.infos).items() if len(x) - n_steps in (0, 1)},
    }


def _without_text(prefix: str, batch: Any, passed_over: set[str]) -> Any:
    """A Dict's or Tuple's batch without its Text parts, which Minari gives as lists of strings."""
    if not isinstance(batch, Mapping | tuple):
        return batch
    parts = {}
    for key, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
        if isinstance(part, list | np.ndarray) and isinstance(part[0], str | bytes):
            passed_over.add(f"{prefix}{key}")
        else:
            parts[key] = _without_text(f"{prefix}{key}.", part, passed_over)
    return parts
