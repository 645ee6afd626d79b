"""Operations that are lowered as several simpler ones. Each function takes the operation's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import torch as th
from torch.nn import functional as F

from sb3_axiom.native.jit import CPU_FEATURES

#: The most floats that a convolution's patches have at a time.
PATCHES = 2**19
#: For these, torch's own decomposition is used.
FROM_TORCH = {
    *("silu", "silu_backward", "gelu", "gelu_backward", "elu", "elu_backward", "mish", "mish_backward"),
    *("leaky_relu", "leaky_relu_backward", "softplus", "softplus_backward", "hardtanh", "hardtanh_backward"),
    *(
        "tanh_backward",
        "sigmoid_backward",
        "mse_loss",
        "mse_loss_backward",
        "smooth_l1_loss",
        "smooth_l1_loss_backward",
    ),
    *("huber_loss", "huber_loss_backward", "_softmax", "_softmax_backward_data", "_log_softmax"),
    *("_log_softmax_backward_data", "native_dropout_backward"),
}


def _mean(x: th.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> th.Tensor:
    total = x.sum(dim, keepdim=keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _norm(x: th.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return (x * x).sum(dim, keepdim=keepdim).sqrt() if order == 2 and dtype is None else NotImplemented


def _extreme(reduction: Callable[..., th.Tensor], x: th.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """``max`` or ``min``. Along an axis: the value and its first place, NaN being the most extreme."""
    if not x.dim():
        return NotImplemented
    if dim is None:
        return reduction(x)
    best, size = reduction(x, dim, keepdim=True), x.shape[dim]
    places = th.arange(size, dtype=th.int32).view(size, *[1] * (x.dim() - 1 - dim % x.dim()))
    first = th.where((x == best) | (x != x), places, size).amin(dim, keepdim=keepdim)
    return best.view_as(first), first.long()


def _place_of(reduction: Callable[..., th.Tensor], x: th.Tensor, dim: Any, keepdim: bool) -> Any:
    return NotImplemented if dim is None or not x.dim() else _extreme(reduction, x, dim, keepdim)[1]


def _logsumexp(x: th.Tensor, dim: list[int], keepdim: bool) -> th.Tensor:
    shift = x.amax(dim, keepdim=True)
    shift = shift.masked_fill(shift.abs() == math.inf, 0)
    total = (x - shift).exp().sum(dim, keepdim=keepdim)
    return total.log() + shift.view_as(total)


def _cat(tensors: Sequence[th.Tensor], dim: int = 0) -> Any:
    if len({(tensor.dtype, tensor.dim()) for tensor in tensors}) > 1:
        return NotImplemented
    shape, sizes = list(tensors[0].shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    joined = tensors[0].new_empty(shape)
    for part, tensor in zip(joined.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return joined


def _repeat(x: th.Tensor, repeats: Sequence[int]) -> th.Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    copies = x.new_empty([n for pair in pairs for n in pair]).copy_(x.view([n for size in sizes for n in (1, size)]))
    return copies.view([count * size for count, size in pairs])


def _into_zeros(view: Callable[..., th.Tensor], gradient: th.Tensor, sizes: Sequence[int], *where: Any) -> th.Tensor:
    """The backward pass of a view."""
    zeros = gradient.new_zeros(sizes)
    view(zeros, *where).copy_(gradient)
    return zeros


def _layer_norm(x: th.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _layer_norm_backward(
    dy: th.Tensor, x: th.Tensor, shape: Sequence[int], mean: th.Tensor, scale: th.Tensor, weight: Any, *_: Any
) -> Any:
    axes, normed = list(range(-len(shape), 0)), (x - mean) * scale
    pulled = dy if weight is None else dy * weight
    dx = (pulled - pulled.mean(axes, keepdim=True) - normed * (pulled * normed).mean(axes, keepdim=True)) * scale
    return dx, (dy * normed).reshape(-1, *shape).sum(0), dy.reshape(-1, *shape).sum(0)


def _patches(
    x: th.Tensor, weight: th.Tensor, stride: Sequence[int], padding: Sequence[int]
) -> tuple[th.Tensor, th.Tensor]:
    """The image with its channels last and its padding; and a view of that, ``[batch, y, x, dy, dx, channels]``."""
    image = x.permute(0, 2, 3, 1)
    if any(padding):
        (batch, height, width, channels), (top, left) = image.shape, padding
        inner, image = image, x.new_zeros(batch, height + 2 * top, width + 2 * left, channels)
        image[:, top : top + height, left : left + width] = inner
    return image, image.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1]).permute(
        0, 1, 2, 4, 5, 3
    )


def _images_at_once(x: th.Tensor, weight: th.Tensor, *options: Any) -> int:
    """As many as have their patches in the cache together; or 0, where torch's own kernels are the quicker."""
    stride, padding, dilation, is_transposed, _, groups = options[:6]
    is_plain = x.dim() == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1} and groups == 1
    if not is_plain or is_transposed or not x.numel():
        return 0
    size = x[0].numel() * weight[0, 0].numel() / math.prod(stride)
    if len(x) * size <= PATCHES:
        return len(x)
    # torch's gain by many threads, and ours have been timed only on x86.
    pays = "+avx2" in CPU_FEATURES and th.get_num_threads() <= 2 and size <= PATCHES and len(x) * size <= 64 * PATCHES
    return 2 ** int(math.log2(PATCHES / size)) if pays else 0


