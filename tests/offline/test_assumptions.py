"""Logs that break an assumption of the estimate, each with a gain that is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from sb3_axiom import AxiomDQN, Transitions, estimate, export_onnx, fit, load_safetensors, save_safetensors
from sb3_axiom.data import prepare
from sb3_axiom.data.fingerprints import seen_before
from sb3_axiom.offline import acting, candidates, fqe, refining
from sb3_axiom.offline.assumptions.lags import LateEffects
from sb3_axiom.offline.assumptions.residuals import REWARD, Residuals
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimator import Estimator
from sb3_axiom.offline.logs import read_log
from sb3_axiom.offline.report.differences import drivers
from sb3_axiom.runtime import OnnxPolicy

N, GAMMA = 3000, 0.97
ROLES = {"observations": ["Level"], "actions": "Pump", "rewards": "Saved"}


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    for module in (fqe, refining):
        monkeypatch.setattr(module, "MAX_UPDATES", 400)


def station(seed=0, chance=0.4):
    """An operator who tosses a coin, and a reward that the action has yet to touch."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"When": pd.date_range("2026-01-01", periods=N, freq="30min"), "Level": rng.normal(size=N)})
    is_on = rng.random(N) < chance
    return table.assign(Pump=np.where(is_on, "on", "off"), Saved=table.Level + rng.normal(2, 0.4, N)), is_on * 1.0, rng


def source(table, **options):
    return {"path": table, "columns": ROLES, "order": "When", "ends": "truncated", **options}


def always_on(log):
    return estimate(lambda row: "on", log, GAMMA, raw=True)


def holds(found, truth):
    return found.interval[0] * found.per_step < truth < found.interval[1] * found.per_step


def alarms(found):
    return {check.name: check.result for check in found.checks if not check.passed}


def test_a_sound_log_raises_no_alarm_for_columns_that_do_no_harm():
    table, on, rng = station()
    rain = rng.normal(size=N)
    table = table.assign(Saved=table.Saved + on + rain, Rain=rain, Code=on, Power=on + rng.normal(size=N), Id=range(N))
    found = always_on(source(table.assign(Earned=table.Saved + 3 * on, Spent=3 * on)))
    assert (found.verdict, alarms(found), found.steps) == ("better", {}, N) and holds(found, 0.6)
    assert found.gain_per_step == pytest.approx(found.gain * (1 - GAMMA)) and len(found.checks) == 7


@pytest.mark.parametrize(("lags", "sign"), [([2], 1), (range(20, 50), -1)])
def test_a_late_effect_is_credited_to_its_action(lags, sign):
    table, on, _ = station()
    late = sum(np.append(np.zeros(lag), on[:-lag]) / GAMMA**lag for lag in lags) / len(lags)
    found = always_on(source(table.assign(Saved=table.Saved + sign * (on - 2 * late))))
    assert found.verdict == ("worse" if sign > 0 else "better") and holds(found, -sign * 0.6)
    assert "Saved" in next(check.text for check in found.checks if check.name == "late effects" and not check.passed)


def test_a_gain_that_only_the_discount_makes_is_unclear():
    table, on, _ = station()
    log = source(table.assign(Saved=table.Saved + 4 * on - 5 * np.append(np.zeros(70), on[:-70])))
    found = estimate(lambda row: "on", log, raw=True)
    assert found.gain > 0 and found.verdict == "unclear" and "in the long run it loses" in found.reason


def test_a_dead_time_is_found_and_a_rule_that_would_oscillate_is_doubted():
    table, _, rng = station()
    valve = rng.normal(size=N)
    level = signal.lfilter([0] * 6 + [0.5], [1, -0.85], valve) + rng.normal(0, 0.1, N)
    log = source(table.assign(Level=level, Pump=valve, Saved=-(level**2)))
    estimator = Estimator(read_log(log, GAMMA, prepare), rng)
    assert estimator.audit.needed_reach >= 6 and "in Level only 6 steps" in estimator.checks["hidden state"].text
    span = np.ptp(valve) / 2
    doubts = [list(estimator.audit.doubts(-gain * level[:, None] / span)) for gain in (0.1, 1.0)]
    assert not doubts[0] and "oscillate" in doubts[1][0].text


