"""``record_demos``: running a policy in an environment and keeping its steps."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from sb3_axiom import registry
from sb3_axiom.checks import check_integer
from sb3_axiom.data.fields import Field
from sb3_axiom.data.transitions import Transitions
from sb3_axiom.envs.values import one_each, reshaped, warn_of_lost_ends
from sb3_axiom.envs.wrapper import has_mask_key, padded_env
from sb3_axiom.runtime.spaces.sets import stacked
from sb3_axiom.spaces import MASK_KEY, PLAIN_KEY, ActionCodec, ObservationCodec, by_name
from sb3_axiom.spaces.description import describe

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

_TIME_LIMIT = "TimeLimit.truncated"
#: The observation, action, reward, next observation, two flags and info, in the order of ``Transitions.from_arrays``.
_Step = tuple[Any, Any, float, Any, bool, bool, dict[str, Any]]


def record_demos(
    env: "gym.Env | gym.vector.VectorEnv | VecEnv | str", policy: Any, n_episodes: int, seed: int | None = None
) -> Transitions:
    """Run a policy for whole episodes and return its steps, with raw observations and rewards.

    :param env: A Gymnasium environment, its id, a vector env or a VecEnv. Masks are recorded as ``wrap_env`` gives them.
    :param policy: ``f(obs) -> action``, which sees one of the environment's own observations, or a model, which acts
        deterministically and sees observations normalised as they were in training.
    :param n_episodes: How many episodes to keep. A VecEnv's environments each give an equal share.
    :param seed: For the first reset and for the action space.
    """
    check_integer("n_episodes", n_episodes, 1)
    if seed is not None:
        check_integer("seed", seed, 0)
        seed = int(seed)
    policy = checked_policy(policy)
    with ExitStack() as cleanup:
        if isinstance(env, str):
            registry.register_envs()
            env = cleanup.enter_context(gym.make(env))
        if isinstance(env, gym.Env):
            steps = _padded(list(_run_env(env, policy, n_episodes, seed)), _sequences(env))
        else:
            env = _vec_env(env)
            steps = _run_vec_env(env, policy, n_episodes, seed, cleanup)
        return _gather(steps, env.action_space)


def _run_env(env: gym.Env, policy: Any, n_episodes: int, seed: int | None) -> Iterator[_Step]:
    raw: deque[Any] = deque(maxlen=1)

    def remembered(observation: Any) -> Any:  # As it is before wrap_env.
        raw.append(observation)
        return observation

    flat = padded_env(gym.wrappers.TransformObservation(env, remembered, None), dict.fromkeys(_sequences(env), 0))
    predict = predictor(policy) if hasattr(policy, "predict") else None
    if seed is not None:
        env.action_space.seed(seed)
    for episode in range(n_episodes):
        observation = _kept(flat.reset(seed=None if episode else seed)[0], flat.observation_space)
        done, is_first = False, True
        while not done:
            action = predict(observation, np.array([is_first])) if predict else policy(raw[0])
            if isinstance(action, np.ndarray) and isinstance(env.action_space, gym.spaces.Discrete):
                action = action.item()
            logged = copy.deepcopy(action)
            following, reward, terminated, truncated, info = flat.step(action)
            following = _kept(following, flat.observation_space)
            reward = float(one_each("reward", reward, 1)[0])
            yield observation, logged, reward, following, bool(terminated), bool(truncated), _numbers(info)
            observation, done, is_first = following, terminated or truncated, False


def _sequences(env: gym.Env) -> list[str]:
    return [leaf.name for leaf in ObservationCodec(describe(env.observation_space)).sets]


def _padded(steps: list[_Step], names: list[str]) -> list[_Step]:
    """With each of these sets padded to the most rows that it ever had."""
    observations = [step[side] for side in (0, 3) for step in steps]
    for name in names:
        tables = stacked([by_name(x)[name] for x in observations], 1)
        observations = [x | {name: y} if isinstance(x, dict) else y for x, y in zip(observations, tables, strict=True)]
    return [(observations[n], *step[1:3], observations[len(steps) + n], *step[4:]) for n, step in enumerate(steps)]


def _kept(observation: Any, space: gym.Space) -> Any:
    """A copy in the space's shape: an environment or a policy may write into the same array at every step."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _kept(value, space[key]) if key in space.spaces else value for key, value in observation.items()}
    return copy.deepcopy(observation) if space.shape is None else reshaped(observation, space.shape).copy()


