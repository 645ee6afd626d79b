"""Recording the ATen calls of a function: their arguments and where their tensors lie, but not what those hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

aten = th.ops.aten


@dataclass(eq=False, repr=False)
class Buffer:
    """A piece of memory. Without a ``storage`` it is a temporary, which lives from its first use to its last."""

    n_bytes: int
    storage: th.UntypedStorage | None = None

    def as_tensor(self) -> th.Tensor:
        return TensorRef(self, th.uint8, 0, (self.n_bytes,), (1,)).tensor()


class TensorRef(NamedTuple):
    """A tensor, as a place in a buffer. The offset and the strides count elements."""

    buffer: Buffer
    dtype: th.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self, storage: Any = None, start: int = 0) -> th.Tensor:
        """The tensor itself, if the buffer begins ``start`` bytes into ``storage``, which by default is its own."""
        storage = self.buffer.storage if storage is None else storage
        empty = th.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, start // self.dtype.itemsize + self.offset, self.shape, self.strides)


class Call(NamedTuple):
    """One ATen call."""

    op: Any
    #: Every argument by its name in the schema, with the defaults filled in.
    arguments: dict[str, Any]
    result: Any = None
    #: The arguments that it changes.
    written: Sequence[Any] = ()
    #: A few kernels, such as an LSTM's, keep more for the backward pass if this is set.
    is_grad_enabled: bool = False

    @property
    def name(self) -> str:
        return self.op._schema.name.removeprefix("aten::")

    def split_arguments(self, convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional arguments and the keywords, with ``convert`` applied to each tensor."""
        arguments = map_tensors(convert, self.arguments)
        keywords = {each.name: arguments.pop(each.name) for each in self.op._schema.arguments if each.kwarg_only}
        return list(arguments.values()), keywords


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors, or the references to tensors, in nested sequences and dicts."""
    if isinstance(value, th.Tensor | TensorRef):
        yield value
    elif isinstance(value, Sequence | dict) and not isinstance(value, str):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, th.Tensor | TensorRef):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return [map_tensors(function, item) for item in value] if isinstance(value, list | tuple) else value


class Recording(TorchDispatchMode):
    """Notes the calls that run inside its ``with`` block, the backward pass included.

    It keeps no temporary alive, so a recorded run needs no more memory than any other.

    :param on_call: Shown each call, with its real tensors, before it runs. It may give an obstacle.
    """

    def __init__(self, on_call: Callable[[Call], str | None] = lambda call: None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: Why the calls cannot stand for the function, if they cannot.
        self.obstacle: str | None = None
        self.buffers: WeakKeyDictionary[th.UntypedStorage, Buffer] = WeakKeyDictionary()
        #: The buffers that were there before: weights, state and constants. They outlive a replay.
        self.outer: list[Buffer] = []
        #: Those of them that hold Python's or NumPy's numbers, as ``th.tensor(...)`` makes them.
        self.constants: set[Buffer] = set()
        #: References to what the function gave.
        self.results: Any = None
        self._on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, only to keep that out of this class. It stays out of any mode as it is."""
        return False

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Record a function that gets copies of its tensors, as on the torch engine, and give its results."""
        copies: dict[Buffer, tuple[TensorRef, TensorRef]] = {}

        def copied(tensor: th.Tensor) -> th.Tensor:
            storage = tensor.untyped_storage()
            copy, own = Buffer(storage.nbytes(), storage.clone()), Buffer(storage.nbytes(), storage)
            self.buffers[copy.storage] = copy  # type: ignore[index]
            copies[copy] = _ref(copy, tensor), _ref(own, tensor)
            return copies[copy][0].tensor()

        given = [map_tensors(copied, x) if isinstance(x, th.Tensor | dict) else x for x in inputs]
        try:
            with self:
                results = function(*given)
        finally:
            del self._on_call  # A recording is kept, and what that holds need not be.
        written = self.written
        for buffer, (copy, original) in copies.items():
            if buffer in written:
                arguments = {"self": copy, "src": original, "non_blocking": False}
                self.calls.insert(0, Call(aten.copy_.default, arguments, copy, [copy]))
            else:  # A replay can read the caller's own tensor.
                buffer.storage = original.buffer.storage
        self.results = self._guarded(map_tensors, self._kept, results)
        return results

    @property
    def written(self) -> set[Buffer]:
        return {ref.buffer for call in self.calls for ref in call.written}

    def ref(self, tensor: th.Tensor, is_new: bool = False) -> TensorRef:
        storage = tensor.untyped_storage()
        if (buffer := self.buffers.get(storage)) is None:
            buffer = self.buffers[storage] = Buffer(0, None if is_new else storage)
            self.outer += [] if is_new else [buffer]
        buffer.n_bytes = storage.nbytes()  # That of an ``out`` argument may have grown.
        return _ref(buffer, tensor)

    def _kept(self, tensor: th.Tensor) -> TensorRef:
        if (ref := self._argument(tensor)).buffer.storage is None:
            ref.buffer.storage = tensor.untyped_storage()
        return ref

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.lift_fresh.default:
            op = self._guarded(self._lifting, args[0]) or op
        call = self._guarded(self._before, op, args, kwargs or {})
        shapes = self._guarded(_shapes_written, call)
        try:
            result = op(*args, **kwargs or {})
        except Exception:
            self.obstacle = self.obstacle or f"it goes on after an error in {op}"
            raise
        if call is not None and not self.obstacle:
            self._guarded(self._after, call, result, shapes)
        return result

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with th._C.DisableTorchFunction():
                return function(*arguments)
        except Exception as error:  # Another release of torch, or an unusual tensor. The function itself still runs.
            self.obstacle = self.obstacle or f"it could not be recorded ({type(error).__name__}: {error})"

    def _lifting(self, constant: th.Tensor) -> Any:
        """Unless an array shares its memory, the function gets a copy, so that a replay finds it as it was."""
        self.constants.add(self.ref(constant).buffer)
        return aten.clone.default if constant.untyped_storage().resizable() else None

    def _before(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        schema = op._schema.arguments
        given = {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
        arguments = {each.name: given.get(each.name, each.default_value) for each in schema}
        if str(arguments.get("device")) == "meta" or any(tensor.is_meta for tensor in tensors_in(arguments)):
            return None  # It only works out a shape.
        changed = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        if arguments.get("training", "momentum" in arguments):  # Batch norm's schemas do not own up to these.
            changed += arguments.keys() & {"running_mean", "running_var"}
        is_view = op.is_view or th.Tag.inplace_view in op.tags
        written = [] if is_view else list(tensors_in([arguments[name] for name in changed]))
        call = Call(op, arguments, None, written, th.is_grad_enabled())
        obstacle = self._on_call(call)
        self.obstacle = self.obstacle or obstacle
        return None if is_view or op is aten._efficientzerotensor.default else call

    def _after(self, call: Call, result: Any, shapes: list[th.Size]) -> None:
        if any(old.numel() and old != new for old, new in zip(shapes, _shapes_written(call), strict=True)):
            self.obstacle = f"{call.name} resizes its argument"
        arguments, written = map_tensors(self._argument, [call.arguments, call.written])
        result = map_tensors(lambda tensor: self.ref(tensor, is_new=True), result)
        results = {ref.buffer for ref in tensors_in(result)}
        # Otherwise it is a view by another name. One with no result at all is a check, which may raise.
        if written or not results or results - {ref.buffer for ref in tensors_in(arguments)}:
            self.calls.append(call._replace(arguments=arguments, result=result, written=written))

    def _argument(self, tensor: th.Tensor) -> TensorRef:
        if not tensor._is_zerotensor():
            return self.ref(tensor)
        # Autograd's zeros, such as the slope of sign(), have no memory.
        ref = self.ref(th.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape))
        self.constants.add(ref.buffer)
        return ref

    def is_like(self, other: "Recording") -> bool:
        """Whether both make the same calls, on the same weights and state and with the same constants."""
        return self._outline() == other._outline() and all(
            own.storage is theirs.storage or (own in self.constants and th.equal(own.as_tensor(), theirs.as_tensor()))
            for own, theirs in zip(self.outer, other.outer, strict=True)
        )

    def _outline(self) -> list[Any]:
        numbers = {buffer: -n for n, buffer in enumerate(self.outer, 1)}

        def describe(ref: TensorRef) -> Any:
            return numbers.setdefault(ref.buffer, len(numbers)), *ref[1:]

        parts = [*((call.op, [call.arguments, call.result]) for call in self.calls), (None, self.results)]
        return [len(self.outer), *((op, repr(map_tensors(describe, values))) for op, values in parts)]


def _shapes_written(call: Call | None) -> list[th.Size]:
    return [tensor.shape for tensor in call.written] if call else []


def _ref(buffer: Buffer, tensor: th.Tensor) -> TensorRef:
    return TensorRef(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
