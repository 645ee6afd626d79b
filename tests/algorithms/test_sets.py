"""``choose_from`` and ``max_rows``: sets of rows, of any size and in any order."""

import copy
import pickle
from functools import cache

import gymnasium as gym
import numpy as np
import onnxruntime as ort
import pytest
import torch as th
from axiom_munchausen import MunchausenDQN
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_axiom import (
    ActionConstraint,
    AxiomDQN,
    AxiomHybrid,
    AxiomQRDQN,
    AxiomSAC,
    AxiomTD3,
    export_onnx,
    load_safetensors,
    record_demos,
    save_safetensors,
    wrap_env,
)
from sb3_axiom.offline import estimate
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces.description import choosing_from

QUICK = {"learning_starts": 20, "batch_size": 8, "gamma": 0.9, "n_steps": 2, "seed": 0, "buffer_size": 500}


class Offers(gym.Env):
    """0 to ``most`` offers of [price, cost], beside a clock. The reward is the chosen offer's price less its cost.

    It insists on a legal action. With ``masks``, an offer that costs over 0.7 is seen, and may not be taken.
    """

    def __init__(self, most=5, slots=6, padded=False, masks=False, action_space=None):
        self.most, self.slots, self.padded, self.masks = most, slots, padded, masks
        offers = spaces.Box(-1, 1, (slots, 2)) if padded else spaces.Sequence(spaces.Box(0, 1, (2,)))
        self.observation_space = spaces.Dict(offers=offers, clock=spaces.Box(0, 1, (1,)))
        self.action_space, self.chooses = action_space or spaces.Discrete(slots), action_space is None
        if padded or masks:
            self.action_masks = lambda: self.legal

    def _observe(self):
        rows = self.np_random.random((self.np_random.integers(self.most + 1), 2), np.float32)
        self.rows, self.legal = rows, (rows[:, 1] < 0.7) | (not self.masks)
        if self.padded:
            places = self.np_random.permutation(self.slots)[: len(rows)]
            self.rows, self.legal = np.full((self.slots, 2), -1, np.float32), np.isin(range(self.slots), places)
            self.rows[places] = rows
        return {"offers": self.rows if self.padded else tuple(rows), "clock": np.array([self.t / 10], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        reward = 0.0
        if self.chooses:
            assert (action >= 0 and self.legal[action]) if self.legal.any() else action == -1
            reward = 0.0 if action == -1 else float(self.rows[action] @ [1, -1])
        self.t += 1
        return self._observe(), reward, self.t == 10, False, {"cost": float(reward < 0), "is_trap": reward < -0.5}


def best_legal(env, most_cost=1.0):
    def rule(_):
        legal = env.legal & (env.rows[:, 1] < most_cost)
        return int(np.argmax(np.where(legal, env.rows @ [1, -1], -9))) if legal.any() else -1

    return rule


def observation(rows):
    return {"offers": rows, "clock": [0.3]}


def offers(n, seed=0):
    return np.random.default_rng(seed).random((n, 2), np.float32)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def make(cls, padded):
        model = cls("MultiInputPolicy", Offers(padded=padded), choose_from="offers", **QUICK).learn(60)
        assert model.active_engine == "fused"
        return model, OnnxPolicy(export_onnx(model, tmp_path_factory.mktemp("sets") / "policy.onnx"))

    return make


FORMS = pytest.mark.parametrize(("cls", "padded"), [(AxiomDQN, False), (AxiomQRDQN, True)])


def with_mask(rows, padded):
    return observation(rows) | ({"action_mask": np.ones(len(rows), bool)} if padded else {})


@FORMS
@settings(max_examples=20)
@given(order=st.integers(1, 30).flatmap(lambda n: st.permutations(range(n))))
def test_permuting_the_rows_permutes_the_values(trained, cls, padded, order):
    (model, _), rows = trained(cls, padded), offers(len(order))
    values = model.q_values(with_mask(rows, padded))
    assert len(set(values)) == len(order)
    np.testing.assert_allclose(model.q_values(with_mask(rows[order], padded)), values[order], atol=1e-5)


@settings(max_examples=20)
@given(mask=st.lists(st.booleans(), max_size=30).map(lambda x: np.array(x, bool)), filler=st.floats(-1e6, 1e6))
def test_padding_changes_nothing_wherever_it_lies_and_whatever_it_holds(trained, mask, filler):
    (model, file), rows = trained(AxiomQRDQN, True), offers(mask.sum())
    table = np.full((len(mask), 2), filler, np.float32)
    table[mask] = rows
    padded, values = observation(table) | {"action_mask": mask}, model.q_values(with_mask(rows, True))
    np.testing.assert_allclose(model.q_values(padded)[mask], values, atol=1e-5)
    np.testing.assert_allclose(file.outputs(padded)["q_values"][mask], values, atol=1e-5)
    best = np.flatnonzero(mask)[values.argmax()] if mask.any() else -1
    assert model.predict(padded, deterministic=True)[0] == file.predict(padded)[0] == best


def test_a_sample_of_the_models_own_space_is_a_set(trained):
    model, _ = trained(AxiomDQN, False)
    (space := copy.deepcopy(model.observation_space)).seed(0)
    samples = [space.sample() for _ in range(50)]
    counts = np.array([x["offers"][:, -1].sum() for x in samples])
    assert set(counts) == set(range(7)) and (model.predict(samples, deterministic=True)[0] < counts).all()


def test_a_padded_box_has_no_values_without_its_mask(trained):
    with pytest.raises(ValueError, match="which rows of 'offers' are padding"):
        trained(AxiomQRDQN, True)[0].q_values(observation(offers(6)))


@FORMS
def test_the_file_agrees_with_the_model_on_any_number_of_rows_alone_and_in_a_ragged_batch(trained, cls, padded):
    (model, file), sizes = trained(cls, padded), [0, 1, 1000, 6, 3]
    batch = [with_mask(offers(n, n), padded) for n in sizes]
    best = []
    for n, each, in_batch in zip(sizes, batch, model.q_values(batch), strict=True):
        values, outputs = model.q_values(each), file.outputs(each)
        assert values.shape == (n,) and outputs["valid"]
        np.testing.assert_allclose([outputs["q_values"], in_batch[:n]], [values] * 2, atol=1e-5)
        if cls is AxiomQRDQN:
            np.testing.assert_allclose(outputs["quantiles"], model.quantiles(each), atol=1e-5)
            np.testing.assert_allclose(outputs["quantiles"].mean(axis=1), values, atol=1e-5)
        best.append(values.argmax() if n else -1)
        assert model.predict(each, deterministic=True)[0] == file.predict(each)[0] == best[-1]
    by_key = {key: [each[key] for each in batch] for key in batch[0]}
    for form in (batch, by_key):
        assert model.predict(form, deterministic=True)[0].tolist() == file.predict(form)[0].tolist() == best


def test_the_file_has_a_free_axis_that_plain_onnxruntime_can_feed(trained, tmp_path):
    model, _ = trained(AxiomDQN, False)
    session = ort.InferenceSession(export_onnx(model, tmp_path / "policy.onnx"))
    shapes = {port.name: port.shape for port in (*session.get_inputs(), *session.get_outputs())}
    assert (shapes["offers"], shapes["offers.present"]) == (["batch", "rows", 2], ["batch", "rows"])
    assert shapes["q_values"] == ["batch", "rows"]
    rows, present = np.stack([offers(9)] * 2), np.array([np.arange(9) % 2 == 1, [False] * 9])
    (actions,) = session.run(["action"], {"offers": rows, "offers.present": present, "clock": np.float32([[0.3]] * 2)})
    assert actions.tolist() == [1 + 2 * model.q_values(observation(rows[0, 1::2])).argmax(), -1]


def test_exploring_draws_from_all_the_rows_and_no_others(trained):
    model, file = trained(AxiomDQN, False)
    (model := copy.deepcopy(model)).exploration_rate = 1.0
    for n in (0, 2, 9):
        assert set(model.predict([observation(offers(n))] * 200)[0]) == (set(range(n)) or {-1})
        actions, chances, _ = file.explore([observation(offers(n))] * 200, 1.0, rng=np.random.default_rng(0))
        assert set(actions) == (set(range(n)) or {-1}) and np.allclose(chances, 1 / max(n, 1))
    mask = np.arange(9) > 6
    assert set(model.predict([observation(offers(9))] * 50, action_masks=[mask] * 50)[0]) == {7, 8}


@pytest.mark.parametrize("cls", [AxiomDQN, AxiomQRDQN])
def test_a_pass_for_a_loss_equals_the_whole_forward_pass(cls):
    model = cls("MultiInputPolicy", Offers(), choose_from="offers", **QUICK).learn(21)
    network, (batch, _) = model.policy.networks[0], model.replay_buffer.draw(40, np.random.default_rng(0))
    batch = batch.map(th.as_tensor)
    assert {-1, 0, 2} <= set(batch.choices.ravel().tolist())
    quick = network.evaluate(batch.observations)
    network.register_forward_hook(lambda *_: None)
    whole = network.evaluate(batch.observations)
    assert type(quick) is not type(whole)
    th.testing.assert_close(quick.chosen(batch.choices), whole.chosen(batch.choices))
    th.testing.assert_close(quick.means(1), whole.means(1))


def test_it_learns_a_rule_on_few_rows_that_holds_on_many():
    env = make_vec_env(Offers, 2, seed=0, wrapper_class=wrap_env, env_kwargs={"masks": True})
    model = AxiomDQN("MultiInputPolicy", env, choose_from="offers", gamma=0.5, n_steps=1, seed=0).learn(3000)
    sets = [offers(40, seed) * [1, 0.7] for seed in range(50)]
    actions, _ = model.predict([with_mask(rows, True) for rows in sets], deterministic=True)
    assert np.mean([max(rows @ [1, -1]) - rows[a] @ [1, -1] for rows, a in zip(sets, actions, strict=True)]) < 0.03


class Cheap(ActionConstraint):
    def legal(self, observations):
        return observations["offers"][..., 1] < 0.9


class CheapOffers(Offers):
    """Its mask is the padding's, and the constraint forbids more."""

    def step(self, action):
        self.legal = self.legal & (self.rows[:, 1] < 0.9)
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*its limit")
@pytest.mark.parametrize(("cls", "padded"), [(AxiomQRDQN, False), (AxiomDQN, True)])
def test_it_goes_with_every_switch_and_through_every_file(cls, padded, tmp_path):
    env, seen = CheapOffers(padded=padded, masks=not padded), []
    demos = record_demos(env, best_legal(env, 0.9), 3, seed=0)
    options = {
        "demos": demos,
        "pretrain_steps": 3,
        "noisy": True,
        "memory": 4,
        "support": 0.1,
        "constraints": [Cheap()],
    }
    options |= {"trap_aware": True, "trap_penalty": 1.0, "limits": {"cost": 2}} | ({"risk": 0.5} if not padded else {})
    options["traps"] = lambda obs, action, reward, next_obs, info: bool(
        seen.append(len(obs["offers"])) or info["is_trap"]
    )
    options["policy_kwargs"] = {"dropout": 0.1, "layer_norm": True, "row_arch": [8, 8]}
    model = cls("MultiInputPolicy", env, choose_from="offers", **QUICK | options).learn(400)
    assert model.active_engine == "fused" and all(x.isfinite().all() for x in model.policy.parameters())
    assert set(seen) == ({6} if padded else set(range(6)))
    model.save_checkpoint(tmp_path / "checkpoint.zip")
    model.policy.save(tmp_path / "policy")
    with pytest.warns(UserWarning, match="holds no code"):
        save_safetensors(model, tmp_path / "model.safetensors")
    resumed = cls.load_checkpoint(tmp_path / "checkpoint.zip", env)
    others = [
        resumed,
        type(model.policy).load(tmp_path / "policy"),
        OnnxPolicy(export_onnx(model, tmp_path / "p.onnx")),
    ]
    others.append(load_safetensors(tmp_path / "model.safetensors", constraints=[Cheap()]))
    states = [None] * 5
    for n in (3, 0, 50, 8, 1):
        each = with_mask(offers(n, n), True)
        results = [
            x.predict(each, state, state is None, True) for x, state in zip([model, *others], states, strict=True)
        ]
        actions, states = zip(*results, strict=True)
        assert len(set(map(int, actions))) == 1 and (not n or each["offers"][actions[0], 1] < 0.9)
    assert resumed.replay_buffer.n_transitions == 400


def test_rows_that_a_constraint_forbids_in_a_padded_box_are_still_seen(tmp_path):
    model = AxiomDQN("MultiInputPolicy", Offers(padded=True), choose_from="offers", constraints=[Cheap()], **QUICK)
    each = with_mask(np.float32([[0.5, 0.5], [1, 0.95], [0.2, 0.1]]), True)
    file = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))
    np.testing.assert_allclose(file.outputs(each)["q_values"], model.q_values(each), atol=1e-5)


