import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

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
    crowded = sparse.copy()
    crowded[0], dense[0, 0] = 1, odd_weight
    if is_left:  # A layer's output, and then its weights' gradient.
        bias, outs = rng.standard_normal(columns, np.float32), np.empty((3, rows + 1, columns), np.float32)
        assert look_up(sparse, dense, bias, outs[2]) == (odd_weight == 0 and 4 in dense.strides)
        for inputs, out in zip((sparse, crowded), outs, strict=False):
            matmul(inputs, dense, bias, out[:0], out)
        np.testing.assert_array_equal(outs[0, 1:], outs[1, 1:])
    else:
        errors, outs = matrix(rng, rows + 1, columns, layout), np.empty((2, columns, depth), np.float32)
        errors[0] = 0
        for inputs, out in zip((sparse, crowded), outs, strict=True):
            matmul(errors.T, inputs, np.empty(0, np.float32), out[:0], out)
        np.testing.assert_array_equal(*outs)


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
