"""Steps, given their memory and their code."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.fused import native
from sb3_axiom.engines.fused.codegen import kernel_of
from sb3_axiom.engines.fused.loops import Buffer, Loop, Step, View

_ALIGNMENT = 64


def plan_memory(steps: list[Step]) -> dict[Buffer, int]:
    """An offset for each of the program's own buffers: the lowest that is free for as long as the buffer lives."""
    uses = [[x for x in step.reads | step.writes if x.storage is None] for step in steps]
    last_use = {buffer: n for n, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for n, buffers in enumerate(uses):
        alive = [buffer for buffer in alive if last_use[buffer] >= n]
        for buffer in sorted(set(buffers) - offsets.keys(), key=lambda buffer: buffer.n_bytes):
            start = 0
            for other in sorted(alive, key=offsets.__getitem__):
                if start + buffer.n_bytes > offsets[other]:
                    start = max(start, -(-(offsets[other] + other.n_bytes) // _ALIGNMENT) * _ALIGNMENT)
            offsets[buffer] = start
            alive.append(buffer)
    return offsets


class Program:
    """Runs the steps. Those between two calls of torch are one native call."""

    def __init__(self, steps: list[Step]) -> None:
        self._offsets = plan_memory(steps)
        size = max((offset + buffer.n_bytes for buffer, offset in self._offsets.items()), default=0)
        self._memory = th.zeros(size + _ALIGNMENT, dtype=th.uint8).untyped_storage()
        loops = {id(step): kernel_of(step) for step in steps if isinstance(step, Loop)}
        code = native.compiled(kernel for kernel, _ in loops.values())
        #: What the addresses point into.
        self._kept: list[Any] = [code, {buffer for step in steps for buffer in step.reads | step.writes}]
        self._parts: list[Callable[[], int | None]] = []
        #: How many steps run through torch.
        self.n_torch_calls = 0
        for is_torch, group in groupby(steps, lambda step: callable(getattr(step, "function", None))):
            calls: list[tuple[Any, list[int]]] = []
            for step in group:
                if isinstance(step, Loop):
                    kernel, places = loops[id(step)]
                    calls.append((code[kernel].address, [self._address(*place) for place in places]))
                elif is_torch:
                    self._parts.append(step.function(*map(self._tensor, step.inputs + step.outputs)))
                    self.n_torch_calls += 1
                else:
                    calls.append(
                        (step.function, [n for view in step.inputs + step.outputs for n in self._matrix(view)])
                    )
            if calls:
                self._add_native(calls)

    def _add_native(self, calls: list[tuple[int, list[int]]]) -> None:
        tables = np.array([n for _, table in calls for n in table], np.int64)
        starts = accumulate((8 * len(table) for _, table in calls), initial=tables.ctypes.data)
        order = np.array([(address, start) for (address, _), start in zip(calls, starts, strict=False)], np.int64)
        self._kept += [tables, order]
        self._parts.append(partial(native.runner(), order.ctypes.data, len(calls)))

    def _address(self, buffer: Buffer | None, offset: int) -> int:
        if buffer is None:
            return offset
        if buffer.storage is None:
            return self._memory.data_ptr() + self._offsets[buffer] + offset
        return buffer.storage.data_ptr() + offset

    def _matrix(self, view: View) -> list[int]:
        """As ``kernels.matmul.matrix_at`` reads it."""
        size, missing = view.dtype.itemsize, 2 - len(view.shape)
        strides = [stride * size for stride in (0,) * missing + view.strides]
        return [self._address(view.buffer, view.offset * size), *(1,) * missing, *view.shape, *strides]

    def _tensor(self, view: View) -> th.Tensor:
        storage, offset = view.buffer.storage, view.offset
        if storage is None:
            storage, offset = self._memory, offset + self._offsets[view.buffer] // view.dtype.itemsize
        return th.empty(0, dtype=view.dtype).set_(storage, offset, view.shape, view.strides)

    def __call__(self) -> None:
        for part in self._parts:
            if part():
                raise IndexError("an index is out of range in a gather, scatter or index; engine='torch' shows where")
