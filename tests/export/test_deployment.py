"""The JavaScript example of docs/deployment.md. It downloads packages."""

import shutil
import subprocess
from pathlib import Path

import pytest
from gymnasium import spaces

from sb3_axiom import AxiomHybrid, export_onnx
from tests.envs import box
from tests.export.helpers import image, trained, vec_env
from tests.export.test_runtime import FIXTURE

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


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
