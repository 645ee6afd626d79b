"""``fit``, ``estimate`` and ``compare`` on a table, the folder, and its report."""

import contextlib
import io
import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import sb3_axiom.offline
from sb3_axiom import AxiomHybrid, Transitions, load_safetensors
from sb3_axiom.cli import main
from sb3_axiom.cli.log_flags import as_flags
from sb3_axiom.offline import Fit, folder
from sb3_axiom.offline.acting import in_own_units
from sb3_axiom.offline.report import differences, render
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.zoo.config.yaml_files import read_yaml
from tests.offline.hurry import hurry

MARKUP = ["<script>alert(1)</script>", '"><img src=x>', "<b>{{ 7 * 7 }} & $x$"]
COLUMNS = ["--observations", "Stock", MARKUP[0], "--actions", "Order", "--rewards", MARKUP[2]]
ROWS = ["--episode", "Site", "--order", "Date", "--ends", "truncated"]


def depot(n_rows=320):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"Date": pd.date_range("2024-01-01", periods=n_rows // 2).repeat(2), "Site": [1, 2] * 160})
    frame["Stock"] = np.where(rng.random(n_rows) < 0.05, np.nan, rng.integers(50, size=n_rows))
    frame[MARKUP[0]], frame["Order"] = rng.choice(["sun", MARKUP[1]], n_rows), rng.choice(["wait", MARKUP[1]], n_rows)
    frame[MARKUP[2]], frame["<i>remark"] = rng.normal(size=n_rows), "x"
    return frame


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The folder with the log and the fit, what the command printed, and the ``Fit``."""
    root, fits, save = tmp_path_factory.mktemp("fit"), [], Fit.save
    depot()[:100].to_csv(root / "march.csv.gz", index=False)
    depot()[100:].to_parquet(root / "april.parquet")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        hurry(patch)
        patch.chdir(root)
        patch.setattr(Fit, "save", lambda self, *args: fits.append(self) or save(self, *args))
        flags = [*COLUMNS, *ROWS, "--gamma", "0.9", "-o", "policy", "--json", "--debug"]
        assert main(["fit", "march.csv.gz", "april.parquet", *flags]) == 0
    return root, printed.getvalue(), fits[0]


@pytest.fixture
def run(fitted, monkeypatch, capsys):
    hurry(monkeypatch)
    monkeypatch.chdir(fitted[0])
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def test_the_folder(fitted):
    root, printed, fit = fitted
    assert {path.name for path in (root / "policy").iterdir()} == {*folder.FILES} and not list(root.glob(".*"))
    stored = json.loads((root / "policy" / "estimate.json").read_text())
    assert stored.pop("sb3_axiom_checksum").startswith("sha256:")
    assert stored == json.loads(printed) and (stored["gain"], stored["gamma"]) == (fit.estimate.gain, 0.9)
    assert (stored["account"]["rows"], [each["chosen"] for each in stored["candidates"]].count(True)) == (320, 1)
    policy, model = (
        OnnxPolicy(root / "policy" / "policy.onnx"),
        load_safetensors(root / "policy" / "policy.safetensors"),
    )
    actions = model.predict(fit.log.observations, deterministic=True)[0]
    rows = depot().iloc[np.r_[0:320:2, 1:320:2]].to_dict("records")
    assert [policy.decide(row) for row in rows] == [[MARKUP[1], "wait"][action] for action in actions]
    options = read_yaml(root / "policy" / "options.yml")
    assert (options["logs"][1], options["ends"], options["seed"]) == (str(root / "april.parquet"), "truncated", 0)


def test_estimate_takes_flags_a_file_or_the_policy_s_own_columns(run, fitted):
    logs, flags = ["march.csv.gz", "april.parquet"], ["--gamma", 0.9, "--json"]
    by_flags = run("estimate", "policy/policy.safetensors", *logs, *COLUMNS, *ROWS, *flags)
    assert by_flags == run("estimate", "policy", "-conf", "policy/options.yml", "--json")
    assert "rows trained the policy" in json.loads(by_flags[1])["reason"]
    _, printed, warned = run("estimate", "policy/policy.onnx", *flags, *logs)
    assert printed == by_flags[1] and json.loads(printed)["steps"] == 320
    assert "--ends truncated" in warned and "ends=" not in warned


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["april.parquet"], "no column holds the observations among .* name theirs with --observations$"),
        (["april.parquet", *COLUMNS, "--order", "Day"], "there is no column 'Day'"),
        (["april.parquet", *COLUMNS, "--sheet", "A"], "--sheet 'A' does not apply"),
        (["april.parquet", *COLUMNS, "--action-labels", "wait"], "takes LABEL:NUMBER"),
        (["april.parquet", *COLUMNS, *ROWS, "--observations", "Stock", "Order"], "the action's own column, 'Order'"),
        (["march.csv.gz", *COLUMNS, *ROWS], "the log is too small"),
        (["may.csv"], "may.csv: no such file"),
        ([*COLUMNS[:2], "april.parquet"], "name the log's files"),
        (["april.parquet", "-o", "april.parquet/policy"], "april.parquet is a file"),
        (["-conf", "policy/estimate.json"], "format_version"),
    ],
)
def test_fit_refuses_in_one_line_and_leaves_the_folder(run, fitted, words, message):
    before = contents(fitted[0] / "policy")
    code, _, error = run("fit", "-o", "policy", *words)
    assert code == 1 and error.count("\n") == 1 and contents(fitted[0] / "policy") == before
    assert re.search(message, error)


def test_info_on_the_folder(run, fitted):
    assert json.loads(run("info", "policy", "--json")[1])["user"]["estimate"]["gain"] == fitted[2].estimate.gain


def test_advice_names_flags():
    advice = "pass order=[], sort with order=['A', 'B'], cut with max_gap='2h', or say which with date_format="
    assert as_flags(advice) == (
        "pass --order and no column, sort with --order 'A' 'B', cut with --max-gap '2h', or say which with --date-format"
    )


def sure(estimate, gain, **changes):
    """An estimate that the log supports."""
    figures = {"gain": gain, "second_gain": gain, "value": gain, "logged": 0.0, "interval": (gain - 1, gain + 1)}
    support = {"coverage": 1.0, "variation": 0.5, "effective_samples": 1e3, "bounds": (-1e3, 1e3), "checks": ()}
    return replace(estimate, **figures | support | changes)


@pytest.mark.parametrize(
    ("new", "flags", "code", "last"),
    [
        ({"gain": 1.5}, [], 0, "PASS"),
        ({"gain": -1.5}, [], 3, "FAIL: by the log, the return has dropped"),
        ({"gain": 1.4}, [], 4, "UNCLEAR: the interval leaves room for a drop"),
        ({"gain": 0.0}, ["--max-drop", 2], 0, "PASS"),
        ({"gain": 9.0, "coverage": 0.5}, ["--min-agreement", 0.5], 4, "UNCLEAR: the log cannot judge NEW"),
        ({"gain": 9.0, "bounds": (0, 5)}, [], 4, "UNCLEAR: the log cannot judge NEW"),
        ({"gain": 9.0, "second_gain": -1.0}, [], 4, "UNCLEAR: the two estimators contradict"),
    ],
)
def test_compare_passes_only_what_the_log_shows(run, fitted, monkeypatch, new, flags, code, last):
    estimates = iter([sure(fitted[2].estimate, 0.0), sure(fitted[2].estimate, **new)])
    monkeypatch.setattr(sb3_axiom.offline, "estimate", lambda *_: next(estimates))
    found, printed, _ = run("compare", "policy", "policy/policy.onnx", "april.parquet", *COLUMNS, *ROWS, *flags)
    assert found == code and printed.splitlines()[-1].startswith(last) and ("PASS" in printed) == (code == 0)


def test_compare_on_a_real_log_and_on_actions_alone(run):
    result = json.loads(run("compare", "policy", "policy", "-conf", "policy/options.yml", "--json")[1])
    assert (result["estimates"]["difference"], result["agreement"]["share"], result["verdict"]) == (0, 1, "unclear")
    code, printed, _ = run("compare", "--observations", "april.parquet", "policy", "policy")
    assert code == 0 and "100.00% of 218" in printed and "PASS" not in printed
    assert (
        "PASS: on the actions alone"
        in run("compare", "policy", "policy", "--observations", "april.parquet", "--min-agreement", 1)[1]
    )
    assert "--rewards needs a log" in run("compare", "policy", "policy", "--rewards", "Profit")[2]


def test_the_report_is_one_file_in_which_the_log_s_text_stays_text(fitted):
    page = BeautifulSoup((fitted[0] / "policy" / "report.html").read_text("utf-8"), "html.parser")
    assert not page.find_all(["script", "img", "b", "i", "link", "iframe"]) and not page.select("[src]")
    assert {link["href"][0] for link in page.select("[href]")} <= {"#"}
    assert not re.search(r"\w=|gamma|True|None", page.body.get_text().replace(MARKUP[1], ""))
    assert all(text in page.get_text() for text in [*MARKUP, "<i>remark", "march.csv.gz", "320 rows gave 320"])


@pytest.mark.parametrize(
    ("changes", "heading", "sentence"),
    [
        ({"gain": 25.0}, "is better than the operator, by about 2.5 in", "between +2.4 and +2.6"),
        (
            {"gain": -25.0, "per_episode": True, "episode_length": 5},
            "is worse than the operator, by about 5 in",
            "Do not put it to use.",
        ),
        ({"gain": 25.0, "coverage": 0.4}, "It is unclear", "The log does not support a figure"),
        ({"gain": float("nan")}, "It is unclear", "The estimate failed"),
    ],
)
def test_the_report_s_verdict(fitted, changes, heading, sentence):
    page = BeautifulSoup(render(replace(fitted[2], estimate=sure(fitted[2].estimate, **changes))), "html.parser")
    assert heading in page.h1.get_text() and sentence in " ".join(page.get_text().split())


def test_the_drivers_are_the_inputs_that_a_rule_reads(fitted):
    class Rule:
        policy = fitted[2].model.policy

        def predict(self, observations, deterministic):
            return (observations[:, 2] > 0).astype(int), None

    log = fitted[2].log
    (first, share), second = differences.drivers(Rule(), log, log.codebook.contract(log.observations))
    assert (first, second) == (1, (0, 0)) and share == pytest.approx(0.5, abs=0.1)


def test_the_report_of_a_log_that_is_no_table(fitted):
    choices, doses = np.array([0, 1, 1, 0]), np.array([[1.0], [2], [4], [3]])
    log = Transitions.from_arrays(np.arange(5.0)[:, None], {"0": choices, "1.0": doses, "1.1": doses}, np.arange(4))
    model = AxiomHybrid.from_logs("MlpPolicy", log, engine="torch", buffer_size=9, policy_kwargs={"net_arch": [4]})
    codec, log = model.policy.action_codec, sb3_axiom.data.prepare(log).log
    actions = in_own_units(log.encode(model.policy.observation_codec, codec).actions, codec)
    assert (
        differences.typical(differences.parts_of(actions, log.codebook, codec), np.arange(4) > 0)
        == "1 (67%), action 1.1 3"
    )
    decisions = sb3_axiom.offline.Decisions(actions, actions, choices > 1, choices < 2)
    fit = replace(fitted[2], model=model, log=log, estimate=replace(fitted[2].estimate, decisions=decisions))
    assert "By <bdi>obs</bdi>" in render(fit)


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir() if each.is_file()}


def test_a_save_that_fails_leaves_the_earlier_folder(fitted, tmp_path, monkeypatch):
    target = shutil.copytree(fitted[0] / "policy", tmp_path / "policy")
    before = contents(target)
    monkeypatch.setattr(folder, "render", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted[2].save(target, {"seed": 5})
    assert contents(target) == before and os.listdir(tmp_path) == ["policy"]


def test_estimate_takes_the_gamma_of_the_fit(run):
    code, printed, _ = run("estimate", "policy/policy.onnx", "april.parquet", "--ends", "truncated", "--json")
    assert (code, json.loads(printed)["gamma"]) == (0, 0.9)
