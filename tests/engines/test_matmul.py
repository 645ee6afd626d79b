import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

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
    matmul(a, b, bias if has_bias else bias[:0], out)
    expected = a.astype(float) @ b + has_bias * bias
    np.testing.assert_allclose(out, expected, atol=2e-4)
    out[:] = 7
    assert (frame == 7).all()
