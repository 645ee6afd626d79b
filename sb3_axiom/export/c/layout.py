"""Where each of the graph's inputs and outputs lies in the three arrays of floats that the C function takes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import Leaf

_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(uint8)": "uint8", "tensor(bool)": "bool"}
#: A float holds every whole number up to this.
_EXACT = 2**24


@dataclass
class Port:
    """An input or an output of the graph, for a batch of one.

    :param start: Its first index in ``observation`` or in ``action``.
    :param n_frames: With more than one, ``observation`` has only the newest. The others lie in ``state``, from ``kept``
        on. The port is then ``[n_blocks, n_frames, rest]``, and ``padding`` is a frame from before the episode.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int = 0
    key: str = ""
    leaf: Leaf | None = None
    n_frames: int = 1
    n_blocks: int = 1
    kept: int = 0
    padding: Any = None

    @property
    def c_type(self) -> str:
        return {"float32": "float", "bool": "bool"}.get(self.dtype.name, f"{self.dtype.name}_t")

    @property
    def size(self) -> int:
        """How many floats the caller gives or gets."""
        return math.prod(self.shape) // self.n_frames

    @property
    def bounds(self) -> np.ndarray | None:
        """For whole numbers, the least and the greatest: ``[2, size]``, or ``[2, 1]`` where all entries share them."""
        if self.dtype.kind == "f":
            return None
        if self.dtype != np.int64 or self.leaf is None:
            return np.array([[0], [255 if self.dtype == np.uint8 else 1]])
        bounds = np.stack([self.leaf.low.ravel(), self.leaf.high.ravel()])
        return bounds[:, :1] if (bounds == bounds[:, :1]).all() else bounds


class Layout:
    """:param max_rows: The room for each set's rows, if not that of training."""

    def __init__(self, policy: OnnxPolicy, max_rows: int | None) -> None:
        codec, actions, info = policy.observation_codec, policy.action_codec, policy.metadata
        if max_rows is not None and not codec.sets:
            raise ValueError(f"max_rows={max_rows} was given, but the observation has no set of rows")
        for leaf in (*codec.inputs, *actions.leaves):
            is_whole = leaf.kind != "box" or (leaf.is_whole and leaf in actions.leaves)
            if is_whole and max(np.abs(leaf.low).max(initial=0), np.abs(leaf.high).max(initial=0)) > _EXACT:
                raise ValueError(
                    f"{leaf.name!r} has whole numbers beyond {_EXACT:,}, which a C file's floats cannot hold"
                )
        example = info["examples"][0]["inputs"] | info["examples"][0]["outputs"]
        ports = {}
        for port in (*policy.session.get_inputs(), *policy.session.get_outputs()):
            axes = zip(port.shape[1:], np.shape(example[port.name])[1:], strict=False)
            shape = [1, *(max_rows or size if isinstance(axis, str) else size for axis, size in axes)]
            ports[port.name] = Port(port.name, np.dtype(_TYPES[port.type]), tuple(shape))

        #: The parts of ``observation``, and those of ``action``.
        self.inputs = [ports[name] for name in info["inputs"].values()]
        self.actions = [ports[name] for name in ("action", "parameters")[: 1 + (actions.kind == "hybrid")]]
        #: The graph's own state comes first in ``state``. Any frames follow a flag that says that there are some.
        self.n_carried = policy.state_size
        self.state_size = self.n_carried + bool(policy.frames)
        leaves = {leaf.name: leaf for leaf in codec.leaves}
        for port, key in zip(self.inputs, info["inputs"], strict=True):
            port.key, port.leaf = key, leaves.get(key)
            if policy.frames and key in policy.frames.axes:
                port.n_frames, port.n_blocks = policy.frames.n, math.prod(port.shape[: policy.frames.axes[key] + 1])
                port.kept, port.padding = self.state_size, policy.frames.padding.get(key)
                self.state_size += port.size * (port.n_frames - 1)
        self.observation_size, self.action_size = _end_to_end(self.inputs), _end_to_end(self.actions)
        #: For a log's columns that the caller must centre: the index in ``observation``, and the offset.
        self.offsets = [
            (port.start + policy.codebook.names(port.key).index(column.name), column.offset)
            for port in self.inputs
            if policy.codebook
            for column in policy.codebook.inputs
            if column.offset and column.leaf == port.key
        ]

        self.outputs = [*self.actions, ports["valid"], *([ports["next_state"]] if self.n_carried else [])]
        #: The arguments of the network's function.
        self.ports = [*self.inputs, *([ports["state"]] if self.n_carried else []), *self.outputs]
        self.array_bytes = sum(8 * math.ceil(math.prod(x.shape) * x.dtype.itemsize / 8) for x in self.ports)
        tables = [table for port in self.inputs for table in (port.bounds, port.padding) if table is not None]
        self.constant_bytes = 4 * sum(table.size for table in tables)


def _end_to_end(ports: list[Port]) -> int:
    end = 0
    for port in ports:
        port.start, end = end, end + port.size
    return end
