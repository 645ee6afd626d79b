"""Differentiable operations: each emits its forward kernel, and says how to emit its backward one.

A bias is a column, ``[outputs, 1]``, so that whatever is done to a weight's rows can be done to it as well.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_axiom.engines.fused.graph import Graph, Node, zeros
from sb3_axiom.engines.fused.kernels import layers, values
from sb3_axiom.engines.fused.matmul import NO_BIAS, NO_FLOOR, matmul

Array = np.ndarray


def _linear_map(graph: Graph, x: Node, shape: tuple[int, ...], forward: Any, transpose: Any, *constants: Any) -> Node:
    """``forward(x, *constants, y)``, whose backward pass is ``transpose(dy, *constants, dx)``."""

    def backward(dy: Array) -> None:
        with graph.gradient(x) as dx:
            graph.emit(transpose, dy, *constants, dx)

    y = graph.output(shape, [x], backward)
    graph.emit(forward, x.value, *constants, y.value)
    return y


def _pass_on(graph: Graph, dy: Array, node: Node) -> None:
    with graph.gradient(node) as part:
        graph.emit(np.copyto, part, dy.reshape(part.shape))


def linear(graph: Graph, x: Node, weight: Node, bias: Node, relu: bool = False) -> Node:
    def backward(dy: Array) -> None:
        if relu:
            graph.emit(layers.relu_backward, y.value, dy)
        if weight.grad is not None:
            with graph.gradient(weight) as dweight, graph.gradient(bias) as dbias:
                graph.emit(matmul, dy.T, x.value, NO_BIAS, NO_FLOOR, dweight)
                graph.emit(layers.sum_groups, dy, dbias.reshape(1, -1))
        if x.grad is not None:
            with graph.gradient(x) as dx:
                graph.emit(matmul, dy, weight.value, NO_BIAS, NO_FLOOR, dx)

    y = graph.output((len(x.value), len(weight.value)), [x, weight], backward)
    floor = np.float32(0) if relu else NO_FLOOR
    if min(y.value.shape) <= 2 and x.value.shape[1] >= 32:
        graph.emit(layers.dot_rows, x.value, weight.value, bias.value.ravel(), floor, y.value)
    else:
        graph.emit(matmul, x.value, weight.value.T, bias.value.ravel(), floor, y.value)
    return y


def leaky_relu(graph: Graph, x: Node, slope: float) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(x) as dx:
            graph.emit(layers.rectify, x.value, dy, np.float32(slope), dx)

    y = graph.output(x.value.shape, [x], backward)
    graph.emit(layers.rectify, x.value, x.value, np.float32(slope), y.value)
    return y


def tanh(graph: Graph, x: Node) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(x) as dx:
            graph.emit(layers.tanh_backward, y.value, dy, dx)

    y = graph.output(x.value.shape, [x], backward)
    graph.emit(np.tanh, x.value, y.value)  # NumPy's is vectorised, and numba's is not.
    return y


def layer_norm(graph: Graph, x: Node, gain: Node, bias: Node, eps: float) -> Node:
    normed, scales = zeros(*x.value.shape), zeros(len(x.value))

    def backward(dy: Array) -> None:
        with graph.gradient(x) as dx, graph.gradient(gain) as dgain, graph.gradient(bias) as dbias:
            graph.emit(layers.layer_norm_backward, dy, gain.value.ravel(), normed, scales, dgain.ravel(), dx)
            graph.emit(layers.sum_groups, dy, dbias.reshape(1, -1))

    y = graph.output(x.value.shape, [x, gain], backward)
    graph.emit(
        layers.layer_norm, x.value, gain.value.ravel(), bias.value.ravel(), np.float32(eps), normed, scales, y.value
    )
    return y


def dropout(graph: Graph, x: Node, keep: Array, start: int) -> Node:
    return _linear_map(graph, x, x.value.shape, layers.drop, layers.drop, keep, start)


def add_noise(graph: Graph, mean: Node, sigma: Node, noise_out: Array, noise_in: Array) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(mean) as dmean, graph.gradient(sigma) as dsigma:
            graph.emit(layers.add_noise_backward, dy, noise_out, noise_in, dmean, dsigma)

    y = graph.output(mean.value.shape, [mean], backward)
    graph.emit(layers.add_noise, mean.value, sigma.value, noise_out, noise_in, y.value)
    return y


def components(graph: Graph, features: Node, columns: Array, embedding: Node) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(embedding) as dembedding:
            graph.emit(layers.components_backward, dy, dembedding)

    shape = (len(features.value) * len(columns), columns.shape[1] + embedding.value.shape[1])
    y = graph.output(shape, [embedding], backward)
    graph.emit(layers.components, features.value, columns, embedding.value, y.value)
    return y


def join_parameters(graph: Graph, features: Node, parameters: Node, ownership: Array, owners: Array) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(parameters) as dparameters:
            graph.emit(layers.join_parameters_backward, dy, ownership, owners, dparameters)

    y = graph.output((len(owners), features.value.shape[1] + ownership.shape[1]), [parameters], backward)
    graph.emit(layers.join_parameters, features.value, parameters.value, ownership, owners, y.value)
    return y


def reshape(graph: Graph, x: Node, n_rows: int) -> Node:
    if n_rows == len(x.value):
        return x
    y = graph.output((n_rows, x.value.size // n_rows), [x], lambda dy: _pass_on(graph, dy, x))
    y.value = x.value.reshape(n_rows, -1)
    return y


def sum_groups(graph: Graph, x: Node, n_rows: int) -> Node:
    if n_rows == len(x.value):
        return x
    return _linear_map(graph, x, (n_rows, x.value.shape[1]), layers.sum_groups, layers.repeat_rows)


def add(graph: Graph, x: Node, other: Node) -> Node:
    def backward(dy: Array) -> None:
        _pass_on(graph, dy, x)
        _pass_on(graph, dy, other)

    y = graph.output(x.value.shape, [x, other], backward)
    graph.emit(np.add, x.value, other.value, y.value)
    return y


def add_column(graph: Graph, x: Node, column: Node, factor: float) -> Node:
    def backward(dy: Array) -> None:
        _pass_on(graph, dy, x)
        with graph.gradient(column) as dcolumn:
            graph.emit(values.sum_columns, dy, np.float32(factor), dcolumn)

    y = graph.output(x.value.shape, [x, column], backward)
    graph.emit(values.add_column, x.value, column.value, np.float32(factor), y.value)
    return y


def centre(graph: Graph, weight: Node, offsets: Array) -> Node:
    return _linear_map(graph, weight, weight.value.shape, values.centre, values.centre, offsets)


def average(graph: Graph, weight: Node, n_quantiles: int, tail: int) -> Node:
    if n_quantiles == 1:
        return weight
    shape = (len(weight.value) // n_quantiles, weight.value.shape[1])
    return _linear_map(graph, weight, shape, values.average, values.average_backward, tail)


def pick(graph: Graph, scores: Node, choices: Array, offsets: Array) -> Node:
    return _linear_map(graph, scores, (len(choices), 1), values.pick, values.pick_backward, choices, offsets)


def chosen(graph: Graph, hidden: Node, weight: Node, bias: Node, choices: Array, offsets: Array) -> Node:
    def backward(dy: Array) -> None:
        with graph.gradient(weight) as dweight, graph.gradient(bias) as dbias, graph.gradient(hidden) as dhidden:
            graph.emit(
                values.chosen_backward, dy, hidden.value, weight.value, choices, offsets, dweight, dbias, dhidden
            )

    y = graph.output((len(choices), len(weight.value) // offsets[-1]), [hidden, weight], backward)
    graph.emit(values.chosen, hidden.value, weight.value, bias.value, choices, offsets, y.value)
    return y


def greedy(graph: Graph, scores: Node, legal: Array, offsets: Array) -> Array:
    choices = np.zeros((len(legal), len(offsets) - 1), np.int64)
    graph.emit(values.greedy, scores.value, legal, offsets, choices)
    return choices


def loss(graph: Graph, kernel: Callable[..., None], x: Node, *arguments: Any) -> None:
    """``kernel(x, *arguments, dx)``: a term of the loss, which gives its own gradient."""
    with graph.gradient(x) as dx:
        graph.emit(kernel, x.value, *arguments, dx)
