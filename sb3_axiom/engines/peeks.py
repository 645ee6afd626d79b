"""Where in a tensor's memory the answers to ``data_ptr()`` and the like lie. Asking for them takes many times as long.

Nothing is assumed of torch's layout: each offset is found on a sample. Where one is not found, the tensor is asked.
"""

import ctypes
from functools import cache
from typing import Any

import torch as th

#: An address, and the word that lies there.
Peek = tuple[int, int]

_SIZE = 192


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _offset_of(start: int, value: int) -> int:
    return next(offset for offset in range(0, _SIZE, 8) if _word(start + offset) == value)


@cache
def _offsets() -> dict[str, int]:
    sample = th.zeros(5000)[4321:4328].detach()
    storage = sample.untyped_storage()
    found = {"tensor": _offset_of(id(sample), sample._cdata), "storage": _offset_of(sample._cdata, storage._cdata)}
    found |= {"data": _offset_of(storage._cdata, storage.data_ptr()), "start": _offset_of(sample._cdata, 4321)}
    sample.requires_grad_().register_hook(print)
    return found | {"hooks": _offset_of(id(sample), id(sample._backward_hooks))}


def peeks_of(tensor: th.Tensor, read: Any, name: str | None) -> list[Peek]:
    """Words that stay as they are for only as long as ``read(tensor, name)`` does; or none, if they are not known.

    Each address is valid as long as the tensor lives and the words before it have not changed.
    """
    try:
        offsets = _offsets()
        storage = tensor.untyped_storage()._cdata
    except (StopIteration, AttributeError, RuntimeError):
        return []
    if name == "_backward_hooks":
        addresses = [id(tensor) + offsets["hooks"]]
    elif read is th.Tensor.data_ptr:
        addresses = [id(tensor) + offsets["tensor"], *(tensor._cdata + offsets[x] for x in ("storage", "start"))]
        addresses.append(storage + offsets["data"])
    else:
        return []
    return [(address, _word(address)) for address in addresses]
