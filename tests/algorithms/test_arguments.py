"""No argument is silently ignored, and a mistake gets an error that names its cause."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomTD3
from sb3_axiom.stock.defaults import sb3_defaults
from tests.envs import ALGORITHMS, Random, box, small


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (AxiomDQN, {"duelling": True}, "takes no argument 'duelling'; did you mean 'dueling'"),
        (AxiomDQN, {"prioritized_replay": True}, "did you mean 'per'"),
        (AxiomDQN, {"kappa": 0.5}, "AxiomDQN takes no argument 'kappa'"),
        (AxiomQRDQN, {"td_loss": "mse"}, "takes no argument 'td_loss'"),
        (AxiomTD3, {"double": True}, "takes no argument 'double'"),
        (AxiomDDPG, {"policy_delay": 2}, "takes no argument 'policy_delay'"),
        (AxiomDQN, {"per": "no"}, "per must be True or False"),
        (AxiomDQN, {"gamma": 99}, "gamma must be a number of at least 0 and at most 1"),
        (AxiomDQN, {"learning_rate": "1e-3"}, "learning_rate must be a number"),
        (AxiomDQN, {"learning_rate": float("nan")}, "learning_rate must be a number"),
        (AxiomDQN, {"n_steps": 0}, "n_steps must be an integer of at least 1"),
        (AxiomDQN, {"train_freq": (1, "epoch")}, "unit of train_freq"),
        (AxiomDQN, {"engine": "numba"}, "engine must be one of"),
        (AxiomDQN, {"per": False, "per_alpha": 0.7}, "per_alpha=0.7 needs per"),
        (AxiomTD3, {"trap_aware": True}, "trap_aware=True needs per"),
        (AxiomDQN, {"margin": 0.5}, "margin=0.5 needs demos"),
        (AxiomDQN, {"info_keys": ["cost"]}, "needs priority_rules"),
        (AxiomDQN, {"priority_rules": ["recency"]}, "no priority rule is named 'recency'"),
        (AxiomDQN, {"traps": {"counter": ["x"]}}, "did you mean 'counters'"),
        (AxiomDQN, {"replay_buffer_kwargs": {"n_sampled_goal": 4}}, "takes no argument 'n_sampled_goal'"),
        (AxiomDQN, {"policy_kwargs": {"netarch": [8]}}, "did you mean 'net_arch'"),
        (AxiomDQN, {"policy_kwargs": {"n_quantiles": 8}}, "takes no argument 'n_quantiles'"),
        (AxiomDQN, {"policy_kwargs": {"dueling": True}}, "dueling is an argument of the algorithm"),
        (AxiomDQN, {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [8]}}}, "net_arch must be a list"),
        (AxiomDQN, {"policy_kwargs": {"sigma_init": 0.1}}, "needs noisy layers"),
        (AxiomTD3, {"policy_kwargs": {"shared_components": True}}, "takes no argument 'shared_components'"),
    ],
)
def test_without_an_env(cls, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cls.check_arguments("MlpPolicy", **options)


@pytest.mark.parametrize(
    ("policy", "observations", "options", "message"),
    [
        ("MLPPolicy", None, {}, "did you mean 'MlpPolicy'"),
        ("MlpPolicy", spaces.Dict(a=box(1)), {}, "needs MultiInputPolicy"),
        ("CnnPolicy", None, {}, "CnnPolicy needs a Box with two or three axes"),
        (
            "MultiInputPolicy",
            spaces.Dict(a=box(1), mission=spaces.Text(5)),
            {},
            "'mission' is a Text.*FilterObservation",
        ),
        (
            "MultiInputPolicy",
            spaces.Tuple([spaces.Dict(s=spaces.Sequence(spaces.Discrete(2)))]),
            {},
            r"'0\.s' is a Sequence",
        ),
        ("MultiInputPolicy", spaces.Dict(a=box(1), action_mask=spaces.MultiBinary(2)), {}, "has 2 entries"),
        (
            "MultiInputPolicy",
            spaces.Dict(a=box(1)),
            {"policy_kwargs": {"scalar_keys": ["a"]}},
            "'a' is no discrete part",
        ),
        ("MultiInputPolicy", spaces.Dict(a=box(1)), {"traps": {"counters": ["b"]}}, "reads 'b'"),
        ("MlpPolicy", None, {"policy_kwargs": {"shared_components": True}}, "needs a MultiDiscrete"),
    ],
)
def test_with_an_env(policy, observations, options, message):
    with pytest.raises(ValueError, match=message):
        small(AxiomDQN, Random(observations), policy, **options)


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_every_argument_is_checked_and_kept(cls):
    checked_where_used = {
        "demos",
        "traps",
        "device",
        "tensorboard_log",
        "verbose",
        *{"budget"} & cls._schema.arguments.keys(),
    }
    assert {name for name in cls.defaults() if not cls._schema.arguments[name].check} == checked_where_used
    assert set(cls.defaults()) <= set(vars(small(cls)))
    assert set(sb3_defaults(cls._family)) <= set(cls.defaults())


def test_the_callers_dicts_are_left_alone():
    policy_kwargs = {"net_arch": [4], "normalize_images": False, "features_extractor_kwargs": {}}
    AxiomQRDQN.with_sb3_defaults("MultiInputPolicy", Random(), policy_kwargs=policy_kwargs)
    assert policy_kwargs == {"net_arch": [4], "normalize_images": False, "features_extractor_kwargs": {}}


@pytest.mark.parametrize("size", [10**8, 10**12])
def test_a_buffer_beyond_the_machine_says_what_it_needs(size):
    with pytest.raises(MemoryError, match=r"buffer_size=[\d,]+ needs (over )?[\d,.]+ GB"):
        small(AxiomDQN, Random(box(100_000)), buffer_size=size)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([spaces.Discrete(2), box(1, high=np.inf)], "Box '1' is unbounded"),
        ([spaces.Discrete(3), box(1), box(1)], "3 choices and 2 Boxes"),
        ([spaces.Discrete(3), spaces.Tuple([box(1)])], "3 choices and 1 Boxes"),
        ([spaces.Discrete(2), spaces.Discrete(2), box(1), box(1)], "several choices takes one Box"),
    ],
)
def test_hybrid_spaces_that_make_no_sense(parts, message):
    with pytest.raises(ValueError, match=message):
        small(AxiomHybrid, Random(None, spaces.Tuple(parts)))


def test_a_trap_rule_fails_at_once_on_a_missing_key_and_warns_if_it_never_fires():
    with pytest.raises(ValueError, match=r"reads info\['hacked'\], but this step's info has only \['is_trap'"):
        small(AxiomDQN, traps={"info": "hacked"}).learn(1)
    with pytest.warns(UserWarning, match="never fired"):
        small(AxiomDQN, traps=lambda *step: False).learn(5)


def test_trap_rules_see_the_envs_own_steps():
    seen, space = [], spaces.Dict(count=spaces.Discrete(3))
    model = small(AxiomDQN, Random(space, spaces.Discrete(2, start=5)), traps=lambda *step: seen.append(step) or True)
    stored = model.learn(20).replay_buffer.to_transitions()
    assert [(obs["count"], action, reward) for obs, action, reward, *_ in seen] == list(
        zip(stored.observations["count"], stored.actions, stored.rewards, strict=True)
    )
    counted = small(AxiomDQN, Random(space), traps={"counters": ["count"]}).learn(20).replay_buffer
    stored = counted.to_transitions()
    assert counted.reader.n_traps == (stored.next_observations["count"] > stored.observations["count"]).sum()


@pytest.mark.parametrize(("name", "value"), [("per_alpha", 0.1), ("trap_aware", True), ("trap_penalty", 1.0)])
def test_an_assignment_that_could_have_no_effect_is_refused(name, value):
    model = small(AxiomDQN)
    before = model.info()
    with pytest.raises(ValueError, match=f"{name} cannot be set on this model now"):
        setattr(model, name, value)
    assert model.info() == before


def test_a_buffer_that_was_filled_without_a_trap_rule_warns(tmp_path):
    small(AxiomDQN).learn(5).save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="filled with no trap rule"):
        small(AxiomDQN, trap_penalty=1.0).load_replay_buffer(tmp_path / "buffer")


def test_a_trap_function_sees_the_envs_own_nesting():
    seen, space = [], spaces.Tuple([spaces.Dict(a=spaces.Dict(b=box(2))), spaces.Discrete(2)])
    small(AxiomDQN, Random(space), traps=lambda obs, *rest: seen.append(obs) or True).learn(3)
    assert len(seen) == 3 and all(map(space.contains, seen))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, rows: None, "must return 8"),
        (lambda p, rows: 0 * p, "positive"),
        (lambda p, rows: rows.info["c"], "no 'c'"),
    ],
)
def test_a_faulty_priority_rule_is_named(body, message):
    def mine(priorities, rows):
        return body(priorities, rows)

    with pytest.raises(ValueError, match=f"priority rule mine .*{message}"):
        small(AxiomDQN, priority_rules=[mine]).learn(20)


def test_a_target_of_the_wrong_shape_is_named():
    class Flat(AxiomDQN):
        def compute_target(self, batch):
            return batch.rewards

    with pytest.raises(ValueError, match=r"compute_target must return a tensor of shape \(8, 1\)"):
        small(Flat).learn(20)


def test_noisy_layers_keep_their_own_exploration_under_sb3s_defaults():
    assert AxiomDQN.with_sb3_defaults("MlpPolicy", Random(), noisy=True).learn(1).exploration_rate == 0


@pytest.mark.parametrize(
    ("policy_kwargs", "count"),
    [({}, 3), ({"layer_norm": False}, 0), ({"net_arch": [8]}, 1), ({"net_arch": [8], "plain": True}, 0)],
)
def test_layer_norm_belongs_to_the_default_network_and_not_to_one_that_is_spelled_out(policy_kwargs, count):
    model = AxiomDQN("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs)
    assert sum(isinstance(module, th.nn.LayerNorm) for module in model.q_net.modules()) == count


def test_a_key_of_policy_kwargs_in_the_constructor_is_pointed_there():
    with pytest.raises(TypeError, match=r"'net_arch'; it is a key of policy_kwargs"):
        AxiomDQN("MlpPolicy", "CartPole-v1", net_arch=[8])
