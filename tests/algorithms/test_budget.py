"""``budget`` on a model: in training, from ``predict``, in files, and its errors."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch as th
from axiom_munchausen import MunchausenDQN
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_axiom import (
    AxiomDQN,
    AxiomHybrid,
    AxiomQRDQN,
    export_onnx,
    load_safetensors,
    record_demos,
    save_safetensors,
)
from sb3_axiom.export.comparison import interface_changes
from sb3_axiom.networks import losses
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.runtime.spaces.budget import Budget
from tests.envs import Bandit, Masked, Random, box, small, weights
from tests.export.helpers import Tract, raw_batch

COSTS = [0, 2, 5]
ACTIONS = spaces.MultiDiscrete([3] * 4)
SEEN = spaces.Dict(own=box(4), cap=box(1, low=0.0, high=12.0))
FIXTURE = Path(__file__).parents[1] / "fixtures" / "budget_v1"


def cost(actions):
    return np.take(COSTS, actions).sum(axis=-1)


class Capped(Masked):
    """It refuses an action that costs more than the limit. Doing nothing is always legal."""

    def __init__(self, limit="cap"):
        super().__init__(SEEN, ACTIONS)
        self.limit, self.spent = limit, []

    def _draw_mask(self):
        super()._draw_mask()
        self.mask[::3] = True

    def reset(self, **kwargs):
        self.seen, info = super().reset(**kwargs)
        return self.seen, info

    def step(self, action):
        self.spent.append(cost(action))
        assert cost(action) <= (self.seen["cap"][0] if self.limit == "cap" else self.limit)
        self.seen, *rest = super().step(action)
        return self.seen, *rest


def capped(cls=AxiomDQN, limit="cap", **options):
    return small(cls, Capped(limit), budget={"costs": COSTS, "limit": limit}, **options)


def idle(env):
    return record_demos(env, lambda _: np.zeros(4, int), 2, seed=0)


@pytest.mark.parametrize(
    ("cls", "limit", "options"),
    [
        (AxiomDQN, 7, {}),
        (AxiomDQN, "cap", {"engine": "torch", "noisy": True}),
        (AxiomQRDQN, "cap", {"risk": 0.4, "support": 0.3, "demos": True, "policy_kwargs": {"shared_components": True}}),
        (MunchausenDQN, 7, {}),
    ],
)
def test_no_step_exceeds_the_limit(cls, limit, options):
    options = options | ({"demos": idle(Capped()), "pretrain_steps": 2} if "demos" in options else {})
    model = capped(cls, limit, **options).learn(60)
    assert model.active_engine == options.get("engine", "fused")
    assert max(model.env.get_attr("spent")[0]) >= 5
    batch, masks = raw_batch(model, 200)
    masks[:, ::3] = True
    for model.exploration_rate, deterministic in ((0, True), (0.5, False), (1, False)):
        actions, _ = model.predict(batch, deterministic=deterministic)
        assert (cost(actions) <= (batch["cap"][:, 0] if limit == "cap" else limit)).all()
        assert np.take_along_axis(masks, actions + np.arange(0, 12, 3), 1).all()


def test_exploration_reaches_every_action_that_is_within_the_limit_and_no_other():
    model = small(AxiomDQN, Random(None, spaces.MultiBinary(3)), budget={"costs": [[0, 1], [0, 2], [0, 3]], "limit": 3})
    model.exploration_rate = 1.0
    found = {tuple(action) for action in model.predict(np.zeros((300, 3)))[0].tolist()}
    assert found == {(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)}


class Plain(AxiomDQN):
    def compute_target(self, batch):
        values = self.q_net_target.evaluate(batch.next_observations)
        best = self.policy.branches.greedy(values.means(), batch.next_observations.get("action_mask"))
        return batch.bootstrap(values.chosen(best))


class Endless(Bandit):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


@pytest.mark.parametrize("cls", [AxiomDQN, Plain])
def test_values_are_those_of_acting_within_the_limit(cls):
    """Three switches pay 1, 2 and 3, and two may be on: 5 a step, and so 10 in all. With no limit it would be 12."""
    env = Endless(spaces.MultiBinary(3), lambda _, action, rng: action @ [1, 2, 3])
    options = {"gamma": 0.5, "n_steps": 1, "target_update_interval": 20, "batch_size": 32, "learning_rate": 5e-3}
    model = small(cls, env, budget={"costs": [0, 1], "limit": 2}, **options).learn(1500)
    assert model.predict(env.observation, deterministic=True)[0].tolist() == [0, 1, 1]
    assert model.q_values(env.observation)[[0, 3, 5]].sum() == pytest.approx(10, abs=0.2)


def test_an_own_target_without_double_chooses_by_the_target_network():
    env, options = Random(None, spaces.MultiBinary(4)), {"budget": {"costs": [0, 1], "limit": 1}, "double": False}
    ours, own = (small(cls, env, target_update_interval=1000, **options).learn(60) for cls in (AxiomDQN, Plain))
    np.testing.assert_allclose(weights(own), weights(ours), atol=1e-5)


def test_the_margin_is_against_the_best_action_within_the_limit():
    model = small(AxiomDQN, Random(None, spaces.MultiBinary(2)), budget={"costs": [0, 1], "limit": 1})
    scores, expert = th.tensor([[0.0, 9, 0, 5], [0, 5, 0, 9]]), th.tensor([[1, 0], [1, 0]])
    rivals = model.policy.constraints.choose({}, scores - model.policy.branches.one_hot(expert))
    # The first expert leads by more than two margins. The second trails by 4, and differs in two branches.
    assert losses.margin_loss(scores.view(2, 2, 2), expert, 1.0, rivals).tolist() == [0, (4 + 2) / 2]


def test_support_gives_way_to_the_limit():
    env = Random(None, spaces.MultiBinary(2))
    log = record_demos(env, lambda _: np.ones(2, np.int8), 20, seed=0)
    model = AxiomDQN.from_logs("MlpPolicy", log, env.observation_space, env.action_space, support=0.5, seed=0)
    assert model.learn_offline(100).predict(np.zeros(3), deterministic=True)[0].tolist() == [1, 1]
    model.budget = {"costs": [0, 1], "limit": 1}
    assert model.predict(np.zeros(3), deterministic=True)[0].sum() <= 1


def test_a_new_budget_holds_from_the_next_step_and_is_saved(tmp_path):
    env = Capped(20)
    model = small(AxiomDQN, env).learn(30)
    model.budget, env.limit = {"costs": np.array(COSTS), "limit": np.float32(7)}, 7
    model.learn(30, reset_num_timesteps=False)
    model.budget |= {"limit": 2}
    env.limit = 2
    model.learn(30, reset_num_timesteps=False)
    with pytest.raises(TypeError, match="assign a new one"):
        model.budget["limit"] = 9
    with pytest.raises(ValueError, match="has 2 numbers"):
        model.budget = {"costs": [0, 1], "limit": 3}
    model.save(tmp_path / "model")
    save_safetensors(model, tmp_path / "model.safetensors")
    batch, _ = raw_batch(model, 50)
    batch["action_mask"][:] = True
    for loaded in (AxiomDQN.load(tmp_path / "model"), load_safetensors(tmp_path / "model.safetensors")):
        assert loaded.budget == {"costs": (0, 2, 5), "limit": 2}
        assert cost(loaded.predict(batch, deterministic=True)[0]).max() == 2
        with pytest.raises(TypeError, match="assign a new one"):
            loaded.budget["limit"] = 9
    assert cost(AxiomDQN.load(tmp_path / "model", budget=None).predict(batch, deterministic=True)[0]).max() > 2


@pytest.mark.parametrize(("limit", "opset"), [("cap", 15), (7, 20)])
def test_the_file_keeps_the_limit_and_says_when_it_cannot(tmp_path, limit, opset):
    model = capped(AxiomQRDQN, limit, engine="torch").learn(20)
    policy = OnnxPolicy(path := export_onnx(model, tmp_path / "policy.onnx", opset=opset))
    batch, masks = raw_batch(model, 100)
    least = np.where(masks, COSTS * 4, 99).reshape(-1, 4, 3).min(axis=2).sum(axis=1)
    is_feasible = least <= (batch["cap"][:, 0] if limit == "cap" else limit)
    assert 0 < is_feasible.mean() < 1
    for session in (policy.session, Tract(path, policy.session)):
        action, valid = session.run(["action", "valid"], batch)
        assert valid.tolist() == is_feasible.tolist()
        assert cost(action)[~valid].tolist() == least[~valid].tolist()
        expected, _ = model.predict({key: x[valid] for key, x in batch.items()}, deterministic=True)
        np.testing.assert_array_equal(action[valid], expected)
    for subject, row in product((model, policy), (slice(None), is_feasible.argmin())):
        with pytest.raises(ValueError, match="no action is within the budget: the cheapest legal ones cost"):
            subject.predict({key: x[row] for key, x in batch.items()})


def test_another_budget_is_another_interface():
    old, new = OnnxPolicy(FIXTURE / "policy.onnx"), OnnxPolicy(FIXTURE / "policy.onnx")
    new.budget = Budget({"costs": COSTS, "limit": 40}, new.observation_codec, new.action_codec)
    assert interface_changes(old, new) == ["budget's limit: 'cap' -> 40.0"]


def test_stored_files_keep_their_budget():
    seen = {"own": np.ones((3, 4)), "cap": np.array([[0], [6], [20]]), "action_mask": np.ones((3, 12), bool)}
    for policy in (OnnxPolicy(FIXTURE / "policy.onnx"), load_safetensors(FIXTURE / "model.safetensors")):
        assert cost(policy.predict(seen, deterministic=True)[0]).tolist() == [0, 6, 11]


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (7, r"budget must be dict\(costs=..., limit=...\)"),
        ({"costs": COSTS, "cap": 7}, r"budget must be dict\(costs=..., limit=...\)"),
        ({"costs": 3, "limit": 7}, "must list a number for each action"),
        ({"costs": [1, 2, 3, 4], "limit": 7}, "has 4 numbers, and branch 0 has 3 actions"),
        ({"costs": [COSTS] * 3, "limit": 7}, "has 3 lists, and the action has 4 branches"),
        ({"costs": [COSTS, COSTS, [0, 1], COSTS], "limit": 7}, r"\['costs'\]\[2\] has 2 numbers"),
        ({"costs": [0, -2, 5], "limit": 7}, r"budget\['costs'\] must be a number of at least 0 .*not -2"),
        ({"costs": [0, np.nan, 5], "limit": 7}, "not nan"),
        ({"costs": COSTS, "limit": None}, "must be a number"),
        ({"costs": [2, 3, 5], "limit": 7}, r"the cheapest ones cost 8 together, and budget\['limit'\] is 7"),
        ({"costs": COSTS, "limit": "caps"}, "not a key of the observation; did you mean 'cap'"),
        ({"costs": COSTS, "limit": "own"}, r"must hold one number and has the shape \(4,\)"),
    ],
)
def test_a_bad_budget_is_refused(budget, message):
    with pytest.raises(ValueError, match=message):
        small(AxiomDQN, Capped(), budget=budget)


def test_what_would_break_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"a demonstration exceeds the budget in \d+ of \d+ rows: row 0 costs 20"):
        env = Random(SEEN, ACTIONS)
        small(AxiomDQN, env, budget={"costs": COSTS, "limit": 7}, demos=record_demos(env, lambda _: [2] * 4, 2, seed=0))
    with pytest.raises(ValueError, match=r"cost 4 together, and the observation's 'cap' is"):
        small(AxiomDQN, Random(SEEN, ACTIONS), budget={"costs": [1, 2, 5], "limit": "cap"}, engine="torch").learn(50)
    normalized = VecNormalize(DummyVecEnv([lambda: Random(SEEN, ACTIONS)]))
    with pytest.raises(ValueError, match=r"would normalise 'cap'.*norm_obs_keys=\['own'\]"):
        small(AxiomDQN, normalized, budget={"costs": COSTS, "limit": "cap"})
    with pytest.raises(TypeError, match="takes no argument 'budget'"):
        small(AxiomHybrid, budget={"costs": COSTS, "limit": 7})

    class Lavish(AxiomDQN):
        def predict(self, observation, *args, **kwargs):
            return np.full((1, 4), 2), None

    with pytest.raises(ValueError, match=r"this class's predict\(\) exceeds the budget: it costs 20"):
        small(Lavish, Random(SEEN, ACTIONS), budget={"costs": COSTS, "limit": 7}, engine="torch").learn(30)


@pytest.mark.filterwarnings("error::UserWarning")
@given(st.lists(st.integers(1, 10**5), min_size=3, max_size=3), st.integers(1, 4), st.booleans(), st.booleans())
@settings(max_examples=12)
def test_what_fits_in_decimals_fits_and_the_last_digit_less_does_not(prices, decimals, is_observed, is_float32):
    env = Random(spaces.Dict(cap=spaces.Box(0, 10**5, (1,))), spaces.MultiBinary(3))
    model = small(AxiomDQN, env, dueling=False, normalize_obs=False)
    with th.no_grad():
        model.q_net.q_net[-1].weight.zero_()
        model.q_net.q_net[-1].bias.copy_(th.tensor([0.0, 1.0] * 3))
    costs = np.array([[0, price / 10**decimals] for price in prices], np.float32 if is_float32 else float)
    for total, n_bought in ((sum(prices), 3), (sum(prices) - 1, 2)):
        limit = total / 10**decimals
        model.budget = {"costs": costs, "limit": "cap" if is_observed else limit}
        with tempfile.TemporaryDirectory() as folder:
            for policy in (model, OnnxPolicy(export_onnx(model, f"{folder}/policy.onnx"))):
                assert policy.predict({"cap": [limit]}, deterministic=True)[0].sum() == n_bought


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_prices_for_two_switches_are_warned_of():
    def make(costs):
        return small(AxiomDQN, Random(SEEN, spaces.MultiBinary(2)), budget={"costs": costs, "limit": 20})

    with pytest.warns(UserWarning, match=r"\[\[0, 8\], \[0, 5\]\] for the prices"):
        make([8, 5])
    for costs in ([0, 5], [[8, 5], [8, 5]]):
        make(costs)


def test_demonstrations_must_keep_a_new_limit_too():
    env = Random(SEEN, ACTIONS)
    demos = record_demos(env, lambda _: [1] * 4, 1, seed=0)
    model = small(AxiomDQN, env, budget={"costs": COSTS, "limit": 8}, demos=demos)
    model.budget = {"costs": COSTS, "limit": 7}
    with pytest.raises(ValueError, match="row 0 costs 8, and the limit is 7"):
        model.learn(1)