HYBRID = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])


@pytest.mark.parametrize(
    ("cls", "actions"),
    [
        (AxiomDQN, spaces.Discrete(2)),
        (AxiomSAC, spaces.Box(-1, 1, (1,))),
        (AxiomTD3, spaces.Box(0, 1)),
        (AxiomHybrid, HYBRID),
    ],
)
def test_a_sequence_that_is_only_observed_has_no_order_and_any_size(cls, actions, tmp_path):
    env = Offers(action_space=actions)
    demos = record_demos(env, lambda _: actions.sample(), 2, seed=0)
    options = QUICK | {"demos": demos, "pretrain_steps": 0, "policy_kwargs": {"net_arch": [8]}}
    model = cls("MultiInputPolicy", env, max_rows=7, **options).learn(25)
    assert model.active_engine == "fused"
    file = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))

    def outputs(batch):
        return model.policy.outputs(model.policy.obs_to_tensor(batch)[0])

    name = "q_values" if cls is AxiomDQN else "parameters"
    batch = [observation(offers(n, n)) for n in (0, 1, 4, 1000)]
    together = outputs(batch)[name]
    assert len(set(together[:, 0].tolist())) == 4
    for each, expected in zip(batch, together, strict=True):
        th.testing.assert_close(outputs(each | {"offers": each["offers"][::-1]})[name][0], expected)
        codec = model.policy.action_codec
        ours, theirs = (codec.encode(codec.split([x.predict(each, deterministic=True)[0]])) for x in (model, file))
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_statistics_count_only_the_rows_that_are_present():
    model = AxiomDQN("MultiInputPolicy", Offers(padded=True), choose_from="offers", **QUICK | {"learning_starts": 199})
    tables = model.learn(200).replay_buffer.to_transitions().observations["offers"]
    rows, scaling = tables[tables[..., 0] >= 0], model.policy.preprocessor.sets["offers"]
    np.testing.assert_allclose([scaling.row.shift, scaling.row.std], [rows.mean(axis=0), rows.std(axis=0)], atol=1e-3)
    sizes = (tables[..., 0] >= 0).sum(axis=1)
    assert scaling.most == 5 and scaling.beyond.item() == pytest.approx((sizes.mean() + sizes.std()) / 5, abs=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8])
