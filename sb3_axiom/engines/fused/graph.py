"""A list of kernel calls on fixed arrays, built once and then run at every step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numba
import numpy as np


def zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line."""
    spare = np.zeros(math.prod(shape) + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


@dataclass(eq=False)
class Node:
    """A matrix and, if the loss's gradient with respect to it is wanted, the place for that."""

    value: np.ndarray
    grad: np.ndarray | None = None
    #: Whether a call that writes ``grad`` has been emitted.
    has_grad: bool = False


class Graph:
    """Records forward calls at once, and their backward calls in reverse order when ``backward`` is called."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.is_tracking = True
        self._tape: list[tuple[Node, Callable[[np.ndarray], None]]] = []
        self._metrics = np.zeros(16)
        self._metric_names: list[str] = []

    def emit(self, function: Any, *arguments: Any) -> None:
        """Append a call. A kernel is compiled now, so that no types are looked at when it runs."""
        if hasattr(function, "overloads"):
            signature = tuple(map(numba.typeof, arguments)) if function._can_compile else function.signatures[0]
            function = (
                function.get_overload(signature) if signature in function.overloads else function.compile(signature)
            )
        self.calls.append(partial(function, *arguments))

    def run(self) -> None:
        self._metrics.fill(0)
        for call in self.calls:
            call()

    def metric(self, name: str) -> np.ndarray:
        """One number that kernels add to, and that starts each run at 0."""
        if name not in self._metric_names:
            self._metric_names.append(name)
        return self._metrics[self._metric_names.index(name) :][:1]

    def metrics(self) -> dict[str, float]:
        return dict(zip(self._metric_names, self._metrics.tolist(), strict=False))

    def output(self, shape: tuple[int, ...], inputs: list[Node], backward: Callable[[np.ndarray], None]) -> Node:
        """The result of an operation.

        :param backward: Given the result's gradient, emits the calls that pass it on to ``inputs``.
        """
        if not (self.is_tracking and any(node.grad is not None for node in inputs)):
            return Node(zeros(*shape))
        node = Node(zeros(*shape), zeros(*shape))
        self._tape.append((node, backward))
        return node

    @contextmanager
    def gradient(self, node: Node) -> Iterator[np.ndarray]:
        """An array for a kernel to overwrite with its part of a node's gradient. Further parts are added to the first."""
        part = node.grad if node.grad is not None and not node.has_grad else zeros(*node.value.shape)
        yield part
        if node.grad is not None and node.has_grad:
            self.emit(np.add, node.grad, part, node.grad)
        node.has_grad = True

    @contextmanager
    def tracking(self, enabled: bool) -> Iterator[None]:
        """As ``torch.set_grad_enabled``."""
        before, self.is_tracking = self.is_tracking, enabled
        yield
        self.is_tracking = before

    def backward(self) -> None:
        while self._tape:
            node, backward = self._tape.pop()
            if node.grad is not None and node.has_grad:
                backward(node.grad)
