"""The inner loops of a matrix product, written as LLVM vector code, which compiles for whatever CPU this is.

numba's own vectoriser cannot keep a tile of results in registers. Arguments are raw addresses and strides, in bytes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from sb3_axiom.native.jit import CPU_FEATURES

#: Floats in a vector, and rows in a tile two vectors wide: as many as the registers hold.
LANES, TILE_ROWS = (16, 8) if "+avx512f" in CPU_FEATURES else (8, 6)
#: The side of a block of the right operand, which stays in the first-level cache. It is also the bits in a row's mask.
BLOCK = 64
#: Whether skipping zeros pays where half of all entries are 0. With AVX2, a row's loads keep pace with its multiplications.
SKIPS_HALF = "+avx2" in CPU_FEATURES and LANES == 8
#: Looking rows up pays where at most one entry in so many is not 0.
RARITY = 48

# An intrinsic is called without its first parameter, which type checkers cannot know.
intrinsic: Any = extending.intrinsic

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _at(builder: ir.IRBuilder, address: Any, index: Any, stride: Any) -> Any:
    index, stride = (_INT64(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def _load(builder: ir.IRBuilder, address: Any, kind: ir.Type = _VECTOR) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4, typ=kind)


def _store(builder: ir.IRBuilder, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


def _shuffle(builder: ir.IRBuilder, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, LANES), order))


def _splat(builder: ir.IRBuilder, value: Any) -> Any:
    vector = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _masked(builder: ir.IRBuilder, count: Any, address: Any, value: Any = None) -> Any:
    """Load or store the first ``count`` floats of a vector."""
    lanes = ir.VectorType(_INT32, LANES)
    first = builder.insert_element(lanes(ir.Undefined), builder.trunc(count, _INT32), _INT32(0))
    mask = builder.icmp_signed("<", lanes(list(range(LANES))), _shuffle(builder, first, first, [0] * LANES))
    place = [builder.inttoptr(address, _VECTOR.as_pointer()), _INT32(4), mask]
    name, arguments = ("load", [*place, _VECTOR(None)]) if value is None else ("store", [value, *place])
    kind = ir.FunctionType(_VECTOR if value is None else ir.VoidType(), [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.{name}.v{LANES}f32.p0"), arguments
    )


def _on_words(emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes a tuple of integers, and gives one. ``emit`` is given a builder and these."""

    @intrinsic
    def function(context: Any, words: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            return emit(builder, *cgutils.unpack_tuple(builder, arguments[0])) or _INT64(0)

        return types.int64(types.UniTuple(types.int64, len(words))), generate

    return function


@contextmanager
def _each(builder: ir.IRBuilder, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    start, stop = (_INT64(x) if isinstance(x, int) else x for x in (start, stop))
    with cgutils.for_range_slice(builder, start, stop, _INT64(step)) as (index, _):
        yield index


@contextmanager
def _each_bit(builder: ir.IRBuilder, mask: Any) -> Iterator[Any]:
    """The places of the bits that are set, from the lowest."""
    rest, (test, body, end) = cgutils.alloca_once_value(builder, mask), [builder.append_basic_block() for _ in range(3)]
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(rest)
    builder.cbranch(builder.icmp_unsigned("!=", bits, _INT64(0)), body, end)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, _INT64(1))), rest)
    yield builder.cttz(bits, ir.IntType(1)(1))
    builder.branch(test)
    builder.position_at_end(end)


