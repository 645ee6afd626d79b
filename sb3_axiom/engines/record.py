"""Recording the ATen calls of a function. The semi-private names of torch's that this needs are all in this file."""

import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch as th
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    """One ATen call. Its tensors are aliases, which keep their shapes whatever is done to the originals."""

    op: Any
    #: Every argument by its name in the schema, with the defaults filled in.
    arguments: dict[str, Any]
    result: Any
    #: The arguments that it changes.
    written: list[th.Tensor]

    @property
    def name(self) -> str:
        return self.op._schema.name.removeprefix("aten::")

    @property
    def is_random(self) -> bool:
        return th.Tag.nondeterministic_seeded in self.op.tags

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call ``function`` as the operation was called."""
        keywords = {each.name: self.arguments[each.name] for each in self.op._schema.arguments if each.kwarg_only}
        return function(*(value for name, value in self.arguments.items() if name not in keywords), **keywords)

    def decomposition(self) -> Callable[..., Any] | None:
        """torch's own version of the operation in terms of simpler ones."""
        return decomposition_table.get(self.op)


def storage_key(tensor: th.Tensor) -> int:
    """The same for all views of one piece of memory."""
    return tensor.untyped_storage()._cdata


def tensors_in(value: Any) -> Iterator[th.Tensor]:
    if isinstance(value, th.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[th.Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, th.Tensor) else value


class Recording(TorchDispatchMode):
    """Notes the calls that run inside its ``with`` block, the backward pass included, and keeps all their tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: The storages that the calls made. All others were there before, and outlive a replay.
        self.made: set[int] = set()
        #: Why the calls cannot stand for the function, if they cannot.
        self.doubt: str | None = None
        #: Each of those others that the calls changed, with what it held before.
        self.replaced: dict[int, tuple[th.UntypedStorage, th.UntypedStorage]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is th.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():
            op = th.ops.aten.clone.default  # th.tensor(...), which a replay must find as it was.
        call = self._guarded(self._before, op, args, kwargs or {})
        result = op(*args, **kwargs or {})
        if call is not None:
            self._guarded(self._after, call, result)
        return result

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Another release of torch, or an unusual tensor. The function itself still runs.
            self.doubt = self.doubt or f"it could not be recorded ({type(error).__name__}: {error})"

    def _before(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        schema = op._schema.arguments
        given = {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
        arguments = {each.name: given.get(each.name, each.default_value) for each in schema}
        changed = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        call = Call(op, arguments, None, [])
        if call.name == "native_batch_norm" and arguments["training"]:  # Its schema does not own up to these.
            changed += ["running_mean", "running_var"]
        if not self.doubt and (doubt := _doubt(call)):
            self.doubt = doubt + _location()
        if op.is_view or th.Tag.inplace_view in op.tags:
            return None
        for tensor in tensors_in([arguments[name] for name in changed]):
            call.written.append(tensor)
            if (key := storage_key(tensor)) not in self.made and key not in self.replaced:
                self.replaced[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return call

    def _after(self, call: Call, result: Any) -> None:
        made = set(map(storage_key, tensors_in(result))) - set(map(storage_key, tensors_in(call.arguments)))
        if made or call.written:  # Otherwise it is a view by another name.
            self.made |= made
            self.calls.append(Call(call.op, *map_tensors(th.Tensor.detach, [call.arguments, result, call.written])))

    def swap(self) -> None:
        """Undo what the calls did to tensors that were there before. A second call does it again."""
        for key, (storage, other) in self.replaced.items():
            self.replaced[key] = storage, storage.clone()
            storage.copy_(other)

    def outline(self) -> list[Any]:
        """Equal for two recordings that differ in nothing but the contents of tensors that both of them use."""
        numbers: dict[int, int] = {}

        def describe(tensor: th.Tensor) -> Any:
            number = numbers.setdefault(storage_key(tensor), len(numbers))
            return number, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

        return [(call.op, repr(map_tensors(describe, [call.arguments, call.result]))) for call in self.calls]

    def outer_tensors(self) -> list[th.Tensor]:
        """The arguments that no call made: inputs, weights and constants."""
        arguments = tensors_in([call.arguments for call in self.calls])
        return [tensor for tensor in arguments if storage_key(tensor) not in self.made]


def _location() -> str:
    """Of the innermost code that is neither torch's nor the engines'."""
    folders = (str(Path(th.__file__).parent), str(Path(__file__).parent))
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(folders))
    return f" (in {frame.name}, {Path(frame.filename).name} line {frame.lineno})"


def _doubt(call: Call) -> str | None:
    tags, tensors = call.op.tags, list(tensors_in(call.arguments))
    if th.Tag.data_dependent_output in tags:
        return "Python reads a tensor's value, as .item(), an `if` and the argument checks of torch.distributions do"
    masks = [index for index in tensors_in(call.arguments.get("indices")) if index.dtype in (th.bool, th.uint8)]
    if th.Tag.dynamic_output_shape in tags and (call.name != "index" or masks):
        return f"the shape that {call.name} gives depends on the data; use th.where in place of a boolean index"
    if call.name in ("resize_", "resize_as_", "set_") or call.arguments.get("generator") is not None:
        return f"it calls {call.name}, with state of its own"
    if any(type(tensor) not in (th.Tensor, th.nn.Parameter) or tensor.layout != th.strided for tensor in tensors):
        return f"{call.name} is given a sparse tensor, or one of a subclass"
    return None
