import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from sb3_axiom import zoo

ROOT = Path(__file__).parents[2]


def test_all_that_the_plugins_take_from_the_zoo_is_public_and_documented():
    sources = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob("plugins/**/*.py"))
    imports = re.findall(r"from (sb3_axiom\.zoo\.\w+) import (.+)", sources)
    assert imports
    for module, names in imports:
        for name in names.split(", "):
            assert getattr(zoo, name) is getattr(import_module(module), name)
    page = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert [name for name in zoo.__all__ if f"`{getattr(zoo, name).__name__}" not in page] == []


def test_reading_a_config_file_needs_no_torch():
    code = "import sys, sb3_axiom.compat; from sb3_axiom.zoo import find_block, tidy; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
