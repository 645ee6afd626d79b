"""From a recording's ATen calls to steps: by a rule, by a decomposition or, failing both, as a call of torch."""

from collections.abc import Callable, Iterator
from inspect import unwrap
from typing import Any

import torch as th
from torch._decomp import decomposition_table

from sb3_axiom.engines.fused import decompositions, elementwise, rules
from sb3_axiom.engines.fused.loops import ExternCall, Loop, NoLoweringError, Step, View
from sb3_axiom.engines.fused.supported import dtypes_of, is_supported
from sb3_axiom.engines.record import Buffer, Call, Recording, TensorRef, map_tensors, tensors_in
from sb3_axiom.engines.safety import obstacle_in


def lowered(recording: Recording) -> list[Step]:
    steps: list[Step] = []
    for call in recording.calls:
        try:
            steps += [step for step in _steps_of(call) if not isinstance(step, Loop) or all(step.shape)]
        except NoLoweringError:
            steps.append(_through_torch(call))
    return steps


def _steps_of(call: Call) -> Iterator[Step]:
    if not is_supported(call) or _overlaps(call):
        raise NoLoweringError
    name = call.name.removesuffix("_")
    result, arguments, written = map_tensors(View._make, [call.result, list(call.arguments.values()), call.written])
    if name in rules.RULES:
        yield from rules.RULES[name](result, *arguments)
    elif name in decompositions.OURS or name in decompositions.FROM_TORCH:
        yield from _decomposed(call, decompositions.OURS.get(name) or _torchs_decomposition(call))
    elif name.startswith("_foreach_"):
        for n, out in enumerate(result or written):
            own = [argument[n] if isinstance(argument, list) else argument for argument in arguments]
            yield _elementwise(name.removeprefix("_foreach_"), out, own)
    else:
        yield _elementwise(name, result, arguments)


def _torchs_decomposition(call: Call) -> Callable[..., Any]:
    """Its wrappers bring the arguments to one dtype, and for that import sympy, which is slow."""
    function = decomposition_table[call.op]
    return unwrap(function) if dtypes_of(call) == {th.float32} else function


def _overlaps(call: Call) -> bool:
    """Whether it writes an element twice, or writes what it reads as another argument. torch's order then decides."""
    buffers = [ref.buffer for ref in tensors_in(call.arguments)]
    for out in call.written:
        reach = 1
        for stride, size in sorted(
            (stride, size) for stride, size in zip(out.strides, out.shape, strict=True) if size > 1
        ):
            if stride < reach:
                return True
            reach += stride * (size - 1)
        if buffers.count(out.buffer) > 1:
            return True
    return False


def _elementwise(name: str, out: View, arguments: list[Any]) -> Loop:
    dtype = elementwise.computing_dtype(name, out, arguments)
    values = [x.load(out.shape).to(dtype) if isinstance(x, View) else x for x in arguments]
    return rules.assign(out, elementwise.RULES[name](*values))


def _decomposed(call: Call, function: Callable[..., Any]) -> Iterator[Step]:
    """Record the function on stand-ins for the call's tensors, and lower what it does."""
    recording, stand_ins = Recording(obstacle_in), {}
    for buffer in {ref.buffer for ref in tensors_in(call.arguments)}:
        stand_ins[buffer] = th.zeros(buffer.n_bytes, dtype=th.uint8).untyped_storage()
        recording.buffers[stand_ins[buffer]] = buffer
    arguments, keywords = call.split_arguments(lambda ref: ref.tensor(stand_ins[ref.buffer]))
    with th.no_grad(), recording:
        result = function(*arguments, **keywords)
    if result is NotImplemented or recording.obstacle:
        raise NoLoweringError
    pairs = [(call.result, result)] if isinstance(result, th.Tensor) else zip(call.result, result, strict=True)
    homes: dict[Buffer, Buffer] = {}
    copies = []
    # None is a gradient that nobody asked for.
    for out, made in [(View._make(out), View._make(recording.ref(x))) for out, x in pairs if out is not None]:
        is_own = made.buffer.storage is None and made.buffer not in stand_ins and made.buffer not in homes
        if is_own and made[1:] == out[1:] and made.buffer.n_bytes == out.buffer.n_bytes:
            homes[made.buffer] = out.buffer
        else:
            copies.append((out, made))

    def moved(ref: Any) -> Any:
        return ref._replace(buffer=homes.get(ref.buffer, ref.buffer))

    for part in recording.calls:
        yield from _steps_of(Call(part.op, *map_tensors(moved, [part.arguments, part.result, part.written])))
    for out, made in copies:
        yield rules.assign(out, moved(made).load(out.shape))


def _through_torch(call: Call) -> ExternCall:
    given: list[TensorRef] = list(tensors_in(call.arguments))
    buffers = {ref.buffer for ref in given}
    fresh = {n: ref for n, ref in enumerate(tensors_in(call.result)) if ref.buffer not in buffers}

    def bind(*tensors: th.Tensor) -> Callable[[], None]:
        inputs, outputs = iter(tensors), list(zip(fresh, tensors[len(given) :], strict=False))
        arguments, keywords = call.split_arguments(lambda _: next(inputs))

        def run() -> None:
            with th.set_grad_enabled(call.is_grad_enabled):
                results = list(tensors_in(call.op(*arguments, **keywords)))
            for n, out in outputs:
                out.copy_(results[n])

        return run

    outputs = tuple(map(View._make, [*fresh.values(), *call.written]))
    return ExternCall(bind, tuple(map(View._make, given)), outputs, has_effects=True)