def _convolution(x: th.Tensor, weight: th.Tensor, bias: Any, *options: Any) -> Any:
    if not (count := _images_at_once(x, weight, *options)):
        return NotImplemented
    (_, patches), kernel = _patches(x, weight, *options[:2]), weight.permute(0, 2, 3, 1).flatten(1)
    parts = [F.linear(part.reshape(-1, kernel.shape[1]), kernel, bias) for part in patches.split(count)]
    return (th.cat(parts) if len(parts) > 1 else parts[0]).view(*patches.shape[:3], -1).permute(0, 3, 1, 2)


def _convolution_backward(dy: th.Tensor, x: th.Tensor, weight: th.Tensor, _: Any, *options: Any) -> Any:
    if not (count := _images_at_once(x, weight, *options)):
        return NotImplemented
    (stride, (top, left)), (image, patches) = options[:2], _patches(x, weight, *options[:2])
    errors, kernel = dy.permute(0, 2, 3, 1).contiguous(), weight.permute(0, 2, 3, 1)
    dimage, matrix, terms = image.new_zeros(image.shape), kernel.flatten(1), []
    _, places = _patches(dimage.permute(0, 3, 1, 2), weight, stride, (0, 0))
    for error, part, place in zip(errors.split(count), patches.split(count), places.split(count), strict=True):
        rows = error.flatten(0, 2)
        terms.append(rows.T @ part.reshape(len(rows), -1))
        if options[-1][0]:
            dpatches = (rows @ matrix).view_as(part)
            # Neighbouring patches overlap, but not in a piece that is as large as the stride.
            for i, j in product(range(0, weight.shape[2], stride[0]), range(0, weight.shape[3], stride[1])):
                piece = ..., slice(i, i + stride[0]), slice(j, j + stride[1]), slice(None)
                place[piece].add_(dpatches[piece])
    dx = dimage[:, top : top + x.shape[2], left : left + x.shape[3]].permute(0, 3, 1, 2)
    return dx, reduce(th.add, terms).view_as(kernel).permute(0, 3, 1, 2), errors.sum((0, 1, 2))


#: One that gives ``NotImplemented`` leaves the operation to torch.
OURS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "_foreach_norm": lambda tensors, order, dtype: [th.linalg.vector_norm(x, order, dtype=dtype) for x in tensors],
    "max": partial(_extreme, th.amax),
    "min": partial(_extreme, th.amin),
    "argmax": partial(_place_of, th.amax),
    "argmin": partial(_place_of, th.amin),
    "logsumexp": _logsumexp,
    "cat": _cat,
    "stack": lambda tensors, dim: th.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "repeat": _repeat,
    "slice_backward": partial(_into_zeros, th.ops.aten.slice),
    "select_backward": partial(_into_zeros, th.select),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