def _vec_env(env: Any) -> "VecEnv":
    from stable_baselines3.common.vec_env import VecEnv

    from sb3_axiom.envs.vec import adopt

    if not isinstance(env, VecEnv | gym.vector.VectorEnv):
        raise TypeError(f"env must be a Gymnasium env, its id, a vector env or a VecEnv, not a {type(env).__name__}")
    return adopt(env)


def _run_vec_env(env: Any, policy: Any, n_episodes: int, seed: int | None, cleanup: ExitStack) -> list[_Step]:
    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    from sb3_axiom.envs.gym_vector import RESET_STEP
    from sb3_axiom.envs.lean import LeanVecEnv
    from sb3_axiom.envs.probes import layers

    normalizer = unwrap_vec_normalize(env)
    predict = predictor(policy, normalizer) if hasattr(policy, "predict") else None
    if normalizer is not None:
        # Switched off, since its clipping cannot be undone afterwards and its statistics should not move.
        for switch in ("norm_obs", "norm_reward", "training"):
            cleanup.callback(setattr, normalizer, switch, getattr(normalizer, switch))
            setattr(normalizer, switch, False)
    if seed is not None:
        env.seed(seed)
        env.action_space.seed(seed)

    # A fixed share for each environment: taking the first episodes to finish would favour short ones.
    wanted = [len(range(index, n_episodes, env.num_envs)) for index in range(env.num_envs)]
    steps: list[list[_Step]] = [[] for _ in wanted]
    is_nested = isinstance(env.action_space, gym.spaces.Tuple | gym.spaces.Dict)
    batch, looks_lost, starts = env.reset(), [], np.ones(env.num_envs, bool)
    while any(wanted):
        observations = [_row(batch, index) for index in range(env.num_envs)]
        actions: Any = predict(batch, starts) if predict else [policy(_row(batch, i)) for i in range(env.num_envs)]
        logged = copy.deepcopy(actions)
        batch, rewards, dones, infos = env.step(actions if is_nested else np.asarray(actions))
        starts = np.logical_or(dones, [RESET_STEP in info for info in infos])
        for i in np.flatnonzero(wanted).tolist():
            if infos[i].get(RESET_STEP):
                continue
            following = _row(batch, i)
            if dones[i]:
                first, following = following, _last_observation(infos[i], env.observation_space)
                looks_lost.append(data_equivalence(following, first) and not data_equivalence(first, observations[i]))
            cut = bool(dones[i] and infos[i].get(_TIME_LIMIT, False))
            flags = bool(dones[i]) and not cut, cut
            steps[i].append((observations[i], logged[i], rewards[i], following, *flags, _numbers(infos[i])))
            wanted[i] -= int(dones[i])
    if all(looks_lost) and not isinstance(layers(env)[-1], LeanVecEnv):
        warn_of_lost_ends()
    return [step for own in steps for step in own]


def checked_policy(policy: Any) -> Any:
    """A function, or something with ``predict``. That method returns ``(action, state)``, so it stands for its model."""
    if not callable(policy) and not hasattr(policy, "predict"):
        raise TypeError(f"policy must be a function f(obs) -> action or a model with predict(), not {policy!r:.80}")
    return policy.__self__ if inspect.ismethod(policy) and policy.__name__ == "predict" else policy


