"""Large steps in parts that can run at the same time, with results that are the same to the bit for any number of threads."""

import math

from sb3_axiom.engines.fused.kernels.simd import BLOCK, LANES
from sb3_axiom.engines.fused.loops import Expr, Loop, MatMul, Step, View

#: The least that pays for handing a part to another thread: multiplications of a product, and values of a loop.
PRODUCT_SIZE, LOOP_SIZE = 2**17, 2**15
#: The multiplications below which a program stays whole: its weights would spend longer moving between the cores' caches.
PROGRAM_SIZE = 2**24
MAX_LOOP_PARTS = 8


def split(steps: list[Step], n_threads: int) -> list[list[Step]]:
    """Each step's parts."""
    size = sum(_size_of(step) for step in steps if isinstance(step, MatMul))
    return [_parts_of(step, n_threads) if size >= PROGRAM_SIZE else [step] for step in steps]


def _size_of(product: MatMul) -> int:
    return math.prod(product.outputs[0].shape) * product.inputs[0].shape[1]


def _parts_of(step: Step, n_threads: int) -> list[Step]:
    if isinstance(step, Loop):
        return _loop_parts(step.simplified) or [step]
    return _product_parts(step, n_threads) if isinstance(step, MatMul) else [step]


def _product_parts(product: MatMul, n_threads: int) -> list[Step]:
    """Each entry is summed in one order, however the product is cut. Rows keep a thread's activations in its own cache."""
    (a, b, bias, gate), (out,) = product.inputs, product.outputs
    (n_rows, n_columns), n_parts = out.shape, max(1, min(n_threads, _size_of(product) // PRODUCT_SIZE))
    # Each part copies the blocks of ``b`` that it meets, which takes too long for fewer rows than a block has.
    columns = _cuts(n_columns, BLOCK, n_parts // min(n_parts, max(n_rows // BLOCK, 1)))
    return [
        product._replace(
            inputs=(_narrowed(a, i), _narrowed(b, slice(None), j), _narrowed(bias, j), _narrowed(gate, i, j)),
            outputs=(_narrowed(out, i, j),),
        )
        for i in _cuts(n_rows, LANES, n_parts // len(columns))
        for j in columns
    ]


def _cuts(size: int, unit: int, most: int) -> list[slice]:
    n_units = math.ceil(size / unit)
    count = min(most, n_units)
    return [slice(unit * (n_units * n // count), unit * (n_units * (n + 1) // count)) for n in range(count)]


def _narrowed(view: View, *cuts: slice) -> View:
    kept = [range(size)[cut] for size, cut in zip(view.shape, (*cuts, slice(None)), strict=False)]
    offset = view.offset + sum(each.start * stride for each, stride in zip(kept, view.strides, strict=True))
    return view._replace(offset=offset, shape=tuple(map(len, kept)))


def _loop_parts(loop: Loop) -> list[Step]:
    """The order of a sum follows the loop's shape, so a loop is cut in the same way for one thread as for many."""
    places = [store.place for store in loop.stores]
    size = math.prod(loop.shape) * max(len(loop.nodes) // 8, 1)
    n_parts = math.gcd((*loop.shape, 1)[0], MAX_LOOP_PARTS, 2 ** max(size // LOOP_SIZE, 1).bit_length() // 2)
    if n_parts == 1 or not all(_keeps_apart(place, loop) for place in places):
        return []
    length = loop.shape[0] // n_parts

    def part(start: int) -> Loop:
        def moved(load: Expr) -> Expr:
            offset = load.data.offset + start * load.data.strides[0]
            return Expr("load", load.dtype, load.args, load.data._replace(offset=offset))

        return loop.rewritten(moved, (length, *loop.shape[1:]))

    return [part(n * length) for n in range(n_parts)]


def _keeps_apart(place: Expr, loop: Loop) -> bool:
    """Whether what is stored at one index of the first axis is neither stored nor read at another."""
    buffer, _, strides, lookups = place.data
    reach = sum((size - 1) * stride for size, stride in zip(loop.shape[1:], strides[1:], strict=True))
    others = [*loop.loads, *(store.place for store in loop.stores)]
    return not lookups and strides[0] > reach and all(x.data == place.data for x in others if x.data.buffer is buffer)
