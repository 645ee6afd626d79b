"""What a loaded model takes over from its file, from its overrides and from its new env."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDQN, record_demos
from tests.envs import Masked, Random, box, small

OBSERVATION = np.float32([[100.0, 100.9, 100.5]])


def normalized(**options):
    return VecNormalize(make_vec_env(lambda: Random(box(3, low=100.0, high=101.0))), **options)


@pytest.fixture
def saved(tmp_path):
    def save(model):
        model.learn(40).save(tmp_path / "model")
        return tmp_path / "model"

    return save


def test_a_new_vec_normalize_normalises_as_the_old_one_did(saved):
    model = small(AxiomDQN, normalized(clip_obs=0.5))
    loaded, later = AxiomDQN.load(path := saved(model), normalized()), AxiomDQN.load(path)
    later.set_env(normalized())
    for other in (loaded, later):
        np.testing.assert_array_equal(other.env.normalize_obs(OBSERVATION), model.env.normalize_obs(OBSERVATION))


def test_an_env_that_is_normalised_differently_warns(saved):
    model = small(AxiomDQN, normalized()).learn(20)
    with pytest.warns(UserWarning, match=r"norm_reward=True\), and the env's has the opposite"):
        model.set_env(normalized(norm_reward=False))
    with pytest.warns(UserWarning, match="the env has none"):
        model.set_env(normalized().venv)
    with pytest.warns(UserWarning, match="trained without VecNormalize"):
        AxiomDQN.load(saved(small(AxiomDQN, normalized().venv)), normalized())


def test_a_subclasss_file_warns_in_its_base_class(saved):
    class Variant(AxiomDQN):
        pass

    with pytest.warns(UserWarning, match="Variant; as an AxiomDQN"):
        AxiomDQN.load(saved(small(Variant)))


def test_a_subclasss_loose_tensor_comes_back(saved):
    class Variant(AxiomDQN):
        def _setup_model(self):
            super()._setup_model()
            self.price = th.zeros(2)

        def _get_torch_save_params(self):
            return super()._get_torch_save_params()[0], ["price"]

    model = small(Variant)
    model.price += 3
    assert Variant.load(saved(model)).price.tolist() == [3, 3]


def test_each_override_acts_at_once(saved):
    demos = record_demos(Random(), lambda obs: 0, 2, seed=0)
    model = small(AxiomDQN, Random(), demos=demos, pretrain_steps=1)
    overrides = {"reward_scale": 0.25, "per_beta": 0.1, "demos": demos, "pretrain_steps": 9}
    loaded = AxiomDQN.load(saved(model), Random(), custom_objects={"exploration_initial_eps": 0.9}, **overrides)
    assert loaded.policy.reward_scale.factor == 0.25
    np.testing.assert_allclose(loaded.q_values(np.zeros(3)), model.q_values(np.zeros(3)), rtol=1e-5)
    loaded.learn(10**6, lambda *_: False)
    assert (loaded.exploration_rate, loaded._beta()) == pytest.approx((0.9, 0.1), abs=1e-4)
    assert loaded._n_updates == model._n_updates + 9


def test_masked_logs_for_a_model_without_masks_warn():
    env = Masked()
    with pytest.warns(UserWarning, match=r"wrap_env\(env\)"):
        AxiomDQN.from_spaces(
            "MlpPolicy", box(3), env.action_space, demos=record_demos(env, lambda obs: env.legal_action(), 1, seed=0)
        )


@pytest.mark.parametrize(
    ("replaced", "message"),
    [({"dueling": False}, "dueling shapes the weights"), ({"policy_kwargs": {"net_arch": [3]}}, "do not fit")],
)
def test_custom_objects_cannot_change_the_network(saved, replaced, message):
    with pytest.raises(ValueError, match=message):
        AxiomDQN.load(saved(small(AxiomDQN)), custom_objects=replaced)
