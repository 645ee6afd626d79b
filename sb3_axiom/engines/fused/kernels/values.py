"""The last layer of a Q-network, whose row ``i * actions + a`` is quantile i of action a.

Branch k has the actions from ``offsets[k]`` to ``offsets[k + 1]``.
"""

import numpy as np

from sb3_axiom.engines.fused.matmul import NO_FLOOR, matmul
from sb3_axiom.jit import vector_kernel

Array = np.ndarray


@vector_kernel
def centre(weight: Array, offsets: Array, out: Array) -> None:
    """Take each branch's mean row from its rows, so that the layer gives ``A − mean(A)``. It is its own backward pass."""
    mean = np.empty(weight.shape[1], np.float32)
    for base in range(0, len(weight), offsets[-1]):
        for k in range(len(offsets) - 1):
            first, end = base + offsets[k], base + offsets[k + 1]
            share = np.float32(1 / (end - first))
            mean[:] = 0
            for row in range(first, end):
                for j in range(len(mean)):
                    mean[j] += share * weight[row, j]
            for row in range(first, end):
                for j in range(len(mean)):
                    out[row, j] = weight[row, j] - mean[j]


@vector_kernel
def average(weight: Array, tail: int, out: Array) -> None:
    """Each action's mean row over the first ``tail`` quantiles."""
    rows, total, share = weight.reshape(-1, out.size), out.reshape(-1), np.float32(1 / tail)
    total[:] = 0
    for i in range(tail):
        for j in range(len(total)):
            total[j] += share * rows[i, j]


@vector_kernel
def average_backward(dy: Array, tail: int, dweight: Array) -> None:
    rows, total = dweight.reshape(-1, dy.size), dy.reshape(-1)
    for i in range(len(rows)):
        share = np.float32((i < tail) / tail)
        for j in range(len(total)):
            rows[i, j] = share * total[j]


@vector_kernel
def add_column(x: Array, column: Array, factor: float, out: Array) -> None:
    for i in range(len(x)):
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] + factor * column[i, 0]


@vector_kernel
def sum_columns(x: Array, factor: float, out: Array) -> None:
    for i in range(len(x)):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
        out[i, 0] = factor * total


@vector_kernel
def greedy(scores: Array, legal: Array, offsets: Array, choices: Array) -> None:
    for i in range(len(scores)):
        for k in range(len(offsets) - 1):
            best, best_score = offsets[k], -np.inf
            for a in range(offsets[k], offsets[k + 1]):
                if legal[i, a] and scores[i, a] > best_score:
                    best, best_score = a, scores[i, a]
            choices[i, k] = best - offsets[k]


@vector_kernel
def pick(scores: Array, choices: Array, offsets: Array, out: Array) -> None:
    """The sum over branches of the chosen scores."""
    for i in range(len(scores)):
        total = np.float32(0)
        for k in range(choices.shape[1]):
            total += scores[i, offsets[k] + choices[i, k]]
        out[i, 0] = total


@vector_kernel
def pick_backward(dy: Array, choices: Array, offsets: Array, dscores: Array) -> None:
    dscores[:] = 0
    for i in range(len(dy)):
        for k in range(choices.shape[1]):
            dscores[i, offsets[k] + choices[i, k]] = dy[i, 0]


@vector_kernel
def _rows_that_chose(choices: Array, branch: int, action: int, rows: Array) -> Array:
    count = 0
    for i in range(len(choices)):
        rows[count] = i
        count += choices[i, branch] == action
    return rows[:count]


@vector_kernel
def _gather(x: Array, rows: Array, out: Array) -> Array:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(x.shape[1]):
            out[i, j] = x[row, j]
    return out[: len(rows)]


@vector_kernel
def _scatter_add(x: Array, rows: Array, out: Array) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(x.shape[1]):
            out[row, j] += x[i, j]


@vector_kernel
def chosen(hidden: Array, weight: Array, bias: Array, choices: Array, offsets: Array, out: Array) -> None:
    """The sum over branches of the chosen actions' quantiles: one product for each action, on the rows that took it."""
    n_actions, spare = offsets[-1], np.empty(len(hidden), np.int64)
    inputs, outputs, own_bias = np.empty_like(hidden), np.empty_like(out), np.empty(out.shape[1], np.float32)
    out[:] = 0
    for k in range(len(offsets) - 1):
        for a in range(offsets[k], offsets[k + 1]):
            rows = _rows_that_chose(choices, k, a - offsets[k], spare)
            if len(rows):
                for i in range(len(own_bias)):
                    own_bias[i] = bias[i * n_actions + a, 0]
                matmul(_gather(hidden, rows, inputs), weight[a::n_actions].T, own_bias, NO_FLOOR, outputs)
                _scatter_add(outputs, rows, out)


@vector_kernel
def chosen_backward(
    dy: Array,
    hidden: Array,
    weight: Array,
    choices: Array,
    offsets: Array,
    dweight: Array,
    dbias: Array,
    dhidden: Array,
) -> None:
    n_actions, spare = offsets[-1], np.empty(len(hidden), np.int64)
    inputs, outputs, totals = np.empty_like(hidden), np.empty_like(dy), np.empty(dy.shape[1], np.float32)
    dhidden[:] = 0
    for k in range(len(offsets) - 1):
        for a in range(offsets[k], offsets[k + 1]):
            rows = _rows_that_chose(choices, k, a - offsets[k], spare)
            own = _gather(dy, rows, outputs)
            totals[:] = 0
            for row in range(len(rows)):
                for i in range(len(totals)):
                    totals[i] += own[row, i]
            for i in range(len(totals)):
                dbias[i * n_actions + a, 0] = totals[i]
            if len(rows):
                matmul(own.T, _gather(hidden, rows, inputs), totals[:0], NO_FLOOR, dweight[a::n_actions])
                matmul(own, weight[a::n_actions], totals[:0], NO_FLOOR, inputs)
                _scatter_add(inputs, rows, dhidden)
            else:
                dweight[a::n_actions] = 0
