"""What the wheels hold, and that they work away from the checkout. The slow tests download packages."""

import json
import os
import shutil
import subprocess
import sys
from email import message_from_bytes
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from packaging.requirements import Requirement

from sb3_axiom import __version__
from tests.manual import ROOT, examples

FIXTURES = ROOT / "tests" / "fixtures"
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
SERVE = """
import importlib, json, sys
import numpy as np

OnnxPolicy = importlib.import_module(sys.argv[1]).OnnxPolicy
policy, state, actions = OnnxPolicy(sys.argv[2]), None, []
for step in range(12):
    action, state = policy.predict([np.sin(step)], state, step == 0, applied=[9.5] if step == 3 else None)
    actions.append(float(action[0]))
policy, row = OnnxPolicy(sys.argv[3]), {"Age": 58.2, "Town": "Bath"}
print(json.dumps([actions, policy.decide(row), policy.explore(row, 0)[:2]]))
"""
LIVE = """
import time
from gymnasium.spaces import Box
from sb3_axiom import AxiomSAC

model = AxiomSAC.from_spaces("MlpPolicy", Box(-1, 1, (1,)), Box(-1, 1, (1,)), memory=True, learning_starts=20)
with model.live("rig") as agent:
    for _ in range(100):
        agent.observe(-abs(agent.act([0.5])[0]))
        time.sleep(0.02)
    assert agent.is_learning and not agent.problems
assert model.info()["updates"] > 0
"""


def build(project, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=project, check=True)
    return next(folder.glob("*.whl"))


def contents(wheel):
    """The files by name, and the metadata."""
    with ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return files, message_from_bytes(next(data for name, data in files.items() if name.endswith("/METADATA")))


@pytest.fixture(scope="module")
def main_wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("main"))


@pytest.fixture(scope="module")
def runtime_wheel(tmp_path_factory):
    return build(ROOT / "runtime", tmp_path_factory.mktemp("runtime"))


class Venv:
    """A new environment, whose commands run in a folder of their own and see no checkout."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.folder, self.bin = folder, folder / "venv" / ("Scripts" if os.name == "nt" else "bin")

    def run(self, program, *words):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.bin / program, *map(str, words)]
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def install(self, *packages):
        self.run("pip", "install", "-q", "--no-compile", *packages)
        self.run("pip", "check")

    def remove(self, package):
        self.run("pip", "uninstall", "-q", "-y", package)


def assert_serves(run, module):
    """A policy with memory, and one from ``fit``."""
    printed = run("-c", SERVE, module, FIXTURES / "memory_v3" / "policy.onnx", FIXTURES / "fit_v2" / "policy.onnx")
    actions, decision, explored = json.loads(printed)
    expected = [action for (action,) in json.loads((FIXTURES / "memory_v3" / "expected.json").read_text())]
    assert actions == pytest.approx(expected, abs=1e-3)
    assert decision in ("call", "letter", "nothing") and explored == [decision, 1]


def test_the_runtime_wheel_is_the_runtime_folder_under_its_own_name(main_wheel, runtime_wheel):
    (whole, _), (small, metadata) = contents(main_wheel), contents(runtime_wheel)
    source = {name.removeprefix("sb3_axiom/runtime/"): x for name, x in whole.items() if "axiom/runtime/" in name}
    copied = {name.removeprefix("sb3_axiom_runtime/"): x for name, x in small.items() if name.endswith(".py")}
    assert copied == source and not whole.keys() & small.keys()
    assert {Requirement(x).name for x in metadata.get_all("Requires-Dist")} == {"numpy", "onnxruntime"}
    assert metadata["Version"] == __version__


def test_the_runtime_wheel_serves_without_the_main_package(runtime_wheel, tmp_path):
    shutil.unpack_archive(runtime_wheel, tmp_path, "zip")
    (tmp_path / "sb3_axiom.py").write_text("raise ImportError")
    assert_serves(lambda *words: subprocess.check_output([sys.executable, *words], cwd=tmp_path), "sb3_axiom_runtime")


def test_the_citation_the_changelog_and_the_plugins_have_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == __version__
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    for plugin in PLUGINS:
        assert f'\nversion = "{__version__}"\n' in (plugin / "pyproject.toml").read_text()


@pytest.mark.slow
def test_the_runtime_wheel_alone(runtime_wheel, tmp_path):
    venv = Venv(tmp_path)
    venv.install(runtime_wheel)
    assert "torch" not in venv.run("pip", "freeze")
    assert_serves(lambda *words: venv.run("python", *words), "sb3_axiom_runtime")


@pytest.fixture(scope="module")
def venv(main_wheel, tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("user"))
    venv.install(f"torch=={version('torch').partition('+')[0]}", main_wheel)
    return venv


@pytest.mark.slow
def test_removing_either_wheel_leaves_the_other_working(venv, main_wheel, runtime_wheel):
    venv.install(runtime_wheel)
    venv.remove("sb3-axiom")
    assert_serves(lambda *words: venv.run("python", *words), "sb3_axiom_runtime")
    venv.install(main_wheel)
    venv.remove("sb3-axiom-runtime")
    assert_serves(lambda *words: venv.run("python", *words), "sb3_axiom.runtime")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_fit_live_and_export(venv, main_wheel, source):
    """The git URL gives the last commit, and not the working tree."""
    venv.remove("sb3-axiom")
    venv.install(main_wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    shutil.rmtree(venv.folder / "rig", ignore_errors=True)
    out = Path(source)
    venv.run("sb3-axiom", "train", "--algo", "dqn", "--env", "CartPole-v1", "-n", 1200, "-f", out)
    venv.run("sb3-axiom", "export", out / "dqn" / "CartPole-v1_1", "-o", out / "policy.onnx")
    columns = ["--observations", "Age", "Town", "--actions", "Offer", "--rewards", "Bought"]
    venv.run("sb3-axiom", "fit", FIXTURES / "fit_v2" / "log.csv", "-o", out / "fit", *columns)
    venv.run("python", "-c", LIVE)
    for name in (out / "policy.onnx", out / "fit" / "policy.onnx", out / "fit" / "report.html", "rig/policy.onnx"):
        assert (venv.folder / name).stat().st_size


@pytest.mark.slow
def test_the_runtime_installs_from_a_git_url(venv):
    venv.install(f"git+{ROOT.as_uri()}#subdirectory=runtime")
    assert_serves(lambda *words: venv.run("python", *words), "sb3_axiom_runtime")
    venv.remove("sb3-axiom-runtime")


@pytest.mark.slow
@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.name)
def test_a_plugin_works_with_no_other(venv, plugin, tmp_path):
    venv.install(build(plugin, tmp_path))
    listing = f"from sb3_axiom.cli import main; import axiom_{plugin.name}; main(['plugins'])"
    try:
        printed = venv.run("python", "-c", "\n".join([*examples(plugin / "README.md", "python")[:1], listing]))
    finally:
        venv.remove(f"sb3-axiom-{plugin.name}")
    assert [x.name for x in PLUGINS if f"{x.name} (axiom_{x.name}" in printed] == [plugin.name]
