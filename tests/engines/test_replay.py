"""A recording, replayed as native code on other inputs, gives what torch gives."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from sb3_axiom.engines.fused.fuse import optimized
from sb3_axiom.engines.fused.lower import lowered
from sb3_axiom.engines.fused.program import Program, plan_memory
from sb3_axiom.engines.fused.threads import ThreadPool
from sb3_axiom.engines.record import Recording, TensorRef, map_tensors
from tests.engines import fuzz

SPECIAL = th.tensor([np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0])


def captured(function, inputs):
    recording = Recording()
    recording.run(lambda: function(*inputs), [])
    assert recording.obstacle is None
    return Program(optimized(lowered(recording)), ThreadPool(1)), map_tensors(TensorRef.tensor, recording.results)


def check(function, inputs, fresh, **tolerance):
    """The inputs are compared too, since a function may change them."""
    program, results = captured(function, inputs)
    with th.no_grad():
        for tensor, values in zip(inputs, fresh, strict=True):
            tensor.copy_(values)
    program()
    expected = function(*fresh)
    th.testing.assert_close([*results, *inputs], [*expected, *fresh], equal_nan=True, **tolerance)
    return program


@settings(max_examples=100)
@given(st.integers(0, 10**6))
def test_a_random_program_gives_what_torch_gives(seed):
    rng, generator = random.Random(seed), th.Generator().manual_seed(seed)
    shapes = [[rng.choice([1, 2, 3, 7, 8, 19, 37]) for _ in range(rng.randint(1, 3))] for _ in range(2)]

    def draw(shape, share=rng.choice([0, 0.02, 0.3])):  # noqa: B008
        special = SPECIAL[th.randint(len(SPECIAL), shape, generator=generator)]
        ordinary = th.randint(-8, 9, shape, generator=generator) / 2
        return th.where(th.rand(shape, generator=generator) < share, special, ordinary)

    def function(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(8):
            result = rng.choice(fuzz.EXACT)(rng, rng.choice(values[-2:]), rng.choice(values))
            values += [result] if result.dim() > 0 and result.numel() < 10**5 else []
        return [values[-1], rng.choice(values)]

    check(function, list(map(draw, shapes)), list(map(draw, shapes)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("seed", range(60))
def test_the_engines_agree_on_a_random_loss_that_changes_in_mid_run(seed):
    fuzz.check(seed)


@pytest.mark.parametrize("flags", [[], pytest.param(["--full"], marks=pytest.mark.slow)], ids=["lowered", "all"])
def test_operators_give_what_torch_gives_on_its_own_samples(flags):
    command = [sys.executable, "-m", "tests.engines.opinfo", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def each_layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], x[0], x[1]) + F.layer_norm(x, x.shape)


SMOOTH = {
    "activations": [F.silu, F.gelu, F.elu, F.mish, F.leaky_relu, F.softplus, F.hardtanh, th.tanh, th.sigmoid, th.relu],
    "functions": [
        th.exp,
        th.expm1,
        th.erf,
        th.square,
        *(lambda x, f=f: f(x.abs() + 0.1) for f in (th.log, th.log1p, th.sqrt, th.rsqrt, th.reciprocal)),
    ],
    "losses": [
        lambda x, f=f: f(x, x.detach().T.reshape(x.shape), reduction="none")
        for f in (F.mse_loss, F.smooth_l1_loss, F.huber_loss)
    ],
    "convolutions": [
        lambda x: F.conv2d(x[:, :42].reshape(1, 3, 11, 14), x[:4, :18].reshape(4, 3, 3, 2), x[0, :4]),
        lambda x: F.conv2d(
            x[:10, :42].reshape(2, 6, 7, 5).permute(0, 3, 1, 2), x[:3, :20].reshape(3, 5, 2, 2), None, (2, 3), (1, 2)
        ),
    ],
    "rows": [
        *(
            lambda x: x.softmax(1),
            lambda x: x.log_softmax(0),
            lambda x: x.logsumexp(1),
            lambda x: x.mean(0),
            each_layer_norm,
        ),
        *(lambda x: x.norm(dim=1), lambda x: x.max(1).values, lambda x: x[1:, 2], lambda x: x.repeat(2, 1, 3)),
        *(
            lambda x: th.stack([x, -x], 1),
            lambda x: th.lerp(x, x[0], x[1].sigmoid()),
            lambda x: F.linear(x, x, x[:, 0]),
        ),
    ],
}


@pytest.mark.parametrize("kind", SMOOTH)
def test_what_networks_are_made_of_needs_no_call_of_torch_forward_or_backward(kind):
    def function(x):
        values = [each(x) for each in SMOOTH[kind]]
        slopes = [th.autograd.grad((y * th.arange(y.numel()).view_as(y)).mean(), x)[0] for y in values]
        return [y.detach() for y in values] + slopes

    th.manual_seed(0)
    inputs = [[(3 * th.randn(11, 43)).requires_grad_()] for _ in range(2)]
    assert check(function, *inputs, rtol=1e-4, atol=2e-4).is_native


@pytest.mark.parametrize("function", [th.exp, th.expm1, th.log, th.log1p, th.tanh, th.sigmoid, th.erf])
def test_the_vector_functions_hold_over_all_of_float32(function):
    sizes = th.cat([th.logspace(-44, 38.5, 4000), th.linspace(0, 110, 4000)])
    values = th.cat([sizes, -sizes, SPECIAL])
    tolerance = {th.erf: 6e-7, th.exp: 2e-45, th.sigmoid: 1e-38}.get(function, 3e-45)
    check(lambda x: [function(x)], [th.zeros_like(values)], [values], rtol=5e-7, atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.gather(1, index),
        lambda x, index: x.scatter_(1, index, 5.0),
        lambda x, index: x.scatter_add_(1, index, x.clone()),
        lambda x, index: x[index],
        lambda x, index: x.index_select(1, index[0]),
    ],
)
@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_an_index_out_of_range_raises_and_writes_nothing_outside(function, bad):
    frame, index = th.zeros(6, 12), th.zeros(4, 2, dtype=th.int64)
    program, _ = captured(lambda *inputs: [function(*inputs)], [frame[1:5, 4:8], index])
    index[0, 1] = bad
    with pytest.raises(IndexError, match="out of range"):
        program()
    frame[1:5, 4:8] = 0
    assert not frame.any()


def test_memory_follows_what_is_live():
    def chain(x):
        for _ in range(30):
            x = x @ x
        return [x]

    recording = Recording()
    recording.run(chain, [th.eye(16)])
    assert set(plan_memory(optimized(lowered(recording))).values()) == {0, 16 * 16 * 4}


@pytest.mark.parametrize(("n_inputs", "width"), [(5, 32), (300, 272)])
def test_a_product_does_the_relu_after_it_in_both_passes(n_inputs, width):
    def function(x, first, second):
        hidden = (x @ first).relu()
        return [(hidden @ second).relu(), th.ops.aten.threshold_backward(hidden @ second.T, hidden, 0)]

    th.manual_seed(0)
    inputs, fresh = (
        [th.randn(11, n_inputs), th.randn(n_inputs, width) / 9, th.randn(width, width) / 9] for _ in range(2)
    )
    fresh[0][3, 0] = np.nan
    (stretch,) = check(function, inputs, fresh, rtol=1e-4, atol=1e-4)._parts
    assert [call.kernel.__name__ in ("matmul", "look_up") for call in stretch.calls] == [True] * 3
