"""SB3's and sb3-contrib's own tests, with the classes of ``sb3_axiom.compat`` in place of theirs.

    python benchmarks/conformance.py                 # all of them
    python benchmarks/conformance.py -k test_her     # other arguments go to pytest

The tests come from the source distributions of the installed versions, through pip, into a temporary folder. A test counts
if it makes one of our models. Those that SB3 marks as expensive, and leaves out of its own CI, are left out. One
of their files needs ``pip install ale-py``.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

NAMES = ("DQN", "QRDQN", "TD3", "DDPG", "SAC")
#: The tests that fail on purpose, by the name of the difference in docs/from-sb3.md.
DIFFERENCES = {
    "set_env takes another number of envs": ["test_set_env["],
    "CnnPolicy takes a grid of floats": ["test_image_like_input[True"],
    "n-step returns come from our own buffer, for Dict observations too": ["replay.py::test_run[", "dict_obs[None"],
    "optimize_memory_usage loses no step, and so has no warning": ["test_warn_buffer[True"],
    "a seed gives other random numbers": ["test_discrete[env0-QRDQN"],
}

# As a plugin of pytest's, in the process that runs the tests.

_made = []


def pytest_configure():
    import sb3_contrib
    import stable_baselines3
    import torch

    from sb3_axiom import AxiomAlgorithm, compat

    torch.set_num_threads(1)
    for name in NAMES:
        setattr(sb3_contrib if name == "QRDQN" else stable_baselines3, name, getattr(compat, name))
    make = AxiomAlgorithm.__new__
    AxiomAlgorithm.__new__ = lambda cls, *args, **kwargs: _made.append(cls) or make(cls, *args, **kwargs)


def pytest_collection_modifyitems(items):
    """Spare the time of those that cannot count."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    def may_count(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if classes := [x for x in values if isinstance(x, type) and issubclass(x, BaseAlgorithm)]:
            return any(cls.__name__ in NAMES for cls in classes)
        return re.search(rf"\b({'|'.join(NAMES)})\b", inspect.getsource(item.function))

    items[:] = filter(may_count, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if _made and report.when == "call" and not report.skipped:
        with open(os.environ["OUTCOMES"], "a") as file:
            print(json.dumps([item.nodeid, report.passed]), file=file)
    _made.clear()
    return report


def outcomes_of(package, folder, arguments):
    """Whether each test passed."""
    folder.mkdir()
    wanted = [f"{package}=={version(package)}", "--no-deps", "--no-binary", package, "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder, *wanted], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, [x for x in archive if Path(x.name).parts[1:2] == ("tests",)], filter="data")
    results, paths = folder / "outcomes.jsonl", [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    results.touch()
    command = [sys.executable, "-m", "pytest", "-p", "conformance", "-q", "-m", "not expensive", "--disable-warnings"]
    variables = {"OUTCOMES": str(results), "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([*command, *arguments], cwd=next(folder.glob("*/tests")).parent, env=os.environ | variables)
    return {
        f"{package}:{Path(name).name}": passed for name, passed in map(json.loads, results.read_text().splitlines())
    }


def main():
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for package in ("stable_baselines3", "sb3_contrib"):
            outcomes |= outcomes_of(package, Path(folder, package), sys.argv[1:])
    failed = [name for name, passed in outcomes.items() if not passed]
    print(f"{len(outcomes) - len(failed)} of {len(outcomes)} pass, {1 - len(failed) / len(outcomes):.1%}")
    for difference, patterns in DIFFERENCES.items():
        own = [name for name in failed if any(x in name for x in patterns)]
        failed = [name for name in failed if name not in own]
        print(f"{len(own):3} {difference}")
    return "not accounted for:\n" + "\n".join(failed) if failed else 0


if __name__ == "__main__":
    sys.exit(main())
