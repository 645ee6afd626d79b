import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_axiom.engines.fused.matmul import NO_BIAS, NO_FLOOR, matmul

SIZES = st.integers(1, 70) | st.sampled_from([256, 257, 530])
LAYOUTS = st.sampled_from(["rows", "columns", "strided"])


def matrix(rng, rows, columns, layout):
    values = rng.standard_normal((rows, 2 * columns), np.float32)[:, ::2]
    return {"rows": np.ascontiguousarray, "columns": np.asfortranarray, "strided": np.asarray}[layout](values)


@settings(max_examples=200)
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.booleans(), st.booleans())
def test_it_equals_numpy_and_writes_nowhere_else(rows, depth, columns, left, right, has_bias, relu):
    rng = np.random.default_rng(0)
    a, b, bias = (
        matrix(rng, rows, depth, left),
        matrix(rng, depth, columns, right),
        rng.standard_normal(columns, np.float32),
    )
    frame = np.full((rows + 2, columns + 40), 7, np.float32)
    out = frame[1:-1, 3 : 3 + columns]
    matmul(a, b, bias if has_bias else NO_BIAS, 0.0 if relu else NO_FLOOR, out)
    expected = a.astype(float) @ b + has_bias * bias
    np.testing.assert_allclose(out, np.maximum(expected, 0) if relu else expected, atol=2e-4)
    out[:] = 7
    assert (frame == 7).all()


def test_nan_passes_through_the_relu():
    out = np.zeros((1, 1), np.float32)
    matmul(np.full((1, 1), np.nan, np.float32), np.ones((1, 1), np.float32), NO_BIAS, 0.0, out)
    assert np.isnan(out).all()
