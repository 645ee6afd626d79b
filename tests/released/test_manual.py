"""The released manual's examples run as they were written."""

import json

import pytest

from tests.released.cases import FOLDER

MANUAL = json.loads((FOLDER / "manual.json").read_text())
QUICK = ("docs/algorithms.md", "docs/from-sb3.md", "docs/plugins.md", "docs/spaces.md")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=() if page in QUICK else pytest.mark.slow) for page in MANUAL]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in MANUAL[page].values():
        exec(compile(example, page, "exec"), namespace)
