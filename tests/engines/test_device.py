import numpy as np
import pytest
import torch as th

from sb3_axiom.engines.device import DeviceEngine, GraphedEngine
from tests.envs import ALGORITHMS, small, weights

needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("error:the update could not be captured")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("cls", ALGORITHMS)
def test_the_engines_for_a_gpu_change_nothing(cls, device, monkeypatch):
    """On a CPU nothing is captured, which leaves the decisions on the device and the static inputs to test."""
    results = []
    for engine in (None, DeviceEngine, GraphedEngine):
        if engine:
            monkeypatch.setattr(
                "sb3_axiom.engines.selection._make_engine", lambda learner, _, engine=engine: engine(learner)
            )
        options = {"per": True, "learning_rate": lambda remaining: 1e-3 * remaining, "max_grad_norm": 0.5}
        options |= {"policy_kwargs": {"dropout": 0.1}} | ({"dueling": False} if "dueling" in cls.defaults() else {})
        model = small(cls, engine="torch", device=device if engine else "cpu", **options).learn(40)
        results.append(weights(model))
        model.replay_buffer.experience.storage.rewards[:] = np.nan
        for _ in range(2):
            with pytest.raises(FloatingPointError, match="the critic's loss is nan"):
                model.train(1)
            model._n_updates += 1  # The actor is due every other time.
        np.testing.assert_array_equal(weights(model), results[-1])
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-5 if device == "cpu" else 1e-3)
