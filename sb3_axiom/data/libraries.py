"""Steps that other libraries hold: an SB3 replay buffer, a Minari dataset."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_axiom.data.fields import Field, apply, as_field, concatenate, numeric_infos


def read_sb3_buffer(buffer: Any) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``: each environment's steps in turn, oldest first."""
    size = buffer.buffer_size
    slots = (np.arange(size) + buffer.pos) % size if buffer.full else np.arange(buffer.pos)
    if buffer.full and buffer.optimize_memory_usage:
        slots = slots[1:]  # The oldest step's observation was overwritten by the newest one's next.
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
    episodes = [_episode(episode) for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise ValueError("the log is empty: it has no steps")
    # A field that only some episodes have would have to be made up for the others.
    shared = [key for key in episodes[0]["infos"] if all(key in episode["infos"] for episode in episodes)]
    for episode in episodes:
        episode["infos"] = {key: episode["infos"][key] for key in shared}
    return {name: concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def _episode(episode: Any) -> dict[str, Any]:
    observations: Field = as_field("observations", episode.observations)
    truncations = np.array(episode.truncations, bool)
    truncations[-1] |= not episode.terminations[-1]
    n_steps = len(episode)
    return {
        "observations": apply(lambda values: values[:-1], observations),
        "actions": as_field("actions", episode.actions),
        "rewards": episode.rewards,
        "next_observations": apply(lambda values: values[1:], observations),
        "terminations": episode.terminations,
        "truncations": truncations,
        # Minari's collector stores the reset's info first.
        "infos": {key: x[-n_steps:] for key, x in numeric_infos(episode.infos).items() if len(x) - n_steps in (0, 1)},
    }