def test_the_buffer_gives_back_each_set_and_grows_with_the_rows_that_are_present(dtype):
    space = spaces.Dict(jobs=spaces.Box(-9, 99, (1000, 3), dtype), action_mask=spaces.MultiBinary(1000))
    buffer, rng = AxiomReplayBuffer(100, *choosing_from("jobs", space, spaces.Discrete(1000))), np.random.default_rng(0)
    masks = np.arange(1000) < rng.integers(12, size=(1001, 1))
    tables = np.where(masks[..., None], rng.integers(3, size=(1001, 1000, 3)), -9).astype(dtype)
    for n in range(1000):
        first, last = ({"jobs": tables[[k]], "action_mask": masks[[k]]} for k in (n, n + 1))
        buffer.add(first, last, np.array([[masks[n].sum() - 1]]), np.array([n]), np.array([n % 7 == 0]), [{}])
    saved = pickle.dumps(buffer)
    assert len(saved) < tables[:100].nbytes / 10
    smaller = AxiomReplayBuffer(30, buffer.observation_space, buffer.action_space)
    with pytest.warns(UserWarning, match="only the newest"):
        smaller.take_over(pickle.loads(saved))
    for each in (buffer, smaller):
        batch, _ = each.draw(50, rng)
        steps = batch.rewards.astype(int)
        np.testing.assert_array_equal(batch.observations["jobs"], tables[steps])
        np.testing.assert_array_equal(batch.next_observations["jobs"], tables[steps + 1])
        np.testing.assert_array_equal(batch.observations["action_mask"], masks[steps])
    assert len(buffer.experience.storage.episodes()[0]) == 15
    assert len(buffer.experience.storage.columns["jobs"].runs) < 35_000
    state = buffer.state_dict()
    state["experience"]["storage"]["columns"]["jobs"]["repeats"][0] += 1
    with pytest.raises(ValueError, match="damaged: a set has too many rows"):
        buffer.load_state_dict(state)


