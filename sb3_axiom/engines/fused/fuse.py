"""Fewer steps, and fewer passes over memory, for the same results."""

import math
from collections import defaultdict

from sb3_axiom.engines.fused.kernels import bind_lookup
from sb3_axiom.engines.fused.kernels.simd import LANES, RARITY
from sb3_axiom.engines.fused.loops import Access, Buffer, Expr, ExternCall, Loop, MatMul, Step, View, is_same_place
from sb3_axiom.engines.fused.verify import Verifier


def optimized(steps: list[Step]) -> list[Step]:
    """Each pass is verified, so a fault in one sends the function to torch."""
    verifier, prune = Verifier(steps), _without_dead_steps
    for rewrite in (
        prune,
        _with_lookups,
        _with_relus_fused,
        prune,
        _inlined,
        _with_copies_elided,
        prune,
        _with_buffers_reused,
    ):
        verifier.check(steps := rewrite(steps), rewrite.__name__)
    return steps


def _without_dead_steps(steps: list[Step]) -> list[Step]:
    wanted: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step, Loop) and step.is_idle:
            continue
        if any(x.storage is not None or x in wanted for x in step.writes) or step.has_effects:
            wanted |= step.reads
            kept.append(step)
    return kept[::-1]


def _with_lookups(steps: list[Step]) -> list[Step]:
    """Only what a product gets from the batch, through no layer, may be one-hot. Most programs then compile no lookup."""
    learned, steps = {buffer for step in steps for buffer in step.writes if buffer.storage is not None}, steps.copy()
    for n, step in enumerate(steps):
        if isinstance(step, MatMul):
            a, b, bias, _ = step.inputs
            if any(x.buffer not in learned and x.shape[1] >= RARITY for x in ((a,) if bias.shape[0] else (a, b))):
                steps[n] = step._replace(bind=bind_lookup)
        if isinstance(step, MatMul) or step.reads & learned:
            learned |= step.writes
    return steps


def _whole_buffer(step: Step) -> Loop | None:
    """The step in its simplest form, if all that it does is to give each element of one buffer its value."""
    if not isinstance(step, Loop) or len(step.stores) > 1 or step.stores[0].mode != "set" or step.stores[0].place.args:
        return None
    loop = step.simplified
    place, dense = loop.stores[0].place, tuple(math.prod(loop.shape[n + 1 :]) for n in range(len(loop.shape)))
    is_whole = math.prod(loop.shape) * place.dtype.itemsize == place.data.buffer.n_bytes
    return loop if is_whole and place.data.strides == dense else None


def _with_relus_fused(steps: list[Step]) -> list[Step]:
    """A product does the ReLU that follows it, or that one's backward pass, while its rows are in the cache."""
    uses, steps = _uses(steps), steps.copy()
    for n, product in enumerate(steps):
        if not isinstance(product, MatMul) or product.inputs[3].shape[0]:
            continue
        (out,), own = product.outputs, uses[product.outputs[0].buffer]
        is_free = len(own) == 2 and own[0] == n and out.buffer.storage is None and not out.shape[1] % LANES
        if is_free and (loop := _whole_buffer(steps[own[1]])) and (gate := _gate_of(loop, out)):
            home = out._replace(buffer=loop.writes.pop())
            others = product.reads | {gate}
            if home.buffer not in others and not any(product.reads & step.writes for step in steps[n : own[1]]):
                gate_view = home if gate is out.buffer else out._replace(buffer=gate)
                steps[own[1]] = product._replace(inputs=(*product.inputs[:3], gate_view), outputs=(home,))
    return steps


