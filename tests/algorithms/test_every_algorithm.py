"""The suite that every algorithm runs."""

import copy
import errno
import io
import json
import multiprocessing
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomSAC, load_safetensors, record_demos, save_safetensors
from tests.envs import ALGORITHMS, Random, actions_of, box, small, weights

pytestmark = pytest.mark.parametrize("cls", ALGORITHMS)
both_engines = pytest.mark.parametrize("engine", ["fused", "torch"])
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


def env_of(cls, observations=None):
    return Random(observations, actions_of(cls))


def vec_env_of(cls, n_envs, **kwargs):
    return make_vec_env(lambda: env_of(cls), n_envs, **kwargs)


def demos_of(cls):
    env = env_of(cls)
    env.action_space.seed(0)
    return record_demos(env, lambda obs: env.action_space.sample(), 3, seed=0)


def everything(cls):
    options = {"per": True, "n_steps": 3, "trap_aware": True, "trap_penalty": 0.5, "demos": demos_of(cls)}
    return (
        options
        | {"pretrain_steps": 5, "policy_kwargs": {"dropout": 0.1}}
        | ({"noisy": True} if "noisy" in cls.defaults() else {})
    )


def greedy(model, observations=OBSERVATIONS):
    codec = getattr(model, "policy", model).action_codec
    actions = model.predict(observations, deterministic=True)[0]
    return codec.encode(codec.split(actions))


def stop_at(step):
    return ConvertCallback(lambda local_variables, _: local_variables["self"].num_timesteps < step)


def test_predict_gives_the_envs_own_actions(cls):
    model = small(cls).learn(30)
    assert isinstance(model, OffPolicyAlgorithm)
    for deterministic in (True, False):
        assert model.action_space.contains(model.predict(OBSERVATIONS[0], deterministic=deterministic)[0])
        actions, state = model.predict(OBSERVATIONS, deterministic=deterministic)
        assert (len(actions), state) == (20, None)
        assert all(map(model.action_space.contains, actions))


@both_engines
def test_the_same_seed_gives_the_same_weights(cls, engine):
    options = everything(cls)
    first, other = (weights(small(cls, engine=engine, seed=seed, **options).learn(30)) for seed in (1, 2))
    # Neither acting nor looking at values in between may change the run.
    meddler = ConvertCallback(lambda variables, _: bool(variables["self"].predict(OBSERVATIONS)))
    np.testing.assert_array_equal(weights(small(cls, engine=engine, seed=1, **options).learn(30, meddler)), first)
    assert not np.array_equal(first, other)


@both_engines
def test_after_a_checkpoint_the_next_100_updates_are_the_same(cls, engine, tmp_path):
    model = small(cls, VecNormalize(vec_env_of(cls, 2)), engine=engine, buffer_size=30, **everything(cls))
    model.learn(100, stop_at(60))
    model._n_updates += 200  # So that the scaling takes in new experience on the way.
    model.save_checkpoint(tmp_path / "checkpoint.zip")
    loaded = cls.load_checkpoint(tmp_path / "checkpoint.zip", VecNormalize(vec_env_of(cls, 2)))
    for learner in (model, loaded):
        learner.pretrain(100)
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    assert loaded.replay_buffer.stats() == model.replay_buffer.stats()
    assert loaded.learn(40, reset_num_timesteps=False).num_timesteps == 100


def test_save_and_load(cls, tmp_path):
    model, file = small(cls, per=True, n_steps=2, train_freq=(2, "step")).learn(40), io.BytesIO()
    model.save(tmp_path / "new" / "model")
    model.save(file)
    for loaded in (cls.load(tmp_path / "new" / "model"), cls.load(file), copy.deepcopy(model)):
        np.testing.assert_array_equal(greedy(loaded), greedy(model))
        th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())
        assert loaded.info() == model.info()
    model.policy.save(tmp_path / "policy")
    np.testing.assert_array_equal(greedy(type(model.policy).load(tmp_path / "policy")), greedy(model.policy))
    np.testing.assert_allclose(
        greedy(model.policy), greedy(model), atol=1e-6
    )  # The one is torch's, the other the engine's.


