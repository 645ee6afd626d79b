"""``estimate`` and ``fit``, against values that are solved for."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_axiom import AxiomDQN, Transitions, estimate, export_onnx, fit, record_demos, save_safetensors
from sb3_axiom.data import prepare
from sb3_axiom.offline import Estimate, acting, candidates, fqe
from sb3_axiom.offline.behaviour import BehaviourPolicy
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimator import Estimator
from tests.envs import Masked, Random
from tests.offline.chain import HABITS, chain_log, dial_log, exact_values


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    monkeypatch.setattr(fqe, "MAX_UPDATES", 300)
    monkeypatch.setattr(candidates, "MAX_UPDATES", 500)


def test_an_endless_process_is_valued_from_every_step():
    log = chain_log(4000)
    estimator = Estimator(Dataset(*prepare(log), 0.95), np.random.default_rng(0))
    operator = exact_values(HABITS, 0.95)[log.observations].mean()
    for table, verdict in (([1, 1, 1, 0], "better"), ([0, 0, 0, 0], "worse")):
        found, truth = estimator.estimate(table.__getitem__), exact_values(table, 0.95)[log.observations].mean()
        assert (found.verdict, found.coverage, found.per_episode) == (verdict, 1, False)
        assert (found.logged, found.value) == pytest.approx((operator, truth), rel=0.1)
        assert found.interval[0] < truth - operator < found.interval[1]
        np.testing.assert_array_equal(found.decisions.departs, np.take(table, log.observations) != log.actions)
    unseen = estimator.estimate(lambda state: 2 if state == 0 else 1)
    assert (unseen.verdict, unseen.coverage) == ("unclear", np.mean(log.observations != 0))
    assert json.loads(json.dumps(unseen.to_dict()))["reason"].startswith(
        "The log has actions like the policy's in only"
    )


def test_episodes_that_terminate_are_valued_from_their_starts():
    found = estimate(lambda state: int(state < 3), chain_log(6000, length=15, ending=0.1), gamma=1)
    assert (found.verdict, found.per_episode) == ("better", True)
    assert found.logged == pytest.approx(exact_values(HABITS, 0.9)[0], rel=0.15)
    assert found.interval[0] < exact_values([1, 1, 1, 0], 0.9)[0] - exact_values(HABITS, 0.9)[0] < found.interval[1]


def test_fit_judges_its_choice_on_rows_of_their_own(monkeypatch):
    def train(recipe, logged, is_kept, *rest):
        trained.append(is_kept)
        return original(recipe, logged, is_kept, *rest)

    def judge(estimator, *arguments, **options):
        judged.append(estimator.method.rows)
        fitted.extend(judged[-1:] * (len(fitted) < len(trained)))
        return judge_of(estimator, *arguments, **options)

    trained, fitted, judged, original, judge_of = [], [], [], candidates.train, Estimator.judge
    monkeypatch.setattr(candidates, "RECIPES", candidates.RECIPES[::3])
    monkeypatch.setattr(candidates, "train", train)
    monkeypatch.setattr(Estimator, "judge", judge)
    result = fit(log := chain_log(4000), gamma=0.9)
    table = result.model.predict(np.arange(4), deterministic=True)[0]
    assert table[:3].tolist() == [1, 1, 1] and result.estimate.verdict == "better"
    assert result.estimate.value == pytest.approx(exact_values(table, 0.9)[log.observations].mean(), rel=0.15)
    assert not any(rows[held_out].any() for rows, held_out in zip(trained, fitted, strict=True))
    assert not np.isin(judged[-1], np.concatenate(judged[:-1])).any()
    assert result.best_constant == 1 and result.baselines[0].verdict == "worse"
    again = estimate(result.model, log, gamma=0.9)
    assert again.steps <= len(judged[-1]) and "left out" in str(again)


def test_an_operator_who_never_varies_is_cloned(monkeypatch):
    monkeypatch.setattr(candidates, "RECIPES", candidates.RECIPES[::3])
    result = fit(chain_log(1000, np.eye(3)[[1, 0, 1, 0]]), gamma=0.9)
    assert result.model.predict(np.arange(4), deterministic=True)[0].tolist() == [1, 0, 1, 0]
    assert result.estimate.verdict == "unclear" and "hardly varies" in result.estimate.reason


SOUND = Estimate(12, 10, 2, (1, 3), 1, 2, 500, 0.5, 0.3, (0, 20), 0.9, 1000, False, None)


@pytest.mark.parametrize(
    ("changes", "verdict", "reason"),
    [
        ({}, "better", "above 0"),
        ({"gain": -2, "interval": (-3, -1), "second_gain": -1}, "worse", "below 0"),
        ({"interval": (-2, 6)}, "unclear", "includes 0. A log 8 times as long"),
        ({"second_gain": -0.1}, "unclear", "contradict each other"),
        ({"coverage": 0.8}, "unclear", "only 80% of its states"),
        ({"effective_samples": 20}, "unclear", "about 20 logged steps"),
        ({"bounds": (0, 10.5)}, "unclear", "outside what the log's rewards allow"),
        ({"gain": np.nan, "interval": (np.nan, np.nan)}, "unclear", "failed"),
    ],
)
def test_the_rules_of_the_verdict(changes, verdict, reason):
    found = replace(SOUND, **changes)
    assert found.verdict == verdict and reason in found.reason and str(found).startswith(verdict)


def with_copy(log, columns):
    return Transitions.from_arrays(np.column_stack([log.observations, columns]), log.actions, log.rewards)


LOG = chain_log(400, np.full((4, 3), 1 / 3), length=None)
DIAL = dial_log(400, 0.1)


@pytest.mark.filterwarnings("ignore::sb3_axiom.data.LogWarning")
@pytest.mark.parametrize("call", [fit, lambda log, **options: estimate(lambda _: 0, log, **options)])
@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: chain_log(50), {}, "too small: it has 50 steps"),
        (lambda: replace(LOG, actions=0 * LOG.actions), {}, "only one action"),
        (lambda: replace(LOG, rewards=np.ones(400)), {}, "reward is constant, 1 on every step"),
        (lambda: with_copy(LOG, LOG.actions**2), {}, r"\[1\].* is a copy of the action's own column"),
        (lambda: with_copy(LOG, np.eye(3)[LOG.actions]), {}, "is a copy of the action's own column"),
        (lambda: replace(DIAL, observations=DIAL.actions), {}, "is a copy of the action's own column"),
        (lambda: LOG, {"gamma": 1}, "give a gamma below 1"),
        (lambda: LOG, {"gamma": 2}, "gamma"),
    ],
)
def test_a_log_that_cannot_tell_is_refused(call, make, options, message):
    with pytest.raises(ValueError, match=message):
        call(make(), **options)


def asked(policy, log):
    policy, _ = acting.opened(policy)
    return acting.actions_on(policy, Dataset(*acting.prepared_for(policy, log), 0.9))


def test_every_kind_of_policy_is_asked_alike(tmp_path):
    env = Random()
    log = record_demos(env, lambda _: env.action_space.sample(), 5, seed=0)
    ours, stock = (
        cls("MlpPolicy", env, buffer_size=10, seed=1, policy_kwargs={"net_arch": [8]}) for cls in (AxiomDQN, DQN)
    )
    stock.save(tmp_path / "stock.zip")
    files = [export_onnx(ours, tmp_path / "policy.onnx"), save_safetensors(ours, tmp_path / "policy.safetensors")]
    (tmp_path / "estimate.json").write_text("{}")  # It makes this a fit's folder.
    kinds = [ours, ours.predict, lambda obs: ours.predict(obs, deterministic=True)[0], tmp_path, *files]
    for model, policy in [*((ours, kind) for kind in kinds), (stock, stock), (stock, tmp_path / "stock.zip")]:
        here, there = asked(policy, log)
        going_on = ~log.terminations
        np.testing.assert_array_equal(here[:, 0], model.predict(log.observations, deterministic=True)[0])
        np.testing.assert_array_equal(
            there[going_on, 0], model.predict(log.next_observations[going_on], deterministic=True)[0]
        )
    with pytest.raises(ValueError, match="actions such as 'sell'"):
        asked(lambda _: "sell", log)


def test_a_policy_must_obey_the_logs_masks():
    env = Masked(action_space=spaces.Discrete(3))
    log = record_demos(env, lambda _: env.legal_action(), 5, seed=0)
    here, _ = asked(lambda obs: obs["action_mask"].argmax(), log)
    np.testing.assert_array_equal(here[:, 0], log.actions)
    with pytest.raises(ValueError, match="forbids"):
        asked(lambda _: 0, log)


def test_a_short_log_of_an_operator_who_tries_everything_covers_everything():
    rng = np.random.default_rng(0)
    log = Transitions.from_arrays(rng.normal(size=(601, 8)), rng.integers(4, size=600), rng.normal(size=600))
    behaviour = BehaviourPolicy(Dataset(*prepare(log), 0.9), rng)
    assert behaviour.overlap(np.zeros((600, 1))).is_covered.mean() > 0.95
