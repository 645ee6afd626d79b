"""The network that a class gets where it is given none, and the options that it is made of."""

import numpy as np
import pytest
import torch as th
from torch.nn import functional as F

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomQRDQN, AxiomSAC, AxiomTD3, load_safetensors, save_safetensors
from sb3_axiom.learner import saving
from sb3_axiom.learner.files import read_zip
from sb3_axiom.policies import ActorCriticPolicy
from tests.envs import ACTIONS, ALGORITHMS, Random, box, small, weights
from tests.test_formats import FIXTURES

DEFAULT = ([128, 128, 128], True, 10, "AdamW", 0.01)


def make(cls, policy="MlpPolicy", **policy_kwargs):
    return cls(policy, Random(None, box(2)), buffer_size=50, policy_kwargs=policy_kwargs)


def network(policy):
    """A critic's widths, where a block has two; whether it has LayerNorm; its gain, the optimiser and the decay."""
    layers, optimizer = list(policy.critic.qf0.modules()), policy.actor.optimizer
    widths = [x.out_features for x in layers if isinstance(x, th.nn.Linear)][:-1]
    is_normed = any(isinstance(x, th.nn.LayerNorm) for x in layers)
    return widths, is_normed, policy.critic.gain, type(optimizer).__name__, optimizer.defaults["weight_decay"]


@pytest.mark.parametrize("cls", [AxiomSAC, AxiomTD3, AxiomDDPG])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, DEFAULT),
        ({"net_arch": None, "activation_fn": th.nn.Tanh}, DEFAULT),
        ({"net_arch": [9, 7]}, ([9, 7, 9], True, 10, "AdamW", 0.01)),
        ({"net_arch": {"pi": [], "qf": [9]}}, ([9], True, 10, "AdamW", 0.01)),
        ({"net_arch": []}, ([], False, 10, "AdamW", 0.01)),
        ({"net_arch": [9, 7], "plain": True}, ([9, 7], False, 1, "Adam", 0)),
        ({"layer_norm": False, "value_gain": 1}, ([128, 128], False, 1, "AdamW", 0.01)),
        ({"residual": False}, ([128, 128], True, 10, "AdamW", 0.01)),
        ({"optimizer_kwargs": {"eps": 1e-5}}, ([128, 128, 128], True, 10, "Adam", 0)),
    ],
)
def test_what_is_given_is_built_as_written(cls, given, expected):
    assert network(make(cls, **given).policy) == expected


def test_a_policy_class_of_the_users_gets_it_too():
    class Narrow(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, net_arch=[5], **kwargs)

    assert network(make(AxiomTD3, type("Mine", (ActorCriticPolicy,), {})).policy) == DEFAULT
    assert network(make(AxiomTD3, Narrow).policy) == ([5], True, 10, "AdamW", 0.01)


def layout(model):
    """All that a network's defaults decide."""
    policy = model.policy
    optimizer, gain = (
        (policy.critic.optimizer, policy.critic.gain) if hasattr(policy, "critic") else (policy.optimizer, 1)
    )
    return repr(policy), gain, type(optimizer), optimizer.defaults, model.gradient_steps


@pytest.mark.parametrize(("cls", "options"), [*((cls, {}) for cls in ALGORITHMS), (AxiomQRDQN, {"dueling": False})])
def test_naming_the_default_widths_changes_nothing(cls, options):
    usual, named = (
        cls("MlpPolicy", Random(None, ACTIONS[cls]), buffer_size=50, policy_kwargs=given, **options)
        for given in ({}, {"net_arch": [128, 128]})
    )
    assert layout(named) == layout(usual)


@pytest.mark.parametrize(
    ("given", "widths"),
    [
        ({"net_arch": [8, 6, 4]}, [8, 6, 2, 96, 2, 32]),
        ({"net_arch": [8]}, [8, 96, 32]),
        ({"net_arch": [8, 6], "head_arch": [], "n_quantiles": 1}, [8, 6, 3, 1]),
        ({"net_arch": [8, 6], "head_arch": [5]}, [8, 6, 5, 96, 5, 32]),
        ({"net_arch": [8, 6], "plain": True}, [8, 6, 600, 200]),
    ],
)
def test_the_last_of_several_widths_is_that_of_both_dueling_heads(given, widths):
    layers = AxiomQRDQN("MlpPolicy", Random(), buffer_size=50, policy_kwargs=given).policy.quantile_net.modules()
    assert [x.out_features for x in layers if isinstance(x, th.nn.Linear)] == widths


@pytest.mark.parametrize(
    ("cls", "off"), [(AxiomQRDQN, {"head_arch": [], "n_quantiles": 200}), (AxiomSAC, {"value_gain": 1})]
)
def test_each_addition_can_be_turned_off_by_name(cls, off):
    def made(network, **options):
        network = {"net_arch": [8, 6], **network}
        return cls("MlpPolicy", Random(None, ACTIONS[cls]), buffer_size=50, policy_kwargs=network, **options)

    by_name = made(off | {"layer_norm": False, "optimizer_class": th.optim.Adam}, gradient_steps=1)
    assert layout(by_name) == layout(made({"plain": True}))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("cls", [AxiomDQN, AxiomSAC])