def test_a_copy_trains_by_itself(cls):
    model = small(cls).learn(30)
    twin, before = copy.deepcopy(model), weights(model)
    twin.train(4)
    np.testing.assert_array_equal(weights(model), before)
    model.train(4)
    np.testing.assert_array_equal(weights(model), weights(twin))


def test_set_parameters_carries_the_scaling(cls):
    model, other = small(cls).learn(40), small(cls, seed=1)
    other.set_parameters(model.get_parameters())
    np.testing.assert_array_equal(greedy(other), greedy(model))
    assert other.policy.reward_scale.factor == model.policy.reward_scale.factor != 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_save_leaves_the_earlier_file_whole(cls, failure, tmp_path, monkeypatch):
    model, calls = (
        small(cls).learn(20),
        {"model.zip": "save", "all.zip": "save_checkpoint", "replay.pkl": "save_replay_buffer"},
    )
    for name, call in calls.items():
        getattr(model, call)(tmp_path / name)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(*args):
        raise failure

    monkeypatch.setattr("os.fsync", fail)
    for name, call in calls.items():
        with pytest.raises(type(failure)):
            getattr(model.learn(5), call)(tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_schedules_go_on_unchanged_over_three_reloads(cls, tmp_path):
    class Watch(BaseCallback):
        def __init__(self, seen):
            super().__init__()
            self.seen = seen

        def _on_step(self):
            model = self.model
            state = model.exploration_rate, model._beta(), model.lr_schedule(model._current_progress_remaining)
            self.seen.append((model.num_timesteps, *state, model._axiom.progress.last_target_move))
            return True

    options = {"per": True, "learning_rate": lambda remaining: 1e-3 * remaining}
    options |= {"target_update_interval": 30} if cls.action_kind == "discrete" else {}
    options |= {"exploration_fraction": 0.8} if cls.action_kind != "continuous" else {}
    straight, broken = [], []
    small(cls, vec_env_of(cls, 4), **options).learn(200, Watch(straight))
    model = small(cls, vec_env_of(cls, 4), **options).learn(200, [Watch(broken), stop_at(44)])
    for steps in (48, 52, 56):
        model.save(tmp_path / "model")
        model = cls.load(tmp_path / "model", vec_env_of(cls, 4)).learn(steps, Watch(broken), reset_num_timesteps=False)
    assert broken == straight
    if cls.action_kind == "discrete":
        assert sorted({row[-1] for row in straight}) == [0, 32, 60, 92, 120, 152, 180]


def test_fine_tuning_keeps_exploration_low_and_warms_up_from_the_policy(cls, tmp_path):
    quiet = {"exploration_final_eps": 0.0} if cls.action_kind != "continuous" else {"action_noise": None}
    quiet |= (
        {"parameter_noise": 1e-9} if cls is AxiomHybrid else {"noisy": False} if cls.action_kind == "discrete" else {}
    )
    small(cls, **quiet).learn(30).save(tmp_path / "model")
    model = cls.load(tmp_path / "model", env_of(cls), learning_rate=1e-5, batch_size=4)
    if cls is AxiomSAC:
        th.nn.init.constant_(model.actor.log_std.bias, -30)
    stored = model.learn(16).replay_buffer.experience.storage.to_steps()
    np.testing.assert_allclose(stored.actions, greedy(model, stored.observations["obs"]), atol=1e-5)
    assert model.learn(20).logger.name_to_value["train/learning_rate"] == 1e-5
    with pytest.raises(TypeError, match="did you mean 'learning_rate'"):
        cls.load(tmp_path / "model", learning_rte=1)
    with pytest.raises(ValueError, match="gamma must be a number"):
        cls.load(tmp_path / "model", gamma=2)
    with pytest.raises(ValueError, match="normalize_obs shapes the weights"):
        cls.load(tmp_path / "model", normalize_obs=False)


def test_rl_zoos_enjoy_can_load_it(cls, tmp_path):
    model = small(cls).learn(30)
    model.save(tmp_path / "model")
    objects = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    np.testing.assert_array_equal(
        greedy(cls.load(tmp_path / "model", custom_objects=objects, seed=0, buffer_size=1)), greedy(model)
    )


def test_a_stop_and_a_second_learn_lose_nothing_and_join_nothing(cls):
    model = small(cls, Random(None, actions_of(cls), length=1000), n_steps=3).learn(100, stop_at(5))
    assert model.replay_buffer.n_transitions == 5
    steps = model.learn(4).learn(3, reset_num_timesteps=False).replay_buffer.experience.storage.to_steps()
    assert np.flatnonzero(steps.ends & ~steps.terminated).tolist() == [4, 11]


def test_callbacks_see_sb3s_names_and_the_logs_reach_tensorboard(cls, tmp_path):
    names = []
    watch = ConvertCallback(lambda variables, _: names.extend(variables) or True)
    evaluation = EvalCallback(vec_env_of(cls, 2), eval_freq=30, best_model_save_path=tmp_path, verbose=0)
    small(cls, per=True, tensorboard_log=str(tmp_path)).learn(
        70, [watch, evaluation], log_interval=1, progress_bar=True
    )
    assert {"new_obs", "rewards", "dones", "infos", "actions", "buffer_actions", "total_timesteps"} <= set(names)
    assert cls.load(tmp_path / "best_model").num_timesteps in (30, 60)
    tags = EventAccumulator(str(tmp_path / f"{cls.__name__}_1")).Reload().Tags()["scalars"]
    expected = {"rollout/ep_rew_mean", "eval/mean_reward", "replay/mean_nontrap_priority", "time/fps"}
    expected |= {f"train/{name}" for name in (cls.loss_name, "td_error", "q_mean", "grad_norm", "learning_rate")}
    assert expected <= set(tags)


def test_under_vec_normalize_raw_steps_are_stored_and_the_statistics_saved(cls, tmp_path):
    def make_env():
        return VecNormalize(make_vec_env(lambda: env_of(cls, box(3, low=100.0, high=101.0)), 3))

    model = small(cls, make_env()).learn(60)
    stored = model.replay_buffer.to_transitions()
    assert min(stored.observations.min(), stored.next_observations.min()) > 99.99
    assert model.replay_buffer.sample(50, model.env).observations.abs().max() <= 10
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(cls.load(tmp_path / "model", make_env()).env.obs_rms.mean, model.env.obs_rms.mean)
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        cls.load(tmp_path / "model", env_of(cls, box(3, low=100.0, high=101.0)))


@pytest.mark.parametrize("outside", [True, False])
def test_frame_stacking_on_either_side_of_vec_normalize(cls, outside):
    env = (
        VecFrameStack(VecNormalize(vec_env_of(cls, 2)), 2)
        if outside
        else VecNormalize(VecFrameStack(vec_env_of(cls, 2), 2))
    )
    model = small(cls, env).learn(40)
    assert model.replay_buffer.to_transitions().observations.shape == (40, 6)
    assert model._n_updates == 12


def test_the_number_of_envs_may_change(cls):
    model = small(cls, vec_env_of(cls, 3), gradient_steps=-1).learn(30)
    model.set_env(env_of(cls))
    assert model.learn(10, reset_num_timesteps=False).replay_buffer.n_transitions == 40
    assert model._n_updates == 15 + 10


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, reward: (obs * np.nan, reward), r"at step 25, the observation 'obs' of env 0: nan at \[0\]"),
        (lambda obs, reward: (obs, np.inf), "at step 25, the reward of env 0 is inf"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_nan_from_the_env_is_named_and_leaves_the_model_usable(cls, spoil, message, normalized):
    class Spoiled(gym.Wrapper):
        n_steps = 0

        def step(self, action):
            obs, reward, *_, info = self.env.step(action)
            self.n_steps += 1
            return *(spoil(obs, reward) if self.n_steps == 25 else (obs, reward)), False, False, info

    env = make_vec_env(lambda: Spoiled(env_of(cls)))
    model = small(cls, VecNormalize(env) if normalized else env)
    with pytest.raises(ValueError, match=message):
        model.learn(40)
    assert model.replay_buffer.n_transitions == 24
    assert np.isfinite(weights(model.learn(10, reset_num_timesteps=False))).all()
    assert model._n_updates == 18


@both_engines
def test_a_loss_that_is_not_finite_never_reaches_the_weights(cls, engine):
    model = small(cls, engine=engine, per=True).learn(30)
    before, priorities = weights(model), model.replay_buffer.experience.tree.priorities.copy()
    rewards = model.replay_buffer.experience.storage.rewards
    rewards[:] = np.nan
    with pytest.raises(FloatingPointError, match="at step 30, update 15, the critic's loss is nan"):
        model.train(1)
    np.testing.assert_array_equal(weights(model), before)
    np.testing.assert_array_equal(model.replay_buffer.experience.tree.priorities, priorities)
    rewards[:] = 0
    assert np.isfinite(weights(model.learn(20))).all()


def test_ctrl_c_leaves_a_model_that_trains_on(cls):
    def interrupt(variables, _):
        if variables["self"].num_timesteps == 20:
            raise KeyboardInterrupt
        return True

    model = small(cls)
    with pytest.raises(KeyboardInterrupt):
        model.learn(40, interrupt)
    assert model.learn(20, reset_num_timesteps=False).num_timesteps == 40


def test_mixed_precision_gives_nearly_the_same_unscaled_gradient(cls):
    norms = []
    for mixed in (False, True):
        model = small(cls, engine="torch", mixed_precision=mixed, gradient_steps=0, max_grad_norm=1e4).learn(16)
        model.train(1)
        norms.append(model.logger.name_to_value["train/grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=0.1)
    assert norms[1] != norms[0]


def test_it_learns_from_logs_with_no_env(cls):
    model = cls.from_spaces("MlpPolicy", box(3), actions_of(cls), policy_kwargs={"net_arch": [8]}, seed=0)
    with pytest.raises(ValueError, match="replay buffer is empty"):
        model.pretrain(1)
    logs, before = demos_of(cls), weights(model)
    model.add_transitions(logs)
    assert not np.array_equal(weights(model.pretrain(5)), before)
    assert (model.replay_buffer.n_transitions, model.replay_buffer.stats()["n_demo"]) == (len(logs), 0)
    with pytest.raises(ValueError, match="the model has no env"):
        model.learn(1)


def test_demonstrations_survive_in_a_saved_buffer_but_not_in_a_saved_model(cls, tmp_path):
    model = small(cls, demos=demos_of(cls), pretrain_steps=7).learn(20)
    assert model.learn(20)._n_updates == 7 + 4 + 4
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = cls.load(tmp_path / "model", env_of(cls))
    with pytest.warns(UserWarning, match="trained with demonstrations"):
        loaded.learn(1)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.replay_buffer.stats() == model.replay_buffer.stats()
    assert loaded.imitates


def test_info_is_json_with_no_local_path(cls, tmp_path):
    demos_of(cls).save(tmp_path / "demos.npz")
    model = (
        small(cls, demos=tmp_path / "demos.npz", pretrain_steps=0, tensorboard_log=str(tmp_path)).learn(20).learn(10)
    )
    info = model.info()
    assert (info["algorithm"], info["steps"], info["switches"]["demos"]) == (cls.__name__, 30, True)
    targets = [x for name, x in model.policy.named_parameters() if "_target." in name]
    assert info["n_parameters"] == weights(model).size - sum(x.numel() for x in targets) < weights(model).size
    assert tmp_path.name not in json.dumps(info, allow_nan=False)


def test_files_that_are_not_its_own_get_one_clear_error(cls, tmp_path):
    small(cls).save(tmp_path / "model.zip")
    whole = (tmp_path / "model.zip").read_bytes()
    (tmp_path / "cut.zip").write_bytes(whole[: len(whole) // 2])
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("axiom.json", json.dumps({"format_version": 99}))
    for name, message in {"cut": "is damaged", "newer": "format 99.*upgrade sb3-axiom"}.items():
        with pytest.raises(ValueError, match=message):
            cls.load(tmp_path / name)
    with pytest.raises(ValueError, match="not a checkpoint"):
        cls.load_checkpoint(tmp_path / "model.zip")
    with pytest.raises(ValueError, match=f"holds an {cls.__name__}"):
        (AxiomHybrid if cls is AxiomDQN else AxiomDQN).load(tmp_path / "model.zip")


def test_another_familys_actions_name_that_family(cls):
    for other, name in (
        (spaces.Discrete(2), "AxiomDQN"),
        (box(1), "AxiomTD3"),
        (actions_of(AxiomHybrid), "AxiomHybrid"),
    ):
        if cls.action_kind != {"AxiomDQN": "discrete", "AxiomTD3": "continuous", "AxiomHybrid": "hybrid"}[name]:
            with pytest.raises(ValueError, match=f"use {name}"):
                small(cls, Random(None, other))


def test_subprocess_envs(cls):
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None  # Much the quickest to start.
    env = VecNormalize(vec_env_of(cls, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": method}))
    try:
        assert len(evaluate_policy(small(cls, env).learn(40), env, 3, return_episode_rewards=True)[0]) == 3
    finally:
        env.close()


@both_engines
def test_memory_and_max_change_go_with_everything_and_through_every_file(cls, engine, tmp_path):
    options = everything(cls) | {"memory": 12} | ({} if cls.action_kind == "discrete" else {"max_change": 1.5})
    env = env_of(cls)
    env.action_space.seed(0)
    steady = env.action_space.sample()
    options["demos"] = record_demos(env, lambda _: steady, 3, seed=0)
    model = small(cls, VecNormalize(vec_env_of(cls, 2), norm_obs=False), engine=engine, **options).learn(40)
    assert model.active_engine == engine
    model.save_checkpoint(tmp_path / "checkpoint.zip")
    model.policy.save(tmp_path / "policy")
    save_safetensors(model, tmp_path / "model.safetensors")
    policies = [
        model,
        cls.load_checkpoint(tmp_path / "checkpoint.zip"),
        load_safetensors(tmp_path / "model.safetensors"),
    ]
    policies += [copy.deepcopy(model), model.policy, type(model.policy).load(tmp_path / "policy")]
    states = [None] * len(policies)
    for observation in OBSERVATIONS:
        states = [
            x.predict(observation, state, state is None, True)[1] for x, state in zip(policies, states, strict=True)
        ]
    np.testing.assert_array_equal(states, [states[0]] * 4 + [states[-1]] * 2)  # A policy alone has no engine.
    np.testing.assert_allclose(states[0], states[-1], atol=1e-6)
    assert len(evaluate_policy(model, vec_env_of(cls, 2), 3, return_episode_rewards=True)[0]) == 3
    with pytest.raises(ValueError, match="memory shapes the weights"):
        cls.load(tmp_path / "checkpoint.zip", memory=False)


@pytest.mark.filterwarnings("ignore:.*its limit")
def test_limits_go_with_everything_and_with_memory(cls):
    limits = {"cost": 0.5, "is_trap": {"per_step": 1.0}}
    model = small(cls, VecNormalize(vec_env_of(cls, 2), norm_obs=False), limits=limits, memory=4, **everything(cls))
    trial = model.learn(600).trial
    assert (trial.unkept, model.active_engine) == ({"cost": 0.5}, "fused")
    assert trial.costs["is_trap"] == pytest.approx(0.16, abs=0.12)
    assert [term.price > 0 for term in model.replay_buffer.reward_terms[1:]] == [True, False]
