"""Fewer steps, and fewer passes over memory, for the same results."""

import math
from collections import defaultdict

from sb3_axiom.engines.fused.loops import Access, Buffer, Expr, Loop, Routine, Step, View


def optimized(steps: list[Step]) -> list[Step]:
    return _without_copies(_inlined(_needed(steps)))


def _needed(steps: list[Step]) -> list[Step]:
    wanted: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step, Loop) and all(_is_same_place(x.place, x.value) and x.mode == "set" for x in step.stores):
            continue
        if any(x.storage is not None or x in wanted for x in step.writes) or getattr(step, "is_random", False):
            wanted |= step.reads
            kept.append(step)
    return kept[::-1]


def _is_same_place(first: Expr, second: Expr) -> bool:
    return (first.op, first.dtype, first.data, first.args) == (second.op, second.dtype, second.data, ())


def _whole_buffer(step: Step) -> Loop | None:
    """The step in its simplest form, if all that it does is to give each element of one buffer its value."""
    if not isinstance(step, Loop) or len(step.stores) > 1 or step.stores[0].mode != "set" or step.stores[0].place.args:
        return None
    loop = step.simplified()
    place, dense = loop.stores[0].place, tuple(math.prod(loop.shape[n + 1 :]) for n in range(len(loop.shape)))
    is_whole = math.prod(loop.shape) * place.dtype.itemsize == place.data.buffer.n_bytes
    return loop if is_whole and place.data.strides == dense else None


def _inlined(steps: list[Step]) -> list[Step]:
    """A value is computed where it is read, and never stored, if that computes nothing twice."""
    readers, writers = defaultdict(set), defaultdict(list)
    for n, step in enumerate(steps):
        for buffer in step.reads:
            readers[buffer].add(n)
        for buffer in step.writes:
            writers[buffer].append(n)
    steps, kept = steps.copy(), []
    for n, step in enumerate(steps):
        producer = _whole_buffer(step)
        if producer and (buffer := step.writes.pop()).storage is None and writers[buffer] == [n] and readers[buffer]:
            is_free = all(node.op in ("constant", "load") and not node.args for node in producer.nodes())
            sources, last = producer.reads, max(readers[buffer])
            is_stable = not any(n < writer < last for source in sources for writer in writers[source])
            if is_stable and (is_free or len(readers[buffer]) == 1):
                merged = {reader: _substituted(producer, steps[reader], is_free) for reader in readers[buffer]}
                if all(merged.values()):
                    for reader, loop in merged.items():
                        steps[reader] = loop  # type: ignore[assignment]
                    for source in sources:
                        readers[source] |= readers[buffer]
                    continue
        kept.append(step)
    return kept


def _substituted(producer: Loop, consumer: Step, is_free: bool) -> Loop | None:
    if not isinstance(consumer, Loop):
        return None
    place, values = producer.stores[0].place, {}
    loads = [load for load in consumer.loads() if load.data.buffer is place.data.buffer]
    for load in loads:
        is_broadcast = any(size > 1 and not x for size, x in zip(consumer.shape, load.data.strides, strict=True))
        if load.args or load.dtype != place.dtype or (not is_free and (is_broadcast or load.data != loads[0].data)):
            return None
        if (value := _value_at(producer, consumer.shape, load.data)) is None:
            return None
        values[load.data] = value
    for store in consumer.stores:  # It may overwrite what it now reads only at the very point that it has reached.
        for source in (node for value in values.values() for node in value.nodes(set()) if node.op == "load"):
            if source.data.buffer is store.place.data.buffer and not (
                store.mode == "set" and _is_same_place(store.place, source)
            ):
                return None
    return consumer.rewritten(lambda load: values.get(load.data, load))


def _value_at(producer: Loop, shape: tuple[int, ...], access: Access) -> Expr | None:
    """The producer's value at each point of another loop, if each of that one's axes moves along one of its own."""
    dense = producer.stores[0].place.data.strides
    start = [access.offset // stride % size for size, stride in zip(producer.shape, dense, strict=True)]
    reach, moves = start.copy(), []
    for size, stride in zip(shape, access.strides, strict=True):
        axis = next((axis for axis, own in enumerate(dense) if own <= stride and size > 1), None)
        if axis is not None:
            reach[axis] += (size - 1) * (stride // dense[axis])
            if stride % dense[axis] or reach[axis] >= producer.shape[axis]:
                return None
        moves.append(None if axis is None else (axis, stride // dense[axis]))

    def moved(load: Expr) -> Expr:
        own = load.data.strides
        offset = load.data.offset + sum(index * stride for index, stride in zip(start, own, strict=True))
        strides = tuple(own[move[0]] * move[1] if move else 0 for move in moves)
        return Expr("load", load.dtype, load.args, load.data._replace(offset=offset, strides=strides))

    return producer.stores[0].value.rewritten(moved, {})


def _without_copies(steps: list[Step]) -> list[Step]:
    """What is only made in order to be copied is made in the copy's place."""
    uses = defaultdict(list)
    for n, step in enumerate(steps):
        for buffer in step.reads | step.writes:
            uses[buffer].append(n)
    homes: dict[Buffer, Buffer] = {}
    kept = []
    for n, step in enumerate(steps):
        if (loop := _whole_buffer(step)) and (source := loop.stores[0].value).op == "load":
            own, home = source.data.buffer, loop.stores[0].place.data.buffer
            is_copy = own and source.data == loop.stores[0].place.data._replace(buffer=own)
            is_spent = is_copy and own.storage is None and own.n_bytes == home.n_bytes and uses[own][-1] == n
            if is_spent and own not in homes.values() and not any(uses[own][0] <= use < n for use in uses[home]):
                homes[own] = home
                continue
        kept.append(step)

    def rehoused(load: Expr) -> Expr:
        buffer = homes.get(load.data.buffer, load.data.buffer)
        return Expr("load", load.dtype, load.args, load.data._replace(buffer=buffer))

    def views(each: tuple[View, ...]) -> tuple[View, ...]:
        return tuple(view._replace(buffer=homes.get(view.buffer, view.buffer)) for view in each)

    return [
        step._replace(inputs=views(step.inputs), outputs=views(step.outputs))
        if isinstance(step, Routine)
        else step.rewritten(rehoused)
        for step in kept
    ]
