"""The C file, built with this machine's compiler. ``-m slow`` takes every case."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomSAC, export_c, export_onnx
from sb3_axiom.export.c import network
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import box
from tests.export.c_cases import CASES, build, drive, episodes, largest_gap
from tests.export.helpers import Extractor, trained, vec_env
from tests.export.test_decide import FIXTURES, made, source, table

COMPILER = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
QUICK = {"masks", "risk", "budget", "hybrid", "whole-numbers", "sequence", "padded-rows", "frames", "image-frames"}
pytestmark = pytest.mark.skipif(not COMPILER, reason="needs a C compiler")


@pytest.fixture(scope="module")
def model():
    return CASES["memory"]()


def both(model, folder, **options):
    program = build(export_c(model, folder / "policy.c", self_test=False, **options), COMPILER)
    return program, OnnxPolicy(export_onnx(model, folder / "policy.onnx"))


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_it_acts_as_the_onnx_file_over_episodes(tmp_path, name):
    model = CASES[name]()
    program, policy = both(model, tmp_path)
    assert largest_gap(program, policy, *episodes(policy, model.env.unwrapped.envs[0], 40)) <= 1e-4


def test_what_is_no_value_of_the_space_or_has_no_action_is_refused(tmp_path):
    space = spaces.MultiDiscrete([3, 5], start=[-1, 0])
    program, _ = both(trained(AxiomDQN, vec_env(AxiomDQN, space, masked=True)), tmp_path)
    given = [
        [-1, 4, 0, 1, 0],
        [2, 4, 1, 1, 1],
        [0, -1, 1, 1, 1],
        [0.5, 0, 1, 1, 1],
        [0, 1e30, 1, 1, 1],
        [0, 0, 2, 1, 1],
    ]
    codes, actions = drive(program, [[1, *row] for row in [*given, [0, 0, 0, 0, 0]]])
    assert codes.tolist() == [0, 1, 1, 1, 1, 1, 2] and (actions == 0).all()  # The second of -1, 0 and 1.


def test_a_set_may_be_larger_than_in_training(tmp_path):
    program, policy = both(CASES["sequence"](), tmp_path, max_rows=9)
    jobs = np.random.default_rng(0).uniform(-1, 1, (10, 9, 2))
    lines = [[1, *rows.ravel(), 0.5, *(np.arange(9) < count)] for count, rows in enumerate(jobs)]
    expected = [policy.predict({"hour": [0.5], "jobs": rows[:count]})[0] for count, rows in enumerate(jobs)]
    assert drive(program, lines)[1].ravel().tolist() == expected and max(expected) > 3 and expected[0] == -1


def test_a_logs_policy_is_served_from_its_header_alone(tmp_path):
    frame = table()
    frame.assign(Staff=frame["Staff"] + 1_700_000_000).to_csv(tmp_path / "log.csv", index=False)
    program, policy = both(made(AxiomHybrid, source(tmp_path / "log.csv", AxiomHybrid)), tmp_path)
    header = (tmp_path / "policy.h").read_text(encoding="utf-8")

    def place(text):
        return int(re.search(rf"\[(\d+)\] +{re.escape(text)}", header)[1])

    offset = float(re.search(r"'Staff' less ([\d.]+)", header)[1])
    line = np.zeros(1 + int(re.search(r"OBSERVATION_SIZE (\d+)", header)[1]))
    line[[1 + place(x) for x in ("'Stock'", "1 if 'Weather' is 'sun'", "'Staff'")]] = 30.5, 1, 1_700_000_003 - offset
    uncentred = line + offset * (np.arange(len(line)) == 1 + place("'Staff'"))
    codes, (action, _) = drive(program, [line, uncentred])
    decision = policy.decide({"Stock": 30.5, "Weather": "sun", "Staff": 1_700_000_003})
    assert codes.tolist() == [0, 1] and f"{action[place(repr('Order'))]:g} is {decision['Order']!r}" in header
    assert action[place(f"'Dose' under {decision['Order']!r}")] == pytest.approx(decision["Dose"], abs=1e-4)


def test_a_fits_folder_decides_as_its_own_onnx_file(tmp_path, succeed):
    succeed("export", FIXTURES / "fit_v2", "-o", tmp_path / "policy.c")
    policy, ages = OnnxPolicy(FIXTURES / "fit_v2" / "policy.onnx"), range(20, 80, 3)
    expected = [policy.decide({"Age": age, "Town": ["Bath", "Ayr"][age % 2]}) for age in ages]
    _, actions = drive(build(tmp_path / "policy.c", COMPILER), [[1, age, age % 2, 1 - age % 2] for age in ages])
    assert [["call", "letter", "nothing"][int(x)] for x in actions.ravel()] == expected and len(set(expected)) > 1


def test_two_policies_link_and_an_override_binds_the_next_step(tmp_path, model):
    for name in ("left", "right-arm"):
        export_c(model, tmp_path / f"{name}.c", self_test=False)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "left.h"
        #include "right-arm.h"
        int main(void) {
            float seen[] = {0.1f, 0.2f, 0.3f}, applied[] = {-3, 1}, a[2], b[2];
            float left[LEFT_STATE_SIZE] = {0}, right[RIGHT_ARM_STATE_SIZE] = {0};
            right_arm_applied(applied, right);
            int code = left_act(seen, a, left) + right_arm_act(seen, b, right);
            printf("%.9g %.9g %.9g %.9g", a[0], a[1], b[0], b[1]);
            return code;
        }""")
    subprocess.run([COMPILER, "main.c", "left.c", "right-arm.c", "-o", "main.exe", "-lm"], cwd=tmp_path, check=True)
    free, held = np.array(subprocess.check_output([tmp_path / "main.exe"]).split(), float).reshape(2, 2)
    seen = np.array([0.1, 0.2, 0.3])
    np.testing.assert_allclose(free, model.predict(seen, deterministic=True)[0], atol=1e-4)
    np.testing.assert_allclose(held, model.predict(seen, deterministic=True, applied=[-3, 1])[0], atol=1e-4)
    assert np.abs(held - [-3, 1]).max() <= 0.3001 < np.abs(free - [-3, 1]).max()


