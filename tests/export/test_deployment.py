"""The installs that docs/deployment.md describes. Both download packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium import spaces

from sb3_axiom import AxiomHybrid, export_onnx
from tests.envs import box
from tests.export.helpers import image, trained, vec_env
from tests.export.test_runtime import FIXTURE, SCRIPT

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_a_production_install_has_no_torch(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    for packages in (["numpy", "onnxruntime"], ["--no-deps", ROOT]):
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *packages], check=True)
    assert subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode
    assert subprocess.check_output([python, "-I", "-c", SCRIPT, FIXTURE], text=True).strip() == "[]"
    assert "algorithm: AxiomDQN" in subprocess.check_output(
        [python, "-I", "-m", "sb3_axiom", "info", FIXTURE], text=True
    )


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_javascript_example(tmp_path, succeed):
    folder = shutil.copytree(ROOT / "examples" / "javascript", tmp_path / "js", ignore=lambda *_: ["node_modules"])
    subprocess.run([shutil.which("npm"), "install", "--ignore-scripts", "--no-audit"], cwd=folder, check=True)
    space = spaces.Dict(x=box(2), cell=spaces.Discrete(3), view=image(4, 4, 3))
    hybrid = export_onnx(
        trained(AxiomHybrid, vec_env(AxiomHybrid, space, masked=True, normalize=True)), tmp_path / "a.onnx"
    )
    for path in (FIXTURE, hybrid):
        (folder / "policy.json").write_text(succeed("info", path, "--json"))
        printed = subprocess.check_output(["node", "act.mjs", path, "policy.json"], cwd=folder, text=True)
        assert printed.splitlines()[-1] == "All 3 examples match."
