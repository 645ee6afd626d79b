"""The lowering of each ATen operation that is not elementwise.

A rule takes the result and then the operation's arguments, with ``View`` in place of tensors, and yields steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.fused.elementwise import clamp
from sb3_axiom.engines.fused.kernels import binder
from sb3_axiom.engines.fused.kernels.simd import LANES
from sb3_axiom.engines.fused.loops import (
    Access,
    Buffer,
    Expr,
    ExternCall,
    Loop,
    MatMul,
    NoLoweringError,
    Step,
    Store,
    View,
    value_of,
    where,
)

Steps = Iterator[Step]

#: A dead unit's moments decay into denormal numbers, which are many times slower to compute with. Below this they are 0.
TINY = 1e-30


def assign(out: View, value: Any) -> Loop:
    return Loop(out.shape, (Store(out.load(), value_of(value, out.dtype)),))


def _at(view: View, strides: Sequence[int], *lookups: tuple[Expr, int]) -> Expr:
    """A load with these strides over the loop, and an index from data for each of some axes of the view."""
    bounds = tuple((view.strides[axis], view.shape[axis]) for _, axis in lookups)
    indices = tuple(index.to(th.int64) for index, _ in lookups)
    return Expr("load", view.dtype, indices, Access(view.buffer, view.offset, tuple(strides), bounds))


def _reduce(mode: Any, out: View, x: View, dim: Any = None, *_: Any) -> Steps:
    if not math.prod(x.shape) or out.dtype == th.bool:
        raise NoLoweringError
    reduced = {axis % max(len(x.shape), 1) for axis in dim} if isinstance(dim, list) and dim else range(len(x.shape))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    strides = dict(
        zip(kept, [out.strides[a] for a in kept] if len(out.shape) > len(kept) else out.strides, strict=True)
    )
    place = _at(out, [strides.get(axis, 0) for axis in range(len(x.shape))])
    yield Loop(x.shape, (Store(place, x.load().to(out.dtype), mode),))


def _arange(out: View, *arguments: Any) -> Steps:
    numbers = arguments[:-4]  # The others say what kind of tensor to make.
    start, step = (0, 1) if len(numbers) == 1 else (numbers[0], (*numbers, 1)[2])
    if isinstance(start + step, float) and not out.dtype.is_floating_point:
        raise NoLoweringError
    count = Expr("load", th.int64, data=Access(None, 0, (1,)))
    yield assign(out, (count.to(th.float64) if isinstance(start + step, float) else count) * step + start)


def _indexed(x: View, dim: int, index: View) -> Expr:
    """``x`` over the shape of ``index``, which gives the place on one axis."""
    if not x.shape or not index.shape:
        raise NoLoweringError
    dim %= len(x.shape)
    return _at(x, [0 if axis == dim else stride for axis, stride in enumerate(x.strides)], (index.load(), dim))


def _along(index: View, dim: int, shape: tuple[int, ...]) -> View:
    """A list of indices, laid along one axis of a shape."""
    strides = [sum(index.strides) if axis == dim % len(shape) else 0 for axis in range(len(shape))]
    return index._replace(shape=shape, strides=tuple(strides))


def _scatter(mode: Any, out: View, x: View, dim: int, index: View, source: Any) -> Steps:
    yield assign(out, x.load())
    value = value_of(source.load() if isinstance(source, View) else source, out.dtype)
    yield Loop(index.shape, (Store(_indexed(out, dim, index), value, mode),))


def _index_add(out: View, x: View, dim: int, index: View, source: View, alpha: Any) -> Steps:
    if alpha != 1:
        raise NoLoweringError
    return _scatter("add", out, x, dim, _along(index, dim, source.shape), source)


def _advanced(x: View, indices: Sequence[View | None]) -> tuple[tuple[int, ...], Expr]:
    """The shape and the value of ``x[indices]``, for integer indices on adjacent axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, end = min(given), max(given) + 1
    if end - first != len(given) or any(index.dtype not in (th.int64, th.int32) for index in given.values()):
        raise NoLoweringError
    middle, after = np.broadcast_shapes(*(index.shape for index in given.values())), len(x.shape) - end
    shape, lookups = x.shape[:first] + middle + x.shape[end:], []
    for axis, index in given.items():
        value = index._replace(shape=index.shape + (1,) * after, strides=index.strides + (0,) * after).load(shape)
        lookups.append((where(value < 0, value + x.shape[axis], value), axis))
    return shape, _at(x, x.strides[:first] + (0,) * len(middle) + x.strides[end:], *lookups)