def test_moving_a_late_reward_changes_no_episodes_return():
    table, on, _ = station()
    ends = np.arange(N) % 10 == 9
    rewards = table.Saved + 3 * np.roll(on, 4) * (np.arange(N) % 10 >= 4)
    logged = Dataset(*prepare(Transitions.from_arrays(table[["Level"]].to_numpy(), on, rewards, None, ends)), GAMMA)
    late = LateEffects(Residuals(logged, np.random.default_rng(0)), REWARD)
    assert late.terms[0][2:] == (4, 4) and float(late.sizes[0]) == pytest.approx(3, abs=0.1)
    np.testing.assert_allclose(late.moved().reshape(-1, 10) @ GAMMA ** np.arange(10), 0, atol=1e-4)


def test_the_newest_part_judges_after_a_change_and_too_new_a_change_is_unclear():
    table, on, _ = station()
    found = always_on(source(table.assign(Saved=table.Saved + on * np.where(table.index < 2000, 2, -1))))
    assert found.verdict == "worse" and holds(found, -0.6) and found.steps == pytest.approx(1000, abs=15)
    assert found.parts["period"][0].low > 0 > found.parts["period"][-1].high and len(found.decisions.departs) == N
    found = always_on(source(table.assign(Saved=table.Saved + on * np.where(table.index < N - 120, 1, -3))))
    assert found.verdict == "unclear" and "changed at about 2026-03-0" in found.reason


@pytest.mark.parametrize("kind", ["file", "Site", "period", "hour of the day"])
def test_a_group_with_its_own_habit_and_level_does_not_confound(kind):
    is_other = np.arange(N) % 48 < 16 if kind == "hour of the day" else np.arange(N) >= N // 2
    table, on, _ = station(chance=np.where(is_other, 0.8, 0.2))
    table = table.assign(Saved=table.Saved - 0.5 * on + 3 * is_other)
    logs = {
        "file": source([table[~is_other], table[is_other]]),
        "Site": source(table.assign(Site=is_other), episode="Site"),
    }
    found = always_on(logs.get(kind, source(table)))
    assert found.verdict == "worse" and holds(found, -0.5 * (1 - on.mean()))
    assert f"differs by {kind}" in str(found)


def test_an_action_that_came_with_new_prices_cannot_be_judged():
    table, on, _ = station(chance=np.arange(N) >= N // 2)
    assert always_on(source(table.assign(Saved=table.Saved + on))).verdict == "unclear"


def test_undated_files_that_contradict_each_other_are_unclear():
    table, on, _ = station()
    table = table.assign(Saved=table.Saved + on * np.where(table.index < 2200, 2, -1)).drop(columns="When")
    found = always_on({"path": [table[2200:], table[:2200]], "columns": ROLES, "ends": "truncated"})
    assert found.verdict == "unclear" and "loses in table 0" in found.reason


def test_an_unused_cause_is_named_until_it_is_observed_or_called_a_result(tmp_path):
    demand = np.random.default_rng(1).normal(size=N)
    table, on, _ = station(chance=1 / (1 + np.exp(-1.5 * demand)))
    table.assign(Saved=table.Saved - 0.5 * on + 2 * demand, Demand=demand).to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False
    )
    found = always_on(source(tmp_path / "a.csv"))
    assert found.verdict == "unclear" and "'Demand'" in found.reason and holds(found, -0.25)
    assert (
        always_on(source(tmp_path / "a.csv", columns=ROLES | {"observations": ["Level", "Demand"]})).verdict == "worse"
    )
    assert always_on(source(tmp_path / "a.csv", outcomes=["Demand"])).verdict == "better"


@pytest.mark.parametrize("loss", ["gap", "blank row", "blank action", "loaded"])
def test_a_breakdown_counts_however_the_log_lost_it(loss):
    table, on, rng = station()
    broke = (on > 0) & (rng.random(N) < 0.05)
    table = table.assign(Saved=table.Saved + on - 100 * broke, Wind=rng.normal(size=N))
    if loss in ("gap", "loaded"):
        table["When"] += pd.to_timedelta(np.cumsum(np.roll(broke, 1)), unit="D")
    else:
        table.loc[
            np.roll(broke, 1) if loss == "blank row" else broke,
            ["Level", "Wind", "Saved"] if loss == "blank row" else "Pump",
        ] = None
    log = source(table, columns=ROLES | {"observations": ["Level", "Wind"]})
    found = always_on(prepare(log).log if loss == "loaded" else log)
    assert holds(found, -2.4) and found.verdict == ("worse" if loss in ("gap", "blank row") else "unclear")


