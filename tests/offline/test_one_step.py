"""Logs in which each row is a decision by itself, against inverse propensity scoring and known gains."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from sb3_axiom import Transitions, estimate, fit
from sb3_axiom.data import prepare
from sb3_axiom.offline import candidates
from sb3_axiom.offline.comparing import difference
from sb3_axiom.offline.logs import read_log
from sb3_axiom.runtime import OnnxPolicy
from tests.offline.chain import dial_log

OFFERS = np.array(["call", "letter", "nothing"])
ROLES = {"observations": ["Age", "Town"], "actions": "Offer", "rewards": "Bought"}


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    monkeypatch.setattr(candidates, "MAX_UPDATES", 1000)


def rate(table, offers):
    return 0.2 + 0.3 * (offers == "call") * (table.Age > 50) + 0.25 * (offers == "letter") * (table.Age <= 50)


def campaign(n_rows, exploration=1.0, seed=0):
    """The operator offers nothing, but for exploring."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"Age": rng.uniform(20, 80, n_rows).round(1), "Town": rng.choice(["Ayr", "Bath"], n_rows)})
    table["Offer"] = np.where(rng.random(n_rows) < exploration, rng.choice(OFFERS, n_rows), "nothing")
    table["Chance"] = exploration / 3 + (1 - exploration) * (table.Offer == "nothing")
    return table.assign(Bought=1 * (rng.random(n_rows) < rate(table, table.Offer)))


def best(row):
    return "call" if row["Age"] > 50 else "letter"