def _index_put(out: View, x: View, indices: Sequence[View | None], values: View, accumulate: bool, *_: Any) -> Steps:
    shape, place = _advanced(out, indices)
    yield assign(out, x.load())
    if len(values.shape) > len(shape):
        raise NoLoweringError
    yield Loop(shape, (Store(place, values.load(shape).to(out.dtype), "add" if accumulate else "set"),))


def _transposed(x: View) -> View:
    return x._replace(shape=x.shape[::-1], strides=x.strides[::-1])


def _product(out: View, a: View, b: View, bias: View | None = None) -> Steps:
    """Of matrices, or of batches of them."""
    sizes = (*out.shape[-2:], a.shape[-1])
    if not all(sizes):
        raise NoLoweringError
    is_thin = min(sizes) <= 2 or (len(out.shape) > 2 and math.prod(sizes) < 2**14)
    if is_thin or out.dtype != th.float32 or out.strides[-1] != 1:
        if math.prod(sizes) > 2**22 and not is_thin:
            raise NoLoweringError
        left, right = _at(a, (*a.strides[:-1], 0, a.strides[-1])), _at(b, (*b.strides[:-2], 0, *b.strides[:-3:-1]))
        store = Store(_at(out, (*out.strides, 0)), left * right, "sum" if sizes[-1] > 1 else "set")
        yield Loop((*out.shape, sizes[-1]), (store,))
    elif len(out.shape) == 2 and sizes[1] < LANES <= sizes[0] and a.strides[0] == 1:
        # The gradient of a layer with few inputs. As it is, its rows would not fill a vector.
        own = View(Buffer(4 * math.prod(out.shape)), out.dtype, 0, out.shape[::-1], (sizes[0], 1))
        yield from _product(own, _transposed(b), _transposed(a))
        yield assign(out, _transposed(own).load())
    else:
        is_row = bias is not None and (bias.shape, bias.strides) == (out.shape[-1:], (1,))
        row, bias = (bias, None) if is_row else (None, bias)
        for n in range(math.prod(out.shape[:-2])):
            x, y, z = (
                View(each.buffer, each.dtype, each.offset + n * each.strides[0], each.shape[-2:], each.strides[-2:])
                for each in (a, b, out)
            )
            no_row, no_gate = y._replace(shape=(0,), strides=(1,)), y._replace(shape=(0, 0))
            yield MatMul(binder("matmul"), (x, y, row or no_row, no_gate), (z,))
    if bias is not None:
        yield assign(out, out.load() + bias.load(out.shape))


def _addmm(out: View, bias: View, a: View, b: View, beta: float, alpha: float) -> Steps:
    if (beta, alpha) != (1, 1) or bias.buffer is out.buffer:
        raise NoLoweringError
    return _product(out, a, b, bias)


def _flushed(x: Expr) -> Expr:
    return where(abs(x) < TINY, 0, x)


