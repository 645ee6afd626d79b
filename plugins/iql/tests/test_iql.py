import ast
import inspect

import axiom_iql
import numpy as np
import pytest
import torch as th
from axiom_iql import IQL
from gymnasium import spaces
from scipy.special import log_softmax
from scipy.stats import norm

from sb3_axiom import Transitions, export_onnx, load_safetensors, save_safetensors
from sb3_axiom.cli import main
from sb3_axiom.runtime import OnnxPolicy

STATES = spaces.Box(-1, 1, (1,), np.float32)
DISCRETE, CONTINUOUS = spaces.Discrete(3), spaces.Box(-2, 2, (1,), np.float32)
PROBES = np.float32([[-0.6], [0.6]])


def logged(space, **options):
    """One-step episodes of a random operator. The best action is 0 or 2 by the state's sign, or the state itself."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (2000, 1)).astype(np.float32)
    if space is DISCRETE:
        actions = rng.integers(3, size=2000)
        rewards = (actions - 1) * states[:, 0]
    else:
        actions = rng.uniform(-2, 2, (2000, 1)).astype(np.float32)
        rewards = -((actions - states)[:, 0] ** 2)
    model = IQL.from_spaces("MlpPolicy", STATES, space, seed=0, batch_size=64, tau=0.05, **options)
    model.add_transitions(Transitions.from_arrays(states, actions, rewards, states, np.ones(2000, bool)))
    return model


@pytest.mark.parametrize("space", [DISCRETE, CONTINUOUS])
def test_the_losses_are_the_papers(space):
    model = logged(space, expectile=0.8, inverse_temperature=9.0, gamma=0.9).pretrain(20)
    batch = model.replay_buffer.draw(64, np.random.default_rng(0))[0]
    tensors, policy = batch._replace(terminated=0 * batch.terminated).map(th.from_numpy), model.policy
    with th.no_grad():
        q, target_q = (x.of(*tensors[:3]).numpy() for x in (policy.critic, policy.critic_target))
        v, outputs = (
            policy.value(tensors.observations).numpy(),
            policy.actor.preactivations(tensors.observations).numpy(),
        )
        losses = [phase.loss(tensors).total.item() for phase in model.phases()]
    u = target_q.min(axis=1) - v[:, 0]
    if space is DISCRETE:
        log_policy = log_softmax(outputs, axis=1)[range(64), batch.choices[:, 0]]
    else:
        std = np.exp(policy.actor.log_std.item())
        log_policy = norm.logpdf(batch.parameters, np.tanh(outputs), std)[:, 0] + np.log(2 * np.pi) / 2
    expected = [
        np.mean(np.abs(0.8 - (u < 0)) * u**2),
        -np.mean(np.minimum(np.exp(9 * u), 100) * log_policy),
        np.mean(((q - batch.rewards[:, None] - 0.9 * v) ** 2).sum(axis=1)),
    ]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize(("space", "best"), [(DISCRETE, [0, 2]), (CONTINUOUS, PROBES)])
def test_it_finds_the_best_action_in_a_random_log_on_the_fused_engine_and_ships_it(space, best, tmp_path):
    model = logged(space, expectile=0.9, inverse_temperature=10.0, engine="fused").pretrain(1500)
    actions = model.predict(PROBES, deterministic=True)[0]
    np.testing.assert_allclose(actions, best, atol=0.2)
    model.save(tmp_path / "model")
    loaded = IQL.load(tmp_path / "model")
    others = (
        loaded,
        load_safetensors(save_safetensors(model, tmp_path / "x")),
        OnnxPolicy(export_onnx(model, tmp_path / "y")),
    )
    for other in others:
        np.testing.assert_allclose(other.predict(PROBES, deterministic=True)[0], actions, atol=1e-5)
    for ours, theirs in zip(loaded.phases(), model.phases(), strict=True):
        th.testing.assert_close(ours.optimizer.state_dict()["state"], theirs.optimizer.state_dict()["state"])
    assert (loaded.expectile, loaded.active_engine) == (0.9, "fused")


def test_it_trains_from_the_command_line(tmp_path):
    command = [
        "train",
        "--algo",
        "iql",
        "--env",
        "Pendulum-v1",
        "-n",
        "120",
        "-f",
        str(tmp_path),
        "--eval-episodes",
        "1",
    ]
    assert main([*command, "-params", "expectile:0.6"]) == 0
    run = tmp_path / "iql" / "Pendulum-v1_1"
    assert IQL.load(run / "Pendulum-v1.zip").expectile == 0.6
    assert (run / "policy.onnx").exists()


def test_it_uses_no_private_name():
    nodes = ast.walk(ast.parse(inspect.getsource(axiom_iql)))
    names = {getattr(node, field, None) or "" for node in nodes for field in ("attr", "name", "id")}
    assert {name for name in names if name.startswith("_")} == {"_", "__init__"}