def test_a_row_with_no_next_observation_leads_where_a_similar_step_did():
    rng = np.random.default_rng(0)
    moves = rng.choice([-1, 1], (100, 4))
    levels = (rng.integers(3, size=(100, 1)) + moves.cumsum(axis=1) - moves).clip(-9, 9)
    table = pd.DataFrame(
        {"Run": np.repeat(range(100), 4), "Level": levels.ravel(), "Pump": moves.ravel(), "Saved": 1.0}
    )
    log = read_log({"path": table, "columns": ROLES, "episode": "Run", "ends": "truncated"}, 0.9, prepare).log
    assert len(log) == 400 and np.mean(log.next_observations[:, 0] == (levels + moves).ravel()) > 0.97


def test_two_disasters_that_the_judging_rows_lack_still_count(monkeypatch):
    monkeypatch.setattr(candidates, "MAX_UPDATES", 300)
    table, on, _ = station()
    table["Saved"] += on - 900 * np.isin(table.index, np.flatnonzero(on)[[100, 400]])
    half = source(table[: N // 2])
    model = AxiomDQN.from_logs("MlpPolicy", half, support=0.0, policy_kwargs={"net_arch": []}, seed=0)
    model.predict = lambda observations, deterministic: (np.ones(len(observations), int), None)
    found = estimate(model, source(table), GAMMA)
    assert (
        found.steps == pytest.approx(N // 2, abs=2)
        and found.verdict == "unclear"
        and "2 extreme values of Saved" in found.reason
    )


def test_fit_adds_memory_where_the_past_decides_and_serves_it_by_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "RECIPES", candidates.RECIPES[::4])
    table, on, _ = station()
    log = source(table.assign(Saved=table.Saved + on * np.sign(table.Level.shift(1, fill_value=0))))
    with pytest.warns(UserWarning, match="remembers earlier rows"):
        result = fit(log, GAMMA)
    assert result.estimate.verdict == "better" and "decide(row, stream=" in str(result) and holds(result.estimate, 0.47)
    assert drivers(result.model, result.log, result.log.observations)[0][1] > 0.35
    policy, levels = OnnxPolicy(result.save(tmp_path) / "policy.onnx"), station(1)[0].Level[:300]
    is_on = np.array([policy.decide({"Level": level}, stream="a") == "on" for level in levels])
    assert np.mean(is_on[1:] == (levels[:-1] > 0)) > 0.9

    # A policy with a state is asked along the log's own history, by each of its forms alike.
    short = Dataset(
        *prepare(source(table[:400].assign(Site=np.arange(400) // 150), episode="Site"), codebook=policy.codebook),
        GAMMA,
    )
    expected = candidates.actions_of(result.model, short)
    for form in (result.model, policy):
        for found, wanted in zip(acting.actions_on(form, short), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_only_a_model_and_its_zip_know_the_rows_that_trained_it(tmp_path):
    table = station()[0]
    model = AxiomDQN.from_logs("MlpPolicy", source(table), policy_kwargs={"net_arch": [8]})
    model.save(tmp_path / "model.zip")
    found = estimate(tmp_path / "model.zip", source(table.sample(frac=1, random_state=0)), GAMMA)
    assert found.verdict == "unclear" and "trained the policy" in found.reason
    assert not load_safetensors(save_safetensors(model, tmp_path / "a.safetensors"))._axiom.training_rows
    keys = model._axiom.training_rows[0][:4].tobytes()
    assert keys not in export_onnx(model, tmp_path / "a.onnx").read_bytes()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([3, 50, 2**32]), st.integers(0, 2**31))
def test_known_rows_are_found_and_rows_that_only_read_the_same_are_not(n_kinds, seed):
    known, fresh = np.random.default_rng(seed).integers(n_kinds, size=(2, 2000), dtype=np.uint32)
    seen = seen_before(np.concatenate([fresh, known[500:1500]]), known)
    assert seen.rows[2000:].all() and seen.rows[:2000].mean() < 0.03 and seen.hidden_share < 0.15