def test_what_predict_takes_goes_into_the_buffer_up_to_the_rows_of_training(trained):
    model = copy.deepcopy(trained(AxiomDQN, False)[0])

    def add(n):
        arrays, _ = model.policy.observation_codec.batch(observation(offers(n)))
        model.replay_buffer.add(arrays, arrays, np.zeros((1, 1)), np.zeros(1), np.ones(1, bool), [{}])

    add(4)
    np.testing.assert_array_equal(model.replay_buffer.to_transitions().observations["offers"][-1, :4, :2], offers(4))
    with pytest.raises(ValueError, match=r"has 7 rows.*Discrete\(7\) or larger"):
        add(7)


def test_vector_envs_logs_and_a_larger_env_for_evaluation():
    env = gym.vector.SyncVectorEnv([Offers] * 2)
    model = AxiomDQN("MultiInputPolicy", env, choose_from="offers", **QUICK).learn(60)
    larger = make_vec_env(Offers, 2, wrapper_class=wrap_env, env_kwargs={"most": 40, "slots": 40})
    assert len(evaluate_policy(model, larger, 2, return_episode_rewards=True)[0]) == 2
    log = record_demos(single := Offers(), best_legal(single), 30, seed=0)
    options = {"choose_from": "offers", "support": 1.0, "seed": 0}
    clone = AxiomDQN.from_logs("MultiInputPolicy", log, single.observation_space, single.action_space, **options)
    clone.learn_offline(600)
    assert clone.predict(observation([[0.1, 0.8]] * 8 + [[0.9, 0.2]] + [[0.4, 0.5]]), deterministic=True)[0] == 8
    with pytest.raises(ValueError, match="take no set of rows"):
        estimate(clone, log)