def test_names_stay_text(tmp_path):
    names = ["*/ #error here /*", "a\n#error there ??/", "int", "\u202e°C\\"]
    model = trained(AxiomSAC, vec_env(AxiomSAC, spaces.Dict({name: box(1) for name in names})))
    both(model, tmp_path, metadata={names[0]: names[1]}, units={"int": names[0], "action": ["°C", "%"]})
    header, code = ((tmp_path / name).read_text(encoding="utf-8") for name in ("policy.h", "policy.c"))
    assert re.search(r"action\[0\] +'action'\[0\]: from -3 to 1, in '°C'", header) and "here" not in code
    assert not re.search(r"malloc|^(extern|const)|static (?!const|inline|void|bool|__attribute__)", code, re.MULTILINE)


def test_the_command_tests_what_it_writes(tmp_path, model, succeed, refuse, monkeypatch):
    model.save(tmp_path / "model.zip")
    command = ["export", tmp_path / "model.zip", "-o", tmp_path / "out" / "oven.c"]
    succeed(*command, "--metadata", "commit:9f2c1e7")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert before.keys() == {"oven.c", "oven.h"} and b"9f2c1e7" in before["oven.h"]
    monkeypatch.setattr(network, "_private", lambda text, edit=network._private: edit(text).replace("tanhf(a)", "-a"))
    assert "disagrees with the ONNX graph" in refuse(*command)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_with_no_compiler_it_says_that_the_file_is_untested(tmp_path, model, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="untested"):
        assert export_c(model, tmp_path / "policy.c").exists()


class Picky(Extractor):
    def forward(self, observations):
        return super().forward(observations) + observations[observations > 0].sum() * 0


def test_what_cannot_be_written_is_refused_by_name(tmp_path, model, monkeypatch):
    (tmp_path / "mine.h").write_text("int mine;")
    huge = trained(AxiomDQN, vec_env(AxiomDQN, spaces.Discrete(2, start=2**25)))
    picky = trained(DQN, policy_kwargs={"features_extractor_class": Picky, "activation_fn": th.nn.Tanh})
    for each, name, options, message in [
        (model, "mine.c", {}, "mine.h was not written by sb3-axiom"),
        (model, '2".c', {}, "must be a letter"),
        (model, "policy.C", {}, "and then .c"),
        (model, "Math.c", {}, "would hide the C library's header"),
        (model, "policy.c", {"max_rows": 3}, "no set of rows"),
        (model, "policy.c", {"units": {"ob": "m"}}, "did you mean 'obs'"),
        (model, "policy.c", {"units": {"obs": ["m"]}}, "for 'obs' must be a text or a list of 3"),
        (huge, "policy.c", {}, "'obs' has whole numbers beyond"),
        (picky, "policy.c", {}, "NonZero"),
    ]:
        with pytest.raises((ValueError, TypeError, FileExistsError), match=message):
            export_c(each, tmp_path / name, **options)
    monkeypatch.setattr(network, "_compiler", network._compiler.__wrapped__)
    monkeypatch.setitem(sys.modules, "emx_onnx_cgen.compiler", None)
    with pytest.raises(ImportError, match=r"sb3-axiom\[c\]"):
        export_c(model, tmp_path / "policy.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine;"]