def test_fit_uses_every_row_and_the_report_has_the_terminal_s_figures(tmp_path):
    result = fit({"path": campaign(3000), "columns": ROLES})
    found, fresh = result.estimate, campaign(500, seed=1)
    policy = OnnxPolicy(result.save(tmp_path) / "policy.onnx")
    earned = rate(fresh, np.array([policy.decide(row) for row in fresh.to_dict("records")])).mean()
    assert earned > 0.44 and found.verdict == "better" and found.value == pytest.approx(earned, abs=0.03)
    assert (found.steps, found.gain_per_step, found.is_of_procedure) == (3000, pytest.approx(found.gain), True)
    assert set(result.baselines) == set(OFFERS) and result.baselines["nothing"].verdict == "worse"
    page = " ".join(BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser").get_text().split())
    for text in (found.change(), "estimate of the procedure", f"always {result.best_constant}"):
        assert text in page and text in str(result)
    assert found.change().count("%") == 2
    assert "fit's own estimate" in estimate(tmp_path, {"path": campaign(3000)}).reason
    (tmp_path / "rows.npy").write_bytes(b"other")
    with pytest.raises(ValueError, match="is damaged"):
        estimate(tmp_path, {"path": fresh})


def test_fit_finds_a_number_too():
    result, grid = fit(dial_log(2000, 0.4)), np.linspace(-1, 1, 99, dtype=np.float32)[:, None]
    truth = -np.square(result.model.predict(grid, deterministic=True)[0] - grid).mean()
    assert truth > -0.02 and result.estimate.value == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize("kind", ["branches", "hybrid", "masked"])
def test_every_kind_of_action_finds_its_best(kind):
    rng, n = np.random.default_rng(0), 2000
    x, choice, other, dose = (
        rng.normal(size=(n, 1)),
        rng.integers(3, size=n),
        rng.integers(2, size=n),
        rng.random((n, 1)),
    )
    rewards, mask = (choice == 2) * x[:, 0] + rng.normal(0, 0.1, n), np.column_stack([np.ones((n, 2)), x < 1])
    observations, actions = x, np.column_stack([choice, other])
    if kind == "branches":
        rewards += other
    elif kind == "hybrid":
        actions = {"0": choice, "1.0": dose, "1.1": dose, "1.2": dose}
        rewards += 1 - 4 * np.abs(dose[:, 0] - 0.7)
    else:
        observations, actions = {"obs": x, "action_mask": mask}, np.where(mask[range(n), choice], choice, 0)
        rewards *= actions == choice
    result = fit(Transitions.from_arrays(observations, actions, rewards, observations, np.ones(n)))
    possible = {"branches": 0.4 + 1, "hybrid": 0.4 + 1, "masked": 0.157}[kind] - rewards.mean()
    assert result.estimate.verdict == "better" and result.estimate.gain == pytest.approx(possible, rel=0.2)
    assert len(result.baselines) == {"branches": 6, "hybrid": 3, "masked": 2}[kind] and "always" in str(result)


def test_logged_probabilities_judge_a_log_that_hardly_explores():
    table = campaign(20_000, exploration=0.03)
    found = estimate(best, {"path": table, "columns": ROLES | {"probabilities": "Chance"}}, raw=True)
    scores = ((table.apply(best, axis=1) == table.Offer) / table.Chance - 1) * table.Bought
    assert found.verdict == "better" and found.interval[0] < 0.27 < found.interval[1]
    assert np.ptp(found.interval) < 2 * 1.645 * scores.sem()
    assert "hardly varies" in estimate(best, {"path": table, "columns": ROLES}, raw=True).reason


def test_rewards_that_are_blank_after_some_actions_void_the_estimate():
    table, log = campaign(1000), {"columns": ROLES, "one_step": True}
    found = estimate(best, {"path": table.assign(Bought=table.Age.where(table.Bought > 0)), **log}, raw=True)
    assert found.verdict == "unclear" and "write 0 there" in found.reason
    assert (
        estimate(best, {"path": table.assign(Bought=table.Bought.where(table.index % 5 > 0)), **log}, raw=True).verdict
        == "better"
    )


def test_two_policies_are_compared_row_by_row():
    log = {"path": campaign(3000), "columns": ROLES, "one_step": True}
    old, new = (estimate(rule, log, raw=True) for rule in (lambda row: "call" if row["Age"] > 44 else "letter", best))
    found = difference(old, new, 0)
    assert 0 < found["low"] < 0.025 < found["high"] < 0.045 and difference(new, new, 0)["low"] == 0


def test_probabilities_that_cannot_be_true_are_refused_or_set_aside():
    table, log = campaign(1000), {"columns": ROLES | {"probabilities": "Chance"}, "one_step": True}
    with pytest.raises(ValueError, match=r"'Chance'\[0\] is no probability"):
        estimate(best, {"path": table.assign(Chance=33), **log}, raw=True)
    found = estimate(best, {"path": table.assign(Chance=0.1), **log}, raw=True)
    assert not found.has_probabilities and "estimated instead" in str(found) and found.verdict == "better"


@pytest.mark.filterwarnings("ignore::sb3_axiom.data.LogWarning")
@pytest.mark.parametrize(
    ("change", "options", "is_one_step"),
    [
        (lambda x: x, {}, True),
        (lambda x: x, {"ends": "terminated"}, True),
        (lambda x: x.assign(Customer=x.index), {"episode": "Customer"}, True),
        (lambda x: x.assign(Date=pd.Timestamp("2026-01-01") + pd.to_timedelta(x.index // 50, "D")), {}, True),
        (lambda x: x, {"ends": "truncated"}, False),
        (lambda x: x.assign(Machine=x.index // 500), {}, False),
        (lambda x: x, {"one_step": False}, False),
        (lambda x: x.assign(Age=x.Age + 20 * (x.Offer.shift(1) == "call")), {}, False),
        (lambda x: x.assign(Bought=x.Bought + (x.Offer.shift(5) == "call")), {}, False),
    ],
)
def test_single_decisions_are_recognised_unless_the_user_or_the_log_says_otherwise(change, options, is_one_step):
    logged = read_log({"path": change(campaign(1500)), "columns": ROLES, **options}, 0.99, prepare)
    assert (logged.is_one_step, len(logged)) == (is_one_step, 1500)


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda row: row["Bought"], "reads 'Bought', which is not among"), (lambda row: "visit", "'visit' is no 'Offer'")],
)
def test_a_raw_rule_reads_observations_and_gives_a_label(rule, message):
    with pytest.raises(ValueError, match=message):
        estimate(rule, {"path": campaign(300), "columns": ROLES, "one_step": True}, raw=True)


def test_a_stored_folder_of_version_2_knows_its_rows():
    folder = Path(__file__).parents[1] / "fixtures" / "fit_v2"
    found = estimate(folder, [folder / "log.csv", campaign(300, seed=1)])
    assert (found.steps, found.has_probabilities) == (300, True)