@pytest.mark.parametrize("padded", [False, True])
def test_a_saved_model_goes_on_learning_with_more_rows(trained, padded, tmp_path):
    cls, larger = AxiomQRDQN if padded else AxiomDQN, Offers(most=20, slots=20, padded=padded)
    (model := trained(cls, padded)[0]).save(tmp_path / "model")
    loaded, each = cls.load(tmp_path / "model", larger, engine="torch"), with_mask(offers(4), padded)
    np.testing.assert_array_equal(loaded.q_values(each), model.q_values(each))
    assert loaded.learn(25).replay_buffer.to_transitions().observations["offers"].shape[1] == 20
    with pytest.raises(ValueError, match=r"another number of rows.*load"):
        model.set_env(larger)


def test_a_plugins_loss_knows_the_padding_and_the_choice_of_none():
    model = MunchausenDQN(
        "MultiInputPolicy", Offers(), choose_from="offers", **QUICK | {"n_steps": 1, "engine": "torch"}
    )
    batch = model.learn(21).replay_buffer.draw(40, np.random.default_rng(0))[0].map(th.as_tensor)
    cut = batch.map(th.clone)
    for side in (cut.observations, cut.next_observations):
        side["offers"] = side["offers"][:, :5]  # The sixth row is always padding.
    th.testing.assert_close(model.critic_phase(cut).td_errors, model.critic_phase(batch).td_errors)