def test_a_file_knows_whether_its_network_is_plain(cls, plain, tmp_path):
    given = {"net_arch": [8, 6]}
    model = (cls.with_sb3_defaults if plain else cls)(
        "MlpPolicy", Random(None, ACTIONS[cls]), buffer_size=50, policy_kwargs=given
    )
    model.save(tmp_path / "model")
    for options in ({}, {"policy_kwargs": given}, {"custom_objects": {"policy_kwargs": given}}):
        assert layout(cls.load(tmp_path / "model", **options)) == layout(model)


@pytest.mark.parametrize("cls", [AxiomSAC, AxiomTD3])
def test_files_keep_it_whatever_the_default_becomes(cls, tmp_path, monkeypatch):
    model = make(cls)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    save_safetensors(model, tmp_path / "model.safetensors")
    monkeypatch.setattr(cls, "default_network", {"net_arch": [3]})
    models = cls.load(tmp_path / "model"), load_safetensors(tmp_path / "model.safetensors")
    for policy in (*(x.policy for x in models), type(model.policy).load(tmp_path / "policy")):
        assert network(policy) == DEFAULT
        np.testing.assert_array_equal(policy.parameters_to_vector(), weights(model))


@pytest.mark.parametrize("cls", [AxiomTD3, AxiomDDPG])
def test_a_released_model_gets_the_network_and_the_loss_of_the_release(cls):
    # Such a file would be 3 MB, so this is a small one's settings without its net_arch.
    model = saving.restore(
        cls, read_zip(FIXTURES / f"{cls.__name__}.zip")[0] | {"policy_kwargs": {}}, None, None, "cpu", {}
    )
    assert network(model.policy) == ([256, 256], False, 1, "Adam", 0)
    assert (model.preactivation_penalty, model.n_steps, model.tau, model.lr_schedule(0)) == (0, 1, 0.005, 1e-3)


@pytest.mark.parametrize(
    ("options", "steps", "warm_up", "n_updates"),
    [
        ({}, 102, 100, 6),
        ({"learning_starts": 7}, 8, 7, 3),
        ({"policy_kwargs": {"net_arch": [4], "plain": True}}, 102, 100, 2),
    ],
)
def test_the_number_of_updates_goes_with_it(options, steps, warm_up, n_updates):
    model = AxiomTD3("MlpPolicy", Random(None, box(2)), engine="torch", **options).learn(steps)
    assert (model.learning_starts, model._n_updates) == (warm_up, n_updates)


@pytest.mark.parametrize(("budget", "warm_up"), [(20_000, 1000), (10**6, 5000)])
def test_the_warm_up_follows_the_first_budget(budget, warm_up):
    model = make(AxiomSAC).learn(budget, lambda *_: False).learn(3000, lambda *_: False)
    assert model.learning_starts == warm_up


@pytest.mark.parametrize("cls", [AxiomDQN, AxiomQRDQN])
def test_a_q_network_decays_unless_it_is_plain(cls):
    def decay(model):
        return model.policy.optimizer.defaults["weight_decay"]

    assert decay(cls("MlpPolicy", Random())) == decay(small(cls, policy_kwargs={"plain": False})) == 0.1
    assert decay(small(cls)) == 0
    released = read_zip(FIXTURES / f"{cls.__name__}.zip")[0] | {"policy_kwargs": {}}
    assert decay(saving.restore(cls, released, None, None, "cpu", {})) == 0


@pytest.mark.parametrize("net_arch", [[], [8], {"pi": [8, 8], "qf": [8]}])
def test_a_residual_critic_needs_a_block(net_arch):
    with pytest.raises(ValueError, match="one for each block"):
        make(AxiomSAC, net_arch=net_arch, residual=True)


def test_a_residual_critic_with_a_gain_is_its_formula():
    critic = small(
        AxiomSAC, normalize_obs=False, policy_kwargs={"net_arch": [4, 6], "residual": True, "value_gain": 3.0}
    ).critic
    w1, b1, _, _, w2, b2, w3, b3, _, _, w4, b4 = critic.qf0.parameters()
    features, parameters = th.randn(5, 3), th.randn(5, 2)
    x = F.linear(th.cat([features, parameters], dim=1), w1, b1)
    x = x + F.linear(F.linear(F.layer_norm(x, [4]), w2, b2).relu(), w3, b3)
    expected = 3 * F.linear(F.layer_norm(x, [4]), w4, b4)
    th.testing.assert_close(critic.of({"obs": features}, th.zeros(5, 0), parameters)[:, :1], expected)
    th.testing.assert_close(critic.scores(features, parameters), expected)