def _tile(
    builder: ir.IRBuilder, shape: tuple[int, int], terms: Any, places: Any, column: Any, width: Any = None
) -> None:
    """``out = start + a @ b`` for so many rows and vectors, all held in registers.

    :param terms: The loop over the columns of ``a``.
    :param places: An address and the stride of its rows, for each of ``a``, ``b``, ``start``, ``gate`` and ``out``.
    :param width: Of a tile of one vector that may be ragged.
    """
    a, b, start, gate, out = zip(places[::2], places[1::2], strict=True)
    sums = {(r, v): cgutils.alloca_once(builder, _VECTOR) for r in range(shape[0]) for v in range(shape[1])}

    def cell(matrix: Any, row: Any, vector: int) -> Any:
        return _at(builder, _at(builder, _at(builder, matrix[0], column, 4), row, matrix[1]), vector, 4 * LANES)

    def for_each_cell(whole: Any, ragged: Any) -> None:
        """Some CPUs mask slowly, so a whole vector is not masked."""
        is_whole = cgutils.true_bit if width is None else builder.icmp_signed(">=", width, _INT64(LANES))
        with builder.if_else(is_whole) as branches:
            for branch, move in zip(branches, (whole, ragged), strict=True):
                with branch:
                    for at, total in sums.items() if move is whole or width is not None else ():
                        move(at, total)

    for_each_cell(
        lambda at, total: builder.store(_load(builder, cell(start, *at)), total),
        lambda at, total: builder.store(_masked(builder, width, cell(start, *at)), total),
    )
    with terms as k:
        right = [_load(builder, cell(b, k, v)) for v in range(shape[1])]
        for r in range(shape[0]):
            left = _splat(builder, _load(builder, _at(builder, _at(builder, a[0], r, a[1]), k, 4), _FLOAT))
            for v in range(shape[1]):
                product = builder.fmul(left, right[v], flags=["contract"])
                builder.store(builder.fadd(builder.load(sums[r, v]), product, flags=["contract"]), sums[r, v])
    with (
        builder.if_then(builder.icmp_unsigned("!=", gate[0], _INT64(0))),
        builder.if_else(builder.icmp_unsigned("==", gate[0], out[0])) as branches,
    ):
        for branch, is_relu in zip(branches, (True, False), strict=True):
            with branch:
                for at, total in sums.items():
                    value = builder.load(total)
                    test = ("<", value) if is_relu else ("<=", _load(builder, cell(gate, *at)))
                    is_shut = builder.fcmp_ordered(*test, _VECTOR(None))
                    builder.store(builder.select(is_shut, _VECTOR(None), value), total)
    for_each_cell(
        lambda at, total: _store(builder, builder.load(total), cell(out, *at)),
        lambda at, total: _masked(builder, width, cell(out, *at), builder.load(total)),
    )


def _strip(n_rows: int) -> Any:
    @_on_words
    def strip(builder: ir.IRBuilder, depth: Any, width: Any, *places: Any) -> None:
        """So many rows of a product."""
        wide = builder.and_(width, _INT64(-2 * LANES))
        with _each(builder, 0, wide, 2 * LANES) as column:
            _tile(builder, (n_rows, 2), _each(builder, 0, depth), places, column)
        with _each(builder, wide, width, LANES) as column:
            _tile(builder, (n_rows, 1), _each(builder, 0, depth), places, column, builder.sub(width, column))

    return strip


tall_strip, four_rows, one_row = map(_strip, (TILE_ROWS, 4, 1))