def _last_observation(info: dict[str, Any], space: gym.Space) -> Any:
    if "terminal_observation" not in info:
        raise ValueError("the VecEnv ended an episode with no info['terminal_observation'], which a recording needs")
    return _kept(info["terminal_observation"], space)


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    if isinstance(batch, dict):
        return {key: _row(part, index) for key, part in batch.items()}
    return np.array(batch[index])[()]


def _statistics(model: Any, env_normalizer: "VecNormalize | None") -> dict[str, Any] | None:
    """The ``VecNormalize`` statistics that the model's observations need."""
    from sb3_axiom.envs.normalization import statistics_of

    if hasattr(model, "vec_normalize_statistics"):
        return model.vec_normalize_statistics()
    has_env = getattr(model, "env", None) is not None
    if not has_env and (saved := getattr(model, "_saved_statistics", None)):  # From a run or a safetensors file.
        return saved
    # SB3's zip has no statistics, so a stock model with no environment relies on those of the one it runs in.
    normalizer = model.get_vec_normalize_env() if has_env else env_normalizer
    return None if normalizer is None else statistics_of(normalizer)


def normalized(observation: Any, statistics: dict[str, Any]) -> Any:
    arrays = dict(by_name(observation))
    limit = statistics["clip_obs"]
    for key, moments in statistics["observations"].items():
        scaled = np.subtract(arrays[key], moments["mean"]) / np.sqrt(np.add(moments["var"], statistics["epsilon"]))
        arrays[key] = np.clip(scaled, -limit, limit).astype(np.float32)
    return arrays if isinstance(observation, dict) else arrays[PLAIN_KEY]


def predictor(model: Any, env_normalizer: "VecNormalize | None" = None) -> Callable[..., Any]:
    """The model's action for a raw observation in ``wrap_env``'s form.

    A model with a state needs the observations in their order, and with each, whether an episode starts with it. It
    may be told what was really done at the step before.
    """
    statistics = _statistics(model, env_normalizer)
    space = getattr(model, "observation_space", None)
    takes, state = inspect.signature(model.predict).parameters, None

    def predict(observation: Any, episode_start: Any = None, applied: Any = None) -> Any:
        nonlocal state
        masks = {}
        if isinstance(observation, dict) and MASK_KEY in observation and space is not None and not has_mask_key(space):
            observation = dict(observation)
            mask = observation.pop(MASK_KEY)
            masks = {"action_masks": mask.astype(bool)} if "action_masks" in takes else {}
            if not isinstance(space, gym.spaces.Dict):
                observation = observation[PLAIN_KEY]
        if statistics is not None:
            observation = normalized(observation, statistics)
        memory: dict[str, Any] = {} if state is None else {"state": state, "episode_start": episode_start}
        if memory and applied is not None and "applied" in takes:
            memory["applied"] = applied
        action, state = model.predict(observation, deterministic=True, **masks, **memory)
        if state is not None and episode_start is None:
            raise ValueError("this policy carries a state through an episode, so single rows of a log cannot judge it")
        return action

    return predict


def _numbers(info: dict[str, Any]) -> dict[str, Any]:
    kinds = (int, float, np.bool_, np.integer, np.floating)
    return {str(key): value for key, value in info.items() if isinstance(value, kinds) and key != _TIME_LIMIT}


def _gather(steps: list[_Step], action_space: gym.Space) -> Transitions:
    observations, actions, rewards, following, terminations, truncations, infos = map(list, zip(*steps, strict=True))
    logged: Field | list[Any] = actions
    if isinstance(action_space, gym.spaces.Tuple | gym.spaces.Dict):
        logged = ActionCodec(describe(action_space, "action")).split(actions)
    keys = dict.fromkeys(key for info in infos for key in info)
    columns = {key: np.array([info.get(key, False) for info in infos]) for key in keys}
    return Transitions.from_arrays(observations, logged, rewards, following, terminations, truncations, columns)
