"""A program written against the release goes on working: its defaults, hooks and flags."""

import json

import pytest

import sb3_axiom
from sb3_axiom import registry
from sb3_axiom.cli import build_parser
from sb3_axiom.cli.options import FRESH_SEED
from tests.released import interface
from tests.released.cases import ALGORITHMS, FOLDER

RELEASED = json.loads((FOLDER / "interface.json").read_text())
#: The defaults that have moved, each on the evidence in docs/benchmarks.md. A saved model keeps its own.
CONTINUOUS = {
    "learning_rate=0.001": "schedule 0.001 0.0006 0.0002",
    "learning_starts=100": "'auto'",
    "gradient_steps=1": "3",
    "batch_size=256": "128",
    "tau=0.005": "0.02",
}
HORIZON = dict.fromkeys(["gamma=0.99", "n_steps=1", "n_steps=3"], "'auto'")
MOVED = {
    "AxiomTD3": CONTINUOUS,
    "AxiomDDPG": CONTINUOUS,
    "AxiomDQN": {"exploration_fraction=0.1": "0.4", "exploration_final_eps=0.05": "0.01"},
    "AxiomQRDQN": {
        "learning_rate=schedule 0.0005 0.000275 5e-05": "schedule 0.001 0.000525 5e-05",
        "target_update_interval=50": "150",
        "exploration_fraction=0.1": "0.4",
        "exploration_final_eps=0.05": "0.01",
        "noisy=True": "False",
        "kappa=1.0": "0.01",
    },
}


def as_moved(name, parameters):
    moved = HORIZON | MOVED.get(name, {})
    return [f"{old.partition('=')[0]}={moved[old]}" if old in moved else old for old in parameters]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_keeps_its_defaults(name):
    cls, released = getattr(sb3_axiom, name), RELEASED["algorithms"][name]
    assert set(as_moved(name, released["defaults"])) - set(interface.defaults(cls)) == set()


@pytest.mark.parametrize("name", RELEASED["hooks"])
def test_a_hook_keeps_its_arguments(name):
    spec = getattr(registry.plugin_manager().hook, name).spec
    assert set(RELEASED["hooks"][name]) <= set(spec.argnames)
    assert spec.opts["firstresult"] == (name == "axiom_load_transitions")


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags(name):
    released, today = RELEASED["commands"][name], interface.commands(build_parser())[name]
    for flag, old in released.items():
        new = today[flag]
        is_fresh = name in ("evaluate", "enjoy") and flag == "--seed"  # 0 replayed the episodes of demonstrations.
        assert new["default"] == (str(FRESH_SEED) if is_fresh else old["default"]), flag
        assert new["nargs"] in {None: (None, "?", "+", "*"), "+": ("+", "*")}.get(old["nargs"], [old["nargs"]]), flag
        assert new["choices"] is None or set(old["choices"] or [None]) <= set(new["choices"]), flag
    assert all(released.get(flag, {}).get("required") for flag, new in today.items() if new["required"])
