import gc
import os
import signal

import pytest
import torch as th
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or importing ONNX Runtime reports to its makers.
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", derandomize=True, max_examples=25, database=None, **_UNTIMED)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--record-all", action="store_true", help="give tests marked any_engine the fused engine too")


def pytest_collection_finish():
    """What is imported by now lives to the end, and each full collection would walk it all."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def any_engine(request, monkeypatch):
    """Recording a tiny model takes several times as long as training it. So in a test whose subject is not the engine,
    "auto" means torch; but not for AxiomDQN, where a test runs on several classes.
    """
    cls = getattr(request.node, "callspec", None) and request.node.callspec.params.get("cls")
    is_kept = request.config.getoption("record_all", False) or getattr(cls, "__name__", None) == "AxiomDQN"
    if request.node.get_closest_marker("any_engine") and not is_kept:
        from sb3_axiom.engines.selection import make_engine

        def make(function, device, asked, *others):
            return make_engine(function, device, "torch" if asked == "auto" else asked, *others)

        for user in ("updater", "acting"):
            monkeypatch.setattr(f"sb3_axiom.learner.{user}.make_engine", make)


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    th.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell starts a background job with Ctrl-C ignored, and the tests that send it would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
