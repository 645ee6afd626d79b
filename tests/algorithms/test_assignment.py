"""What the user sets takes effect from the next update, or is refused or warned of by name."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomTD3, Loss, argument, checks, record_demos
from sb3_axiom.replay import AxiomReplayBuffer
from tests.envs import ALGORITHMS, CHOOSERS, Random, actions_of, box, small, weights

#: For each argument that may be assigned, a value that no class has by default.
LIVE = {
    **{"learning_rate": 3e-4, "learning_starts": 24, "batch_size": 5, "tau": 0.3, "gamma": 0.5, "train_freq": 3},
    **{
        "gradient_steps": 2,
        "n_steps": 2,
        "per_beta": 0.9,
        "per_beta_steps": 3,
        "trap_penalty": 2.0,
    },
    **{"max_grad_norm": 0.01, "max_grad_value": 1e-4, "double": False, "target_update_interval": 3, "td_loss": "mse"},
    **{"exploration_fraction": 0.9, "exploration_initial_eps": 0.1, "exploration_final_eps": 0.9, "margin": 5.0},
    **{"margin_weight": 0.1, "pretrain_steps": 4, "kappa": 0.1, "risk": 0.2, "policy_delay": 3, "bc_weight": 9.0},
    **{"target_policy_noise": 0.9, "target_noise_clip": 0.01, "parameter_noise": 0.7, "action_noise": None},
    **{
        "ent_coef": "auto_0.7",
        "target_entropy": 0.5,
        "pessimism": 0.3,
        "actor_pessimism": 0.6,
        "preactivation_penalty": 0.4,
    },
    **{"fade_imitation": False, "keep_best": True, "move_penalty": 0.5, "max_change": None},
    **{"constraints": None, "support": 0.4, "sde_sample_freq": 2, "use_sde_at_warmup": True},
}
#: These change how it runs or what it logs. A new reward_scale keeps the values, and so changes the weights.
ASIDE = {"reward_scale", "engine", "mixed_precision", "verbose", "tensorboard_log", "stats_window_size", "seed"}


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_assigning_every_argument_equals_giving_it_or_is_refused(cls):
    env = Random(None, actions_of(cls))
    env.action_space.seed(0)
    options = {
        "per": True,
        "traps": {"info": "is_trap"},
        "demos": record_demos(env, lambda _: env.action_space.sample(), 2, seed=0),
    }
    options |= {"use_sde": True} if "use_sde" in cls._schema.arguments else {}
    options |= {"support": 0.1, "dueling": True} if "support" in cls._schema.arguments else {}
    n_branches = np.size(getattr(env.action_space, "nvec", 1))
    values = LIVE | {"budget": {"costs": [[0, 1, 2], [0, 1]][:n_branches], "limit": 3}}
    if "move_penalty" in cls._schema.arguments:
        options, values = options | {"memory": 2}, values | {"max_change": 100.0}
    values |= {"pessimism": 1.0} if cls is AxiomDDPG else {}  # It has one critic.
    live = {
        name: values[name] for name, x in cls._schema.arguments.items() if x.changes == "live" and name not in ASIDE
    }
    given, assigned = small(cls, **options | live), small(cls, **options)
    for name, value in live.items():
        setattr(assigned, name, value)
    assert assigned.info() == given.info()
    np.testing.assert_array_equal(weights(assigned.learn(40)), weights(given.learn(40)))
    for name in cls._schema.arguments.keys() - live.keys() - ASIDE:
        with pytest.raises(ValueError, match=f"{name} cannot be set on this model now; give it to the constructor"):
            setattr(assigned, name, object())


def test_a_rate_and_an_epsilon_that_are_assigned_between_calls_are_used_and_saved(tmp_path):
    model = small(AxiomDQN).learn(30)
    model.learning_rate, model.exploration_final_eps, model.stats_window_size = 5e-6, 0.9, 2
    model.learn(30).save(tmp_path / "model")
    assert (model.policy.optimizer.param_groups[0]["lr"], model.exploration_rate) == (5e-6, 0.9)
    assert len(model.ep_info_buffer) == 2
    assert AxiomDQN.load(tmp_path / "model").lr_schedule(0.5) == 5e-6


def test_the_number_that_the_default_schedule_starts_from_is_a_constant_rate_when_assigned():
    model = small(AxiomDQN)
    model.learning_rate = 1e-3
    assert model.learn(30).logger.name_to_value["train/learning_rate"] == 1e-3


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gamma", 7, "gamma must be a number"),
        ("td_loss", "hubber", "td_loss must be one of"),
        ("margin", 0.1, "needs demos"),
    ],
)
def test_a_bad_assignment_is_refused_and_changes_nothing(name, value, message):
    model = small(AxiomDQN)
    before = getattr(model, name)
    with pytest.raises(ValueError, match=message):
        setattr(model, name, value)
    assert getattr(model, name) == before


class Declared(AxiomDQN):
    bonus: float = argument(0.0, checks.size, needs="per")

    def __init__(self, *args, own=1, **kwargs):
        self.own = own
        super().__init__(*args, **kwargs)

    def validate(self):
        if self.own > self.bonus + 1:
            raise ValueError("own is too large")


def test_a_subclasss_arguments_are_treated_as_ours(tmp_path):
    model = small(Declared, bonus=2.0, own=3)
    model.save(tmp_path / "model")
    assert (
        Declared.load(tmp_path / "model", bonus=4.0).info()["hyperparameters"].items() >= {"bonus": 4, "own": 3}.items()
    )
    with pytest.raises(ValueError, match="own is too large"):
        model.bonus = 0.0
    with pytest.raises(ValueError, match=r"bonus=1\.0 needs per"):
        small(Declared, bonus=1.0, per=False)
    model.own = 9
    with pytest.raises(ValueError, match="own is too large"):
        model.learn(1)


def test_positional_arguments_count_as_given_through_a_subclasss_args():
    class Passing(AxiomQRDQN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    defaults = AxiomQRDQN.defaults()
    positional = [defaults[name] for name in ("learning_rate", "buffer_size", "learning_starts", "batch_size")]
    for cls in (AxiomQRDQN, Passing):
        options = {"policy_kwargs": {"shared_components": True}, "_init_setup_model": False}
        assert cls("MlpPolicy", None, *positional, **options).batch_size == 64


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_layer_that_a_callback_freezes_stops_at_once_and_stays_so_in_a_checkpoint(engine, tmp_path):
    model, frozen = small(AxiomDQN, engine=engine), []
    layer = model.q_net.q_net[0]

    def freeze(*_):
        if model.num_timesteps == 22:
            frozen.append(layer.requires_grad_(False).weight.clone())
        return True

    model.learn(30, freeze)
    assert th.equal(layer.weight, frozen[0])
    model.save_checkpoint(tmp_path / "checkpoint")
    assert th.equal(AxiomDQN.load_checkpoint(tmp_path / "checkpoint").pretrain(2).q_net.q_net[0].weight, frozen[0])


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(("frozen", "other"), [("actor", "critic"), ("critic", "actor")])
def test_with_a_whole_network_frozen_the_rest_trains(engine, frozen, other):
    model = small(AxiomTD3, engine=engine)
    getattr(model, frozen).requires_grad_(False)
    before = copy.deepcopy(model.policy)
    model.learn(24)
    moved = {
        x: not th.equal(*(getattr(y, x).parameters().__next__() for y in (before, model))) for x in (frozen, other)
    }
    assert moved == {frozen: False, other: True}


@pytest.mark.parametrize(("cls", "name"), [(AxiomDQN, "q_net"), (AxiomQRDQN, "quantile_net"), (AxiomTD3, "actor")])
def test_a_module_that_cannot_stand_for_one_of_ours_is_refused(cls, name):
    model = small(cls)
    for owner, attribute in ((model, name), (model.policy, name), (model.policy, "features_extractor")):
        with pytest.raises(AttributeError, match="features_extractor"):
            setattr(owner, attribute, th.nn.Linear(3, 3))


@pytest.mark.parametrize("cls", CHOOSERS)
def test_an_exploration_override_acts_when_a_run_goes_on(cls, tmp_path):
    small(cls, noisy=False).learn(40).save(tmp_path / "model")
    overrides, rates = {"exploration_initial_eps": 0.8, "exploration_fraction": 1.0, "exploration_final_eps": 0.0}, []
    model = cls.load(tmp_path / "model", Random(None, actions_of(cls)), **overrides)
    model.learn(4, lambda *_: rates.append(model.exploration_rate) or True, reset_num_timesteps=False)
    assert rates == pytest.approx([0.8, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("option", [{"layer_norm": True}, {"dropout": 0.1}])
def test_an_option_for_hidden_layers_warns_where_there_are_none(option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))}.* does nothing here.*net_arch"):
        AxiomDQN("CnnPolicy", Random(box(6, 6, 2)), policy_kwargs=option, buffer_size=10)


def test_noisy_layers_take_the_place_of_epsilon_with_shared_components_too():
    env = Random(box(4), spaces.MultiDiscrete([3] * 4))
    rates = [
        small(AxiomDQN, env, noisy=x, policy_kwargs={"shared_components": True}).learn(0).exploration_initial_eps
        for x in (True, False)
    ]
    assert rates == [0, 1]


def test_many_branches_with_a_head_each_hint_at_shared_components():
    with pytest.warns(UserWarning, match="100 branches.*shared_components=True"):
        small(AxiomQRDQN, Random(box(100), spaces.MultiBinary(100)), policy_kwargs={"n_quantiles": 1000})


@pytest.mark.parametrize("module", [__name__, "sb3_axiom.algorithms.variant"])
@pytest.mark.parametrize("name", ["_td_loss", "compute_target"])
def test_no_override_is_skipped_wherever_it_is_written(name, module):
    overrides = {
        "_td_loss": lambda self, chosen, target: AxiomDQN._td_loss(self, chosen, target + 5),
        "compute_target": lambda self, batch: AxiomDQN.compute_target(self, batch) + 5,
    }
    overrides[name].__module__ = module
    cls = type("Variant", (AxiomDQN,), {name: overrides[name], "__module__": module})
    fused, reference, plain = (
        small(x, engine=engine).learn(20).logger.name_to_value["train/loss"]
        for x, engine in ((cls, "fused"), (cls, "torch"), (AxiomDQN, "fused"))
    )
    assert fused == pytest.approx(reference, rel=1e-4) and fused > 2 * plain


def test_a_pickled_model_keeps_its_buffers_settings_and_rules():
    model = small(AxiomDQN, per_alpha=0.9, traps={"info": "is_trap"}, trap_aware=True).learn(30)
    twin = pickle.loads(pickle.dumps(model))
    for each in (model, twin):
        each.learn(20, reset_num_timesteps=False)
    assert twin.replay_buffer.stats() == model.replay_buffer.stats()
    assert twin.replay_buffer.stats()["n_capped_trap"] > 0
    np.testing.assert_array_equal(weights(twin), weights(model))
    assert pickle.loads(pickle.dumps(model.replay_buffer)).rules.td.alpha == 0.9


def test_an_exploring_predict_from_another_thread_leaves_training_alone():
    class Interrupted(AxiomDQN):
        def critic_loss(self, batch, target):
            thread = threading.Thread(target=self.predict, args=(np.zeros(3),))
            thread.start()
            thread.join()
            return super().critic_loss(batch, target)

    ours, expected = (weights(small(cls, noisy=True, engine="torch").learn(24)) for cls in (Interrupted, AxiomDQN))
    np.testing.assert_array_equal(ours, expected)


def test_a_loss_reads_its_declared_noise_and_info_fields():
    class Costly(AxiomDQN):
        extra_keys = ("cost",)

        def noise(self):
            return {"mine": 50}

        def critic_loss(self, batch, target):
            total, metrics, errors = super().critic_loss(batch, target)
            gap = (batch.extras["cost"] - batch.rewards.abs()).abs().max()
            return Loss(total, {**metrics, "gap": gap, "spread": batch.noise["mine"].std()}, errors)

    logged = small(Costly, n_steps=1, reward_scale=1.0, engine="fused").learn(24).logger.name_to_value
    assert logged["train/gap"] < 1e-6 and logged["train/spread"] == pytest.approx(1, abs=0.15)


def test_a_layer_that_is_added_later_is_off_when_acting():
    model = small(AxiomDQN, engine="torch")
    model.q_values(np.ones(3))
    for network in (model.q_net, model.q_net_target):
        network.features_extractor.add_module("noise", th.nn.Dropout().train())
    assert not model.learn(0).q_net.features_extractor.noise.training


def test_what_would_be_passed_over_for_the_buffer_is_warned_of():
    class Own(AxiomReplayBuffer):
        pass

    class Costly(AxiomDQN):
        extra_keys = ("price",)

    with pytest.warns(UserWarning, match=r"\['n_steps'\] has no effect"):
        model = small(AxiomDQN, replay_buffer_class=Own, replay_buffer_kwargs={"n_steps": 7})
    with pytest.warns(UserWarning, match="demos lack the info field 'price'"):
        costly = small(Costly, demos=record_demos(model.env, model, 1))
    model.add_transitions(costly.demos)
    with pytest.warns(UserWarning, match="saved buffer lacks the info field 'price'"):
        costly.replay_buffer.load_state_dict(model.replay_buffer.state_dict())


def test_settings_that_agree_are_not_refused():
    assert small(AxiomHybrid, action_noise="auto", parameter_noise=0.3).parameter_noise == 0.3
    network = {"shared_components": True, "sigma_init": 0.3}
    assert small(AxiomQRDQN, Random(box(2), spaces.MultiBinary(2)), policy_kwargs=network).noisy