def vec(**options):
    return make_vec_env(Offers, wrapper_class=wrap_env, env_kwargs=options)


@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        (Offers, {}, "'offers' is a Sequence; give choose_from='offers'"),
        (
            lambda: Offers(most=20),
            {"choose_from": "offers"},
            r"at step \d+, .* rows, .*room for 6; make the action space",
        ),
        (lambda: Offers(action_space=spaces.Discrete(9)), {"max_rows": 2}, "room for 2; raise max_rows"),
        (Offers, {"choose_from": "ofers"}, "did you mean 'offers'"),
        (Offers, {"choose_from": "offers", "max_rows": 9}, "max_rows is for a Sequence that is only observed"),
        (
            Offers,
            {"choose_from": "offers", "budget": {"costs": [1] * 6, "limit": 1}},
            "mask the rows that cost too much",
        ),
        (Offers, {"choose_from": "offers", "memory": {"keys": ["offers"]}}, "'offers' is a set"),
        (Offers, {"choose_from": "offers", "policy_kwargs": {"row_arch": []}}, "needs a layer"),
        (lambda: Offers(padded=True), {"policy_kwargs": {"row_arch": [8]}}, "needs a Sequence, choose_from or shared"),
        (lambda: Offers(padded=True), {"choose_from": "clock"}, r"has 1 rows, and the action space is Discrete\(6\)"),
        (
            lambda: Offers(action_space=spaces.MultiBinary(6)),
            {"choose_from": "offers"},
            "needs a Discrete action space",
        ),
        (vec, {"max_rows": 9}, r"wrapper_kwargs=dict\(max_rows=9\)"),
        (lambda: VecNormalize(vec()), {"choose_from": "offers"}, r"norm_obs_keys=\['clock'\]"),
        (lambda: VecFrameStack(vec(), 2), {"choose_from": "offers"}, "use memory=True"),
    ],
)
def test_what_cannot_work_is_refused_with_what_to_change(make_env, options, message):
    with pytest.raises(ValueError, match=message):
        AxiomDQN("MultiInputPolicy", make_env(), **QUICK | options).learn(19)


@pytest.mark.parametrize(
    ("rows", "mask", "message"),
    [
        (np.ones((4, 3)) / 2, None, r"has shape \(4, 3\); expected \(rows, 2\)"),
        ([0.1, 0.2], None, r"expected \(rows, 2\)"),
        ([[0.1, np.nan]], None, "is not a finite float32"),
        (offers(4), [True] * 3, "that has 4 rows, and the mask 3 entries"),
        (offers(9), [True] * 6, "that has 9 rows, and the mask 6 entries"),
    ],
)
def test_predict_refuses_rows_and_masks_that_do_not_fit(trained, rows, mask, message):
    with pytest.raises(ValueError, match=message):
        trained(AxiomDQN, False)[0].predict(observation(rows), action_masks=mask)