@_on_words
def sparse_row(builder: ir.IRBuilder, mask: Any, *places: Any) -> None:
    """``BLOCK`` entries of one row of a product, from only those terms whose bits are set."""
    _tile(builder, (1, BLOCK // LANES), _each_bit(builder, mask), places, 0)


@_on_words
def nonzero_mask(builder: ir.IRBuilder, address: Any, count: Any) -> Any:
    """A bit for each of up to 64 floats, which are whole vectors."""
    mask = cgutils.alloca_once_value(builder, _INT64(0))
    for first in range(0, 64, LANES):
        with builder.if_then(builder.icmp_signed("<", _INT64(first), count), likely=True):
            flags = builder.fcmp_unordered("!=", _load(builder, _at(builder, address, first, 4)), _VECTOR(None))
            bits = builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _INT64)
            builder.store(builder.or_(builder.load(mask), builder.shl(bits, _INT64(first))), mask)
    return builder.load(mask)


@_on_words
def count_bits(builder: ir.IRBuilder, mask: Any) -> Any:
    return builder.ctpop(mask)


@_on_words
def are_finite(builder: ir.IRBuilder, address: Any, stride: Any, n_rows: Any) -> Any:
    """Of rows of ``BLOCK`` floats. ``x - x`` has no bit set, unless it is NaN."""
    words = ir.VectorType(_INT32, LANES)
    found = cgutils.alloca_once_value(builder, words(None))
    with _each(builder, 0, n_rows) as row:
        values = [
            _load(builder, _at(builder, _at(builder, address, row, stride), j, 4)) for j in range(0, BLOCK, LANES)
        ]
        bits = reduce(builder.or_, [builder.bitcast(builder.fsub(x, x), words) for x in values])
        builder.store(builder.or_(builder.load(found), bits), found)
    flags = builder.bitcast(builder.icmp_unsigned("!=", builder.load(found), words(None)), ir.IntType(LANES))
    return builder.zext(builder.icmp_unsigned("==", flags, flags.type(0)), _INT64)


@_on_words
def prefetch(builder: ir.IRBuilder, address: Any, stride: Any, start: Any, stop: Any) -> None:
    """Ask for some rows of ``BLOCK`` floats. It does no harm if there are none."""
    pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    with _each(builder, start, stop) as row:
        for j in range(0, 4 * BLOCK, 64):
            line = builder.inttoptr(_at(builder, _at(builder, address, row, stride), j, 1), pointer)
            builder.call(function, [line, _INT32(0), _INT32(2), _INT32(1)])  # To read, into the second-level cache.


def _transposed(builder: ir.IRBuilder, source: Any, stride: Any) -> list[Any]:
    """Four vectors from ``LANES`` rows of four floats. The loads place groups of four, since shuffling those is slow."""

    def joined(first: Any, second: Any) -> Any:
        count = 2 * first.type.count
        return builder.shuffle_vector(first, second, ir.VectorType(_INT32, count)(list(range(count))))

    rows = [_load(builder, _at(builder, source, r, stride), ir.VectorType(_FLOAT, 4)) for r in range(LANES)]
    while len(rows) > 4:
        rows = [joined(rows[r], rows[r + 4]) for r in range(len(rows)) if r % 8 < 4]
    # Interleaving the first half of the rows with the second, twice over, transposes each group.
    orders = [[i - i % 4 + start + i % 4 // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, 2)]
    for _ in range(2):
        rows = [_shuffle(builder, rows[r], rows[r + 2], order) for r in range(2) for order in orders]
    return rows


@_on_words
def pack(builder: ir.IRBuilder, source: Any, rows: Any, columns: Any, height: Any, width: Any, target: Any) -> None:
    """Copy a matrix with these strides into rows that are ``BLOCK`` floats apart, and fill up their last vectors with 0."""

    def places(i: Any, j: Any) -> tuple[Any, Any]:
        own = _at(builder, _at(builder, source, i, rows), j, columns)
        return own, _at(builder, _at(builder, target, i, 4 * BLOCK), j, 4)

    whole, n_done = builder.and_(width, _INT64(-LANES)), cgutils.alloca_once_value(builder, _INT64(0))
    with builder.if_else(builder.icmp_signed("==", columns, _INT64(4))) as (by_rows, otherwise):
        with by_rows:
            builder.store(height, n_done)
            with _each(builder, 0, height) as i:
                for j in range(0, BLOCK, LANES):
                    with builder.if_then(builder.icmp_signed("<", _INT64(j), whole), likely=True):
                        _store(builder, _load(builder, places(i, j)[0]), places(i, j)[1])
        with otherwise, builder.if_then(builder.icmp_signed("==", rows, _INT64(4))):
            builder.store(builder.and_(height, _INT64(-4)), n_done)
            with _each(builder, 0, whole, LANES) as j, _each(builder, 0, builder.load(n_done), 4) as i:
                own, to = places(i, j)
                for r, row in enumerate(_transposed(builder, own, columns)):
                    _store(builder, row, _at(builder, to, r, 4 * BLOCK))
    is_ragged = builder.icmp_signed("<", whole, width)
    with _each(builder, builder.select(is_ragged, _INT64(0), builder.load(n_done)), height) as i:
        with builder.if_then(is_ragged):
            _store(builder, _VECTOR(None), places(i, whole)[1])
        first = builder.select(builder.icmp_signed("<", i, builder.load(n_done)), whole, _INT64(0))
        with _each(builder, first, width) as j:
            own, to = places(i, j)
            builder.store(_load(builder, own, _FLOAT), builder.inttoptr(to, _FLOAT.as_pointer()))


@intrinsic
def contiguous(context: Any, array: Any) -> Any:
    """The same array, which the caller knows to be contiguous, so that a loop over it is vectorised."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(builder, array, arguments[0])
        return arguments[0]

    return array.copy(layout="C")(array), generate


@intrinsic
def address(context: Any, array: Any) -> Any:
    """Of an array's first element."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _INT64)

    return types.int64(array), generate
