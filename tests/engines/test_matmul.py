import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_axiom import compat
from sb3_axiom.engines.fused.kernels import bind_lookup
from sb3_axiom.engines.fused.kernels.lookup import look_up
from sb3_axiom.engines.fused.kernels.matmul import matmul

SIZES = st.integers(1, 70) | st.sampled_from([256, 257, 530])
LAYOUTS = st.sampled_from(["rows", "columns", "strided"])


def matrix(rng, rows, columns, layout):
    values = rng.standard_normal((rows, 2 * columns), np.float32)[:, ::2]
    return {"rows": np.ascontiguousarray, "columns": np.asfortranarray, "strided": np.asarray}[layout](values)


@settings(max_examples=200)
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.booleans())
def test_it_equals_numpy_and_writes_nowhere_else(rows, depth, columns, left, right, has_bias):
    rng = np.random.default_rng(0)
    a, b, bias = (
        matrix(rng, rows, depth, left),
        matrix(rng, depth, columns, right),
        rng.standard_normal(columns, np.float32),
    )
    frame = np.full((rows + 2, columns + 40), 7, np.float32)
    out = frame[1:-1, 3 : 3 + columns]
    matmul(a, b, bias if has_bias else bias[:0], out[:0], out)
    expected = a.astype(float) @ b + has_bias * bias
    np.testing.assert_allclose(out, expected, atol=2e-4)
    out[:] = 7
    assert (frame == 7).all()


@settings(max_examples=40)
@given(SIZES, st.sampled_from([48, 100, 530]), SIZES, LAYOUTS, st.booleans(), st.sampled_from([0.0, np.inf]))
def test_looking_rows_up_gives_the_bits_of_the_whole_product(rows, depth, columns, layout, is_left, odd_weight):
    rng = np.random.default_rng(0)
    sparse, dense = np.zeros((rows + 1, depth), np.float32), matrix(rng, depth, columns, layout)
    sparse[np.arange(rows + 1), rng.integers(depth, size=rows + 1)] = rng.standard_normal(rows + 1)
    dense[0, 0], bias = odd_weight, rng.standard_normal(columns * is_left, np.float32)
    # A layer's output, or its weights' gradient.
    a, b = (sparse, dense) if is_left else (matrix(rng, rows + 1, columns, layout).T, sparse)
    whole, looked_up = np.empty((2, len(a), b.shape[1]), np.float32)
    matmul(a, b, bias, whole[:0], whole)
    gate = looked_up if b.shape[1] % 16 == 0 else looked_up[:0]
    bind_lookup(*map(th.from_numpy, (a, b, bias, gate, looked_up)))()
    np.testing.assert_array_equal(looked_up, np.maximum(whole, 0) if len(gate) else whole)


@pytest.mark.parametrize(("env", "count"), [("CartPole-v1", 0), ("FrozenLake8x8-v1", 3)])
def test_only_the_layer_that_gets_one_hot_inputs_looks_rows_up(env, count):
    model = compat.DQN("MlpPolicy", env, learning_starts=0, device="cpu").learn(20)
    (program,) = model._axiom.updater.engine._programs.values()
    calls = [call for part in program.replay._parts for call in part.calls]
    assert sum(call.kernel is look_up for call in calls) == count


@settings(max_examples=60)
@given(SIZES, st.sampled_from([16, 64, 144]), st.sampled_from([64, 80, 256]), LAYOUTS, LAYOUTS, st.data())
def test_skipping_zeros_gives_the_bits_of_the_whole_product(rows, depth, columns, left, right, data):
    rng = np.random.default_rng(0)
    full, b = matrix(rng, rows, depth, left), matrix(rng, depth, columns, right)
    b[-1, 0] = data.draw(st.sampled_from([1, np.inf, np.nan]))
    mixed, bias = np.repeat(full, 16, axis=0), rng.standard_normal(columns, np.float32)
    full[full < 0.8] = 0
    mixed[::16] = full  # Among rows with no zeros, these are multiplied whole.
    gate = data.draw(st.sampled_from([None, "relu", rng.standard_normal((len(mixed), columns), np.float32)]))
    outs = np.empty((2, len(mixed), columns), np.float32)
    for a, out, step in ((full, outs[0, ::16], 16), (mixed, outs[1], 1)):
        matmul(a, b, bias, out[:0] if gate is None else out if isinstance(gate, str) else gate[::step], out)
    np.testing.assert_array_equal(outs[0, ::16], outs[1, ::16])
    with np.errstate(invalid="ignore"):
        expected = full.astype(float) @ b + bias
    shut = False if gate is None else (expected if isinstance(gate, str) else gate[::16]) <= 0
    np.testing.assert_allclose(outs[0, ::16], np.where(shut, 0, expected), atol=2e-4)
