"""Inputs and hidden layers."""

import numpy as np

from sb3_axiom.jit import vector_kernel

Array = np.ndarray
ZERO, ONE = np.float32(0), np.float32(1)


@vector_kernel
def affine(x: Array, shift: Array, scale: Array, limit: float, start: int, out: Array) -> None:
    """Into the columns from ``start`` on."""
    for i in range(len(x)):
        row = out[i, start:]
        for j in range(x.shape[1]):
            row[j] = min(max((x[i, j] - shift[j]) * scale[j], -limit), limit)


@vector_kernel
def one_hot(x: Array, lows: Array, offsets: Array, out: Array) -> None:
    """Entry j into the columns from ``offsets[j]`` to ``offsets[j + 1]``."""
    for i in range(len(x)):
        out[i, offsets[0] : offsets[-1]] = 0
        for j in range(x.shape[1]):
            column = offsets[j] + x[i, j] - lows[j]
            if offsets[j] <= column < offsets[j + 1]:
                out[i, column] = 1


@vector_kernel
def dot_rows(x: Array, weight: Array, bias: Array, floor: float, out: Array) -> None:
    """A linear layer with too few rows or outputs to fill the tiles of ``matmul``."""
    for i in range(len(x)):
        for j in range(len(weight)):
            total = bias[j]
            for k in range(x.shape[1]):
                total += x[i, k] * weight[j, k]
            out[i, j] = floor if total < floor else total


@vector_kernel
def sum_groups(x: Array, out: Array) -> None:
    """Each row of ``out`` is the sum of as many adjacent rows of ``x``."""
    size = len(x) // len(out)
    out[:] = 0
    for i in range(len(out)):
        for row in range(i * size, (i + 1) * size):
            for j in range(x.shape[1]):
                out[i, j] += x[row, j]


@vector_kernel
def repeat_rows(x: Array, out: Array) -> None:
    size = len(out) // len(x)
    for i in range(len(x)):
        for row in range(i * size, (i + 1) * size):
            for j in range(x.shape[1]):
                out[row, j] = x[i, j]


@vector_kernel
def rectify(sign: Array, x: Array, slope: float, out: Array) -> None:
    """``x`` where ``sign`` is positive and ``slope * x`` elsewhere: a leaky ReLU, and its backward pass too."""
    signs, values, results = sign.reshape(-1), x.reshape(-1), out.reshape(-1)
    for i in range(len(values)):
        results[i] = values[i] * (ONE if signs[i] > 0 else slope)


@vector_kernel
def relu_backward(y: Array, dy: Array) -> None:
    """In place."""
    outputs, gradients = y.reshape(-1), dy.reshape(-1)
    for i in range(len(outputs)):
        gradients[i] = gradients[i] * (ONE if outputs[i] > 0 else ZERO)


@vector_kernel
def tanh_backward(y: Array, dy: Array, dx: Array) -> None:
    for i in range(len(y)):
        for j in range(y.shape[1]):
            dx[i, j] = dy[i, j] * (ONE - y[i, j] * y[i, j])


@vector_kernel
def drop(x: Array, keep: Array, start: int, out: Array) -> None:
    """Dropout with the masks in ``keep``'s columns from ``start`` on, and its backward pass too."""
    for i in range(len(x)):
        mask = keep[i // (len(x) // len(keep)), start:]
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * mask[j]


@vector_kernel
def layer_norm(x: Array, gain: Array, bias: Array, eps: float, normed: Array, scales: Array, out: Array) -> None:
    width = np.float32(x.shape[1])
    for i in range(len(x)):
        mean = variance = ZERO
        for j in range(x.shape[1]):
            mean += x[i, j]
        mean /= width
        for j in range(x.shape[1]):
            variance += (x[i, j] - mean) * (x[i, j] - mean)
        scale = scales[i] = ONE / np.sqrt(variance / width + eps)
        for j in range(x.shape[1]):
            normed[i, j] = (x[i, j] - mean) * scale
        for j in range(x.shape[1]):
            out[i, j] = normed[i, j] * gain[j] + bias[j]


@vector_kernel
def layer_norm_backward(dy: Array, gain: Array, normed: Array, scales: Array, dgain: Array, dx: Array) -> None:
    width = np.float32(dy.shape[1])
    dgain[:] = 0
    for i in range(len(dy)):
        mean = along = ZERO
        for j in range(dy.shape[1]):
            mean += dy[i, j] * gain[j]
            along += dy[i, j] * gain[j] * normed[i, j]
        for j in range(dy.shape[1]):
            dgain[j] += dy[i, j] * normed[i, j]
        mean, along, scale = mean / width, along / width, scales[i]
        for j in range(dy.shape[1]):
            dx[i, j] = (dy[i, j] * gain[j] - mean - normed[i, j] * along) * scale


@vector_kernel
def add_noise(mean: Array, sigma: Array, noise_out: Array, noise_in: Array, out: Array) -> None:
    for i in range(len(mean)):
        factor = noise_out[i]
        for j in range(mean.shape[1]):
            out[i, j] = mean[i, j] + sigma[i, j] * (factor * noise_in[j])


@vector_kernel
def add_noise_backward(dy: Array, noise_out: Array, noise_in: Array, dmean: Array, dsigma: Array) -> None:
    for i in range(len(dy)):
        factor = noise_out[i]
        for j in range(dy.shape[1]):
            dmean[i, j] = dy[i, j]
            dsigma[i, j] = dy[i, j] * (factor * noise_in[j])


@vector_kernel
def components(features: Array, columns: Array, embedding: Array, out: Array) -> None:
    n_components, n_own = columns.shape
    for i in range(len(features)):
        for k in range(n_components):
            row = i * n_components + k
            for j in range(n_own):
                out[row, j] = features[i, columns[k, j]]
            for j in range(embedding.shape[1]):
                out[row, n_own + j] = embedding[k, j]


@vector_kernel
def components_backward(dy: Array, dembedding: Array) -> None:
    n_components, width = dembedding.shape
    dembedding[:] = 0
    for start in range(0, len(dy), n_components):
        for k in range(n_components):
            for j in range(width):
                dembedding[k, j] += dy[start + k, dy.shape[1] - width + j]


@vector_kernel
def join_parameters(features: Array, parameters: Array, ownership: Array, owners: Array, out: Array) -> None:
    """A critic's inputs: for each entry of ``owners``, a sample's features and the parameters that the entry owns."""
    n_features, n_passes = features.shape[1], len(out) // len(features)
    for row in range(len(out)):
        i = row // n_passes
        for j in range(n_features):
            out[row, j] = features[i, j]
        for j in range(parameters.shape[1]):
            out[row, n_features + j] = parameters[i, j] * ownership[owners[row, 0], j]


@vector_kernel
def join_parameters_backward(dy: Array, ownership: Array, owners: Array, dparameters: Array) -> None:
    n_features, n_passes = dy.shape[1] - dparameters.shape[1], len(dy) // len(dparameters)
    dparameters[:] = 0
    for row in range(len(dy)):
        for j in range(dparameters.shape[1]):
            dparameters[row // n_passes, j] += dy[row, n_features + j] * ownership[owners[row, 0], j]
