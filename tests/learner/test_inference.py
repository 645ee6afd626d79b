"""``predict`` and ``q_values`` run on the engine. The policy's own calls, through torch, give the right answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th

from sb3_axiom import AxiomDQN, AxiomSAC, AxiomTD3
from sb3_axiom.engines.fused import FusedEngine
from tests.envs import ALGORITHMS, small, weights

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


@pytest.fixture
def compiled(monkeypatch):
    """For each program that is compiled, the names of its results."""
    names, compile_ = [], FusedEngine.compile
    monkeypatch.setattr(FusedEngine, "compile", lambda self, x: names.append(set(x.results)) or compile_(self, x))
    return names


def encoded(model, actions):
    return model.policy.action_codec.encode(model.policy.action_codec.split(actions))


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_a_loaded_model_predicts_as_torch_does_and_compiles_no_update(cls, compiled, tmp_path):
    small(cls, engine="torch").learn(30).save(tmp_path / "model")
    model = cls.load(tmp_path / "model", engine="auto")
    expected = encoded(model, model.policy.predict(OBSERVATIONS, deterministic=True)[0])
    singles = [model.predict(x, deterministic=True)[0] for x in OBSERVATIONS]
    for actions in (singles, model.predict(OBSERVATIONS, deterministic=True)[0]):
        np.testing.assert_allclose(encoded(model, actions), expected, atol=1e-5)
    np.testing.assert_equal(model.predict(OBSERVATIONS[0], deterministic=True)[0], singles[0])
    assert compiled == [{"rows"}] * 2


@pytest.mark.parametrize("cls, options", [(AxiomDQN, {"noisy": True}), (AxiomSAC, {"memory": True, "max_change": 0.3})])
def test_exploring_and_remembering_agree_with_the_torch_engine(cls, options):
    runs = []
    for engine in ("auto", "torch"):
        model, state, actions = small(cls, engine=engine, **options), None, []
        model.exploration_rate = 0.3
        for observation in OBSERVATIONS:
            action, state = model.predict(observation, state)
            actions.append(action)
        runs.append(actions)
    np.testing.assert_allclose(*runs, atol=1e-4)


def test_it_follows_new_weights_hooks_and_modes():
    model, seen = small(AxiomDQN), []

    def check():
        for _ in range(4):
            np.testing.assert_allclose(
                model.q_values(OBSERVATIONS), model.q_net(th.tensor(OBSERVATIONS)).detach(), atol=1e-5
            )

    with th.inference_mode():
        check()
    model.learn(30)
    check()
    model.q_net.q_net[0] = th.nn.Linear(3, 16)
    check()
    model.q_net.q_net[0].register_forward_hook(lambda module, inputs, output: seen.append(1) or 2 * output)
    check()
    assert len(seen) == 8


def test_batches_of_ever_new_sizes_leave_single_observations_on_the_engine(compiled):
    model = small(AxiomDQN)
    expected = model.q_net(th.tensor(OBSERVATIONS)).detach()
    for size in range(2, 21):
        np.testing.assert_allclose(model.q_values(OBSERVATIONS[:size]), expected[:size], atol=1e-5)
    assert (n_programs := len(compiled)) < 15
    model.q_values(OBSERVATIONS[0])
    assert len(compiled) == n_programs + 1


def test_threads_get_their_own_answers_and_change_no_run():
    model = small(AxiomTD3)
    expected = model.policy.predict(OBSERVATIONS)[0]
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda x: model.predict(x)[0], np.tile(OBSERVATIONS, (20, 1))))
        np.testing.assert_allclose(actions, np.tile(expected, (20, 1)), atol=1e-5)
        learning = pool.submit(model.learn, 150)
        while not learning.done():
            assert all(map(model.action_space.contains, model.predict(OBSERVATIONS)[0]))
    np.testing.assert_array_equal(weights(learning.result()), weights(small(AxiomTD3).learn(150)))
