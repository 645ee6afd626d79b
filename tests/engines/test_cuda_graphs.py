import numpy as np
import pytest
import torch as th

from sb3_axiom.engines.autograd import TorchEngine
from sb3_axiom.engines.cuda_graphs import GraphedEngine
from tests.envs import ALGORITHMS, small, weights

needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("error:the update could not be captured")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("cls", ALGORITHMS)
def test_static_inputs_and_graphs_change_nothing(cls, device, monkeypatch):
    """On a CPU nothing is captured, which leaves the static inputs to test."""
    results = []
    for engine in (TorchEngine, GraphedEngine):
        monkeypatch.setattr(
            "sb3_axiom.engines.selection._make_engine", lambda learner, name, engine=engine: engine(learner)
        )
        options = {"per": True, "learning_rate": lambda remaining: 1e-3 * remaining, "policy_kwargs": {"dropout": 0.1}}
        results.append(weights(small(cls, engine="torch", device=device, **options).learn(40)))
    np.testing.assert_allclose(*results, atol=0 if device == "cpu" else 1e-4)