def _gate_of(loop: Loop, out: View) -> Buffer | None:
    """If the loop is ``where(gate <= 0, 0, out)`` on arrays that lie alike."""
    value, is_dense = (
        loop.stores[0].value,
        (out.offset, out.strides, loop.shape) == (0, (out.shape[1], 1), (math.prod(out.shape),)),
    )
    if not is_dense or value.op != "select" or value.args[0].op not in ("<", "<="):
        return None
    (gate, limit), low, kept = value.args[0].args, *value.args[1:]
    are_alike = all(x.op == "load" and (x.dtype, x.data[1:]) == (out.dtype, (0, (1,), ())) for x in (gate, kept))
    if not (are_alike and limit.data == low.data == 0 and kept.data.buffer is out.buffer):
        return None
    return gate.data.buffer if value.args[0].op == "<=" or gate.data.buffer is out.buffer else None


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
            is_free = all(node.op in ("constant", "load") and not node.args for node in producer.nodes)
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
    loads = [load for load in consumer.loads if load.data.buffer is place.data.buffer]
    for load in loads:
        is_broadcast = any(size > 1 and not x for size, x in zip(consumer.shape, load.data.strides, strict=True))
        if load.args or load.dtype != place.dtype or (not is_free and (is_broadcast or load.data != loads[0].data)):
            return None
        if producer.has_effects and math.prod(consumer.shape) != math.prod(producer.shape):
            return None  # Some of its indices would go unchecked.
        if (value := _value_at(producer, consumer.shape, load.data)) is None:
            return None
        values[load.data] = value
    for store in consumer.stores:  # It may overwrite what it now reads only at the very point that it has reached.
        for source in (node for value in values.values() for node in value.gather({}) if node.op == "load"):
            if source.data.buffer is store.place.data.buffer and not (
                store.mode == "set" and is_same_place(store.place, source)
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


def _uses(steps: list[Step]) -> dict[Buffer, list[int]]:
    uses = defaultdict(list)
    for n, step in enumerate(steps):
        for buffer in step.reads | step.writes:
            uses[buffer].append(n)
    return uses


def _is_reusable(load: Expr, place: Expr, is_last_use: bool) -> bool:
    """Whether a load walks a buffer that nobody needs afterwards just as ``place`` walks its own."""
    own = load.data.buffer
    is_alike = own and (load.dtype, load.args, own.n_bytes) == (place.dtype, (), place.data.buffer.n_bytes)
    return bool(is_alike and is_last_use and own.storage is None and load.data == place.data._replace(buffer=own))


def _with_copies_elided(steps: list[Step]) -> list[Step]:
    """What is only made in order to be copied is made in the copy's place."""
    uses, homes = _uses(steps), {}  # type: ignore[var-annotated]
    for n, loop in enumerate(map(_whole_buffer, steps)):
        if loop and (source := loop.stores[0].value).op == "load" and source.data.buffer:
            place, own = loop.stores[0].place, uses[source.data.buffer]
            is_free = not any(own[0] <= use < n for use in uses[place.data.buffer])
            if _is_reusable(source, place, own[-1] == n) and is_free and source.data.buffer not in homes.values():
                homes[source.data.buffer] = place.data.buffer
    return _reassigned(steps, homes)


def _with_buffers_reused(steps: list[Step]) -> list[Step]:
    """A result overwrites what it is made from, where it can, and so finds its memory in the cache."""
    uses, homes = _uses(steps), {}  # type: ignore[var-annotated]
    for n, loop in enumerate(map(_whole_buffer, steps)):
        if loop and (out := (place := loop.stores[0].place).data.buffer).storage is None and uses[out][0] == n:
            loads = loop.loads
            for source in (load.data.buffer for load in loads if load.data.buffer):
                if all(_is_reusable(x, place, uses[source][-1] == n) for x in loads if x.data.buffer is source):
                    homes[out] = homes.get(source, source)
    return _reassigned(steps, homes)


def _reassigned(steps: list[Step], homes: dict[Buffer, Buffer]) -> list[Step]:
    def moved(load: Expr) -> Expr:
        buffer = homes.get(load.data.buffer, load.data.buffer)
        return Expr("load", load.dtype, load.args, load.data._replace(buffer=buffer))

    def views(each: tuple[View, ...]) -> tuple[View, ...]:
        return tuple(view._replace(buffer=homes.get(view.buffer, view.buffer)) for view in each)

    return [
        step
        if homes.keys().isdisjoint(step.reads | step.writes)
        else step._replace(inputs=views(step.inputs), outputs=views(step.outputs))
        if isinstance(step, ExternCall)
        else step.rewritten(moved)
        for step in steps
    ]