def _adam(is_decoupled: bool, _: None, *arguments: Any) -> Steps:
    *tensors, _largest, steps, rate, beta1, beta2, decay, eps, amsgrad, maximize, scale, skip = arguments
    is_alike = all(len({(x.dtype, x.shape) for x in own}) == 1 for own in zip(*tensors, strict=True))
    if amsgrad or maximize or scale is not None or not is_alike:
        raise NoLoweringError
    for weight, gradient, first, second, step in zip(*tensors, steps, strict=True):
        shape, dtype = weight.shape, weight.dtype
        count, lr = (value_of(x.load(shape) if isinstance(x, View) else x, th.float64) for x in (step, rate))
        correction1, correction2 = (1 - value_of(beta, th.float64).apply("pow", count) for beta in (beta1, beta2))
        root = correction2.apply("sqrt")
        w, g, m, v = olds = [view.load() for view in (weight, gradient, first, second)]
        if decay:
            w, g = (w * (1 - lr * decay).to(dtype), g) if is_decoupled else (w, w.apply("fmuladd", decay, g))
        m, v = _flushed((g - m).apply("fmuladd", 1 - beta1, m)), _flushed((g * g - v).apply("fmuladd", 1 - beta2, v))
        w = _flushed(w - m * (lr * root / correction1).to(dtype) / (v.apply("sqrt") + (root * eps).to(dtype)))
        is_skipped = value_of(False, th.bool) if skip is None else skip.load(shape).apply("==", 1)
        pairs = zip((olds[0], *olds[2:]), (w, m, v), strict=True)
        yield Loop(shape, tuple(Store(old, where(is_skipped, old, new)) for old, new in pairs))


def _quantile_terms(outs: Sequence[View], theta: View, target: View, kappa: float) -> Steps:
    """All pairs, which at these sizes is quicker than the sort in the definition."""
    n_quantiles, n_samples = theta.shape[1], target.shape[1]
    tau = (Expr("load", th.int64, data=Access(None, 0, (0, 1, 0))).to(theta.dtype) + 0.5) / n_quantiles
    u = _at(target, (target.strides[0], 0, target.strides[1])).to(theta.dtype) - _at(theta, (*theta.strides, 0))
    clipped = clamp(u, -kappa, kappa)
    bits = Expr("bitcast", th.int32 if theta.dtype == th.float32 else th.int64, (u,))  # A CPU selects by the sign bit.
    pull = clipped * where(bits < 0, 1 - tau, tau)
    terms = (pull * clipped.apply("fmuladd", -0.5, u), pull, abs(u))
    places = [_at(out, (*out.strides, 0)) for out in outs]
    yield Loop((*theta.shape, n_samples), tuple(map(Store, places, terms, ["sum"] * 3)))  # type: ignore[arg-type]
    for out, factor in zip(outs, (1 / kappa, -1 / kappa, 1), strict=True):
        yield assign(out, out.load() * (factor / n_samples))


def _kernel(name: str, outs: View | Sequence[View], *arguments: Any) -> Steps:
    """One of our own operations, whose arguments are contiguous matrices."""
    inputs = tuple(each for each in arguments if isinstance(each, View))
    if [view.dtype for view in inputs[:3]] != [th.float32, th.float32, th.int64]:
        raise NoLoweringError
    yield ExternCall(binder(name), inputs, (outs,) if isinstance(outs, View) else tuple(outs), has_effects=True)


RULES: dict[str, Callable[..., Steps]] = {
    **dict.fromkeys(["empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"], lambda *_: iter(())),
    "arange": _arange,
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "gather": lambda out, x, dim, index, _: iter([assign(out, _indexed(x, dim, index))]),
    "index_select": lambda out, x, dim, index: iter([assign(out, _indexed(x, dim, _along(index, dim, out.shape)))]),
    "index": lambda out, x, indices: iter([assign(out, _advanced(x, indices)[1])]),
    "scatter": partial(_scatter, "set"),
    "scatter_add": partial(_scatter, "add"),
    "index_add": _index_add,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "mm": _product,
    "bmm": _product,
    "addmm": _addmm,
    "_fused_adam": partial(_adam, False),
    "_fused_adamw": partial(_adam, True),
    "sb3_axiom::quantile_terms": _quantile_terms,
    "sb3_axiom::chosen": partial(_kernel, "chosen"),
    "sb3_axiom::chosen_backward": partial(_kernel, "chosen_backward"),
}
