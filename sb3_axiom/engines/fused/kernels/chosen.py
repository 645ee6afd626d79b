"""``networks.chosen``, as one product for each action, on the rows that took it.

Row ``i * actions + a`` of ``weight`` is quantile i of action a.
"""

import numpy as np

from sb3_axiom.engines.fused.kernels.matmul import matmul
from sb3_axiom.native.jit import inner_kernel, typed_kernel

Array = np.ndarray


@typed_kernel("void(f4[:, :], f4[:, :], f4[:, :])")
def _product(a: Array, b: Array, out: Array) -> None:
    matmul(a, b, np.empty(0, np.float32), out[:0], out)


@inner_kernel
def _rows_that_chose(actions: Array, action: int, rows: Array) -> Array:
    count = 0
    for i in range(len(actions)):
        for k in range(actions.shape[1]):
            if actions[i, k] == action:
                rows[count] = i
                count += 1
    return rows[:count]


@inner_kernel
def _gather(x: Array, rows: Array, out: Array) -> Array:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(x.shape[1]):
            out[i, j] = x[row, j]
    return out[: len(rows)]


@inner_kernel
def _scatter_add(x: Array, rows: Array, out: Array) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(x.shape[1]):
            out[row, j] += x[i, j]


@typed_kernel("i8(f4[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1])")
def chosen(hidden: Array, weight: Array, actions: Array, out: Array) -> int:
    n_actions, spare = len(weight) // out.shape[1], np.empty(actions.size, np.int64)
    inputs, outputs = (
        np.empty((actions.size, hidden.shape[1]), np.float32),
        np.empty((actions.size, out.shape[1]), np.float32),
    )
    out[:] = 0
    n_found = 0
    for a in range(n_actions):
        rows = _rows_that_chose(actions, a, spare)
        if len(rows):
            _product(_gather(hidden, rows, inputs), weight[a::n_actions].T, outputs)
            _scatter_add(outputs, rows, out)
            n_found += len(rows)
    return n_found < actions.size


@typed_kernel("void(f4[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1])")
def chosen_backward(hidden: Array, weight: Array, actions: Array, dy: Array, dhidden: Array, dweight: Array) -> None:
    n_actions, spare = len(weight) // dy.shape[1], np.empty(actions.size, np.int64)
    inputs, outputs = (
        np.empty((actions.size, hidden.shape[1]), np.float32),
        np.empty((actions.size, dy.shape[1]), np.float32),
    )
    dhidden[:] = 0
    for a in range(n_actions):
        rows = _rows_that_chose(actions, a, spare)
        if len(rows):
            own = _gather(dy, rows, outputs)
            _product(own.T, _gather(hidden, rows, inputs), dweight[a::n_actions])
            _product(own, weight[a::n_actions], inputs)
            _scatter_add(inputs, rows, dhidden)
        else:
            dweight[a::n_actions] = 0
