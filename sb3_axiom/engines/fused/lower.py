"""From a recording's ATen calls to steps: by a rule, by a decomposition or, failing both, as a call of torch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch as th

from sb3_axiom.engines.fused import decompositions, elementwise, rules
from sb3_axiom.engines.fused.codegen import TYPES
from sb3_axiom.engines.fused.loops import Buffer, Loop, NoLoweringError, Routine, Step, View
from sb3_axiom.engines.record import Call, Recording, map_tensors, storage_key, tensors_in


class Lowering:
    """:param kept: The tensors that are read after the program has run."""

    def __init__(self, recording: Recording, kept: Iterable[th.Tensor]) -> None:
        self._own = recording.made - set(map(storage_key, kept))
        self._buffers: dict[int, Buffer] = {}
        self._recordings = [recording]  # A storage's key is its own only while it lives.
        self.steps: list[Step] = []
        for call in recording.calls:
            try:
                steps = list(self._lowered(call))
            except NoLoweringError:
                steps = [self._through_torch(call)]
            self.steps += [step for step in steps if not isinstance(step, Loop) or all(step.shape)]

    def _view(self, tensor: th.Tensor) -> View:
        key, storage = storage_key(tensor), tensor.untyped_storage()
        if key not in self._buffers:
            self._buffers[key] = Buffer(storage.nbytes(), None if key in self._own else storage)
        return View(
            self._buffers[key], tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        )

    def _lowered(self, call: Call) -> Iterator[Step]:
        tensors = tensors_in([call.arguments, call.result])
        if "out" in call.arguments or not all(x.dtype in TYPES and x.is_cpu and not x.is_neg() for x in tensors):
            raise NoLoweringError
        name, arguments = call.name.removesuffix("_"), list(call.arguments.values())
        if name in rules.RULES:
            yield from rules.RULES[name](*map_tensors(self._view, [call.result, *arguments]))
        elif call.name in decompositions.OURS:
            yield from self._decomposed(call, decompositions.OURS[call.name])
        elif call.name in decompositions.FROM_TORCH:
            yield from self._decomposed(call, call.decomposition())
        elif name.startswith("_foreach_"):
            for n, out in enumerate(call.result or call.written):
                own = [argument[n] if isinstance(argument, list) else argument for argument in arguments]
                yield self._elementwise(name.removeprefix("_foreach_"), out, own)
        else:
            yield self._elementwise(name, call.result, arguments)

    def _elementwise(self, name: str, result: th.Tensor, arguments: list[Any]) -> Loop:
        if name in elementwise.COMPARISONS:
            rule, dtype = elementwise.COMPARISONS[name], th.result_type(arguments[0], arguments[-1])
        elif name in elementwise.RULES:
            # An operation in place may compute in a wider dtype than it stores.
            wider = [x.dtype for x in arguments if isinstance(x, th.Tensor) and x.dim() and x.dtype == th.float64]
            rule, dtype = elementwise.RULES[name], wider[0] if wider and result.is_floating_point() else result.dtype
        else:
            raise NoLoweringError
        out = self._view(result)
        values = [self._view(x).load(out.shape).to(dtype) if isinstance(x, th.Tensor) else x for x in arguments]
        return rules.assign(out, rule(*values))

    def _decomposed(self, call: Call, function: Any) -> Iterator[Step]:
        with th.no_grad(), Recording() as recording:
            result = call.apply(function) if function else NotImplemented
        if result is NotImplemented or recording.doubt:
            raise NoLoweringError
        self._own |= recording.made
        self._recordings.append(recording)
        copies = []
        pairs = [(call.result, result)] if isinstance(result, th.Tensor) else zip(call.result, result, strict=True)
        for wanted, made in pairs:
            if wanted is None:  # A gradient that nobody asked for.
                continue
            out, key = self._view(wanted), storage_key(made)
            is_alike = (made.shape, made.dtype) == (wanted.shape, wanted.dtype) and made.is_contiguous()
            is_whole = is_alike and wanted.is_contiguous() and made.untyped_storage().nbytes() == out.buffer.n_bytes
            if is_whole and key in recording.made and key not in self._buffers:
                self._buffers[key] = out.buffer
            else:
                copies.append((out, made))
        for part in recording.calls:
            yield from self._lowered(part)
        for out, made in copies:
            yield rules.assign(out, self._view(made).load(out.shape))

    def _through_torch(self, call: Call) -> Routine:
        given = list(tensors_in(call.arguments))
        keys, n_given = set(map(storage_key, given)), len(given)
        fresh = {n: x for n, x in enumerate(tensors_in(call.result)) if storage_key(x) not in keys}
        # The recorded tensors are let go, and the program's take their places.
        places, blank = list(fresh), Call(call.op, map_tensors(lambda _: th.empty(0), call.arguments), None, [])

        def bind(*tensors: th.Tensor) -> Callable[[], None]:
            inputs = iter(tensors)
            bound = blank._replace(arguments=map_tensors(lambda _: next(inputs), blank.arguments))
            operation = bound.apply(partial(partial, bound.op))

            def run() -> None:
                results = list(tensors_in(operation()))
                for n, out in zip(places, tensors[n_given:], strict=False):
                    out.copy_(results[n])

            return run

        outputs = tuple(map(self._view, [*fresh.values(), *call.written]))
        return Routine(bind, tuple(map(self._view, given)), outputs, call.is_random)
