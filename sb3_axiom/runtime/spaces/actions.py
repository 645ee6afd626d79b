"""Actions as one float32 row: a zero-based index for each discrete branch, then each parameter in [-1, 1].

For a Box of whole numbers that range reaches half a step beyond each bound, so that every number has an equal part of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .leaves import Description, Leaf, assemble, leaves_of


class ActionCodec:
    """Converts between the environment's actions and the rows that a model learns on.

    :param description: The action space, from ``describe``.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self.leaves = leaves_of(description, "action")
        choices = [leaf for leaf in self.leaves if leaf.kind != "box"]
        boxes = [leaf for leaf in self.leaves if leaf.kind == "box"]
        self.is_nested = description["type"] in ("Dict", "Tuple")
        #: Whether the action is a row of a set, or -1 where no row is legal.
        self.by_row: bool = description.get("by_row", False)

        #: The number of actions in each branch, and where each begins when they lie end to end, as in a mask.
        self.branches = _join([leaf.counts for leaf in choices], np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.branches)])
        self.starts = _join([leaf.low for leaf in choices], np.int64)
        self.low = _join([leaf.low for leaf in boxes], np.float64)
        self.high = _join([leaf.high for leaf in boxes], np.float64)
        self.n_branches, self.n_actions, self.n_parameters = len(self.branches), int(self.offsets[-1]), len(self.low)
        self.width = self.n_branches + self.n_parameters
        if not self.width:
            raise ValueError("the action space is empty: it has neither a choice nor a parameter")
        self.kind: Literal["discrete", "continuous", "hybrid"] = (
            "continuous" if not choices else "hybrid" if boxes else "discrete"
        )
        for leaf in boxes:
            _check_box(leaf)
        self._has_starts = self.starts.any()
        #: For each parameter: whether it is a whole number, the value that -1 stands for, and the distance from that to 0.
        self.is_whole = _join([np.full(leaf.shape, leaf.is_whole) for leaf in boxes], bool)
        self.origin, self.half_span = self.low - self.is_whole / 2, (self.high - self.low + self.is_whole) / 2
        # NumPy is twice as quick where it need neither broadcast nor cast, as for one env's action.
        self._origin_row, self._half_span_row, self._high_row = self.origin[None], self.half_span[None], self.high[None]
        self._ones_row = np.ones_like(self._high_row, np.float32)

        #: Each leaf's columns in an encoded row.
        self.columns: dict[str, slice] = {}
        end = 0
        for leaf in choices + boxes:
            self.columns[leaf.name] = slice(end, end + leaf.size)
            end += leaf.size
        #: ``[actions, parameters]``: 1 where the choice owns the parameter. None where all choices share them.
        self.ownership = self._ownership(boxes) if self.kind == "hybrid" else None

    def _ownership(self, boxes: list[Leaf]) -> np.ndarray | None:
        if not self.n_parameters:
            raise ValueError("every Box of the action space is empty; use its Discrete part alone, with AxiomDQN")
        if len(boxes) == 1 and len(boxes[0].path) == 1:
            return None
        if self.n_branches > 1:
            raise ValueError(f"an action space with several choices takes one Box that they share, not {len(boxes)}")
        if len(boxes) != self.n_actions:
            raise ValueError(
                f"the action space has {self.n_actions} choices and {len(boxes)} Boxes: AxiomHybrid needs one Box for "
                "each choice (of shape (0,) for a choice with no parameters), or one beside the Discrete that all share"
            )
        return np.repeat(np.eye(self.n_actions, dtype=np.float32), [leaf.size for leaf in boxes], axis=1)

    @property
    def middle(self) -> np.ndarray:
        """One row in the environment's units: each branch's first choice, and the middle of each parameter's range."""
        return np.append(self.starts, (self.low + self.high) / 2)

    def encode(self, parts: Mapping[str, np.ndarray], clips: bool = True) -> np.ndarray:
        """Rows from each leaf's batch of values in the environment's units, unchecked.

        :param clips: Move a parameter that is out of bounds to the end of its range.
        """
        rows = np.empty((len(parts[self.leaves[0].name]), self.width), np.float32)
        for leaf in self.leaves:
            values = np.reshape(parts[leaf.name], (len(rows), leaf.size)) - leaf.low.ravel()
            if leaf.kind == "box":
                span = (leaf.high - leaf.low).ravel() + leaf.is_whole
                values = (2 * values + leaf.is_whole) / np.where(span > 0, span, 1) - 1
                values = np.clip(values, -1, 1) if clips else values
            rows[:, self.columns[leaf.name]] = values
        return rows

    def split(self, actions: Sequence[Any]) -> dict[str, np.ndarray]:
        """Each leaf's batch of values, from a sequence of the environment's actions."""
        return {leaf.name: np.array([leaf.pick(action) for action in actions]) for leaf in self.leaves}

    def decode(self, rows: np.ndarray) -> Any:
        """The environment's actions: an array, or a list of nested actions."""
        if not self.is_nested:
            return _shaped(self.leaves[0], self._in_units(rows) if self.n_parameters else self._numbered(rows))
        return self.native(self._numbered(rows[:, : self.n_branches]), self._in_units(rows[:, self.n_branches :]))

    def _numbered(self, choices: np.ndarray) -> np.ndarray:
        return choices.astype(np.int64) + self.starts if self._has_starts else choices

    def unscaled(self, scaled: np.ndarray) -> np.ndarray:
        """``[rows, parameters]`` from [-1, 1] to the environment's units, neither clipped nor rounded."""
        return self._origin_row + (scaled + self._ones_row).astype(np.float64) * self._half_span_row

    def _in_units(self, scaled: np.ndarray) -> np.ndarray:
        return np.minimum(self.unscaled(scaled), self._high_row)

    def by_leaf(self, choices: np.ndarray, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Each leaf's batch, from ``[rows, branches]`` and ``[rows, parameters]`` in the environment's units."""
        values = np.concatenate([choices, parameters], axis=1)
        return {leaf.name: _shaped(leaf, values[:, self.columns[leaf.name]]) for leaf in self.leaves}

    def native(self, choices: np.ndarray, parameters: np.ndarray) -> Any:
        """As ``decode``, from the arguments of ``by_leaf``."""
        parts = list(self.by_leaf(choices, parameters).values())
        if not self.is_nested:
            return parts[0]
        # A Discrete part is a Python integer, which every environment can index and hash with.
        columns = [
            p.tolist() if x.kind == "discrete" and not x.shape else p for x, p in zip(self.leaves, parts, strict=True)
        ]
        return list(assemble(self.description, iter(columns), len(choices)))

    def single(self, actions: Any) -> Any:
        """The one action of a batch of one, in the form that SB3's ``predict`` gives it."""
        return actions[0] if self.is_nested else actions.squeeze(axis=0)

    def check_mask(self, mask: np.ndarray) -> None:
        """Refuse a ``[rows, actions]`` mask that leaves a branch with nothing to choose."""
        if self.by_row:
            return
        legal = np.logical_or.reduceat(mask, self.offsets[:-1], axis=1)
        if not legal.all():
            row, branch = np.argwhere(~legal)[0]
            where = f" in branch {branch}" if self.n_branches > 1 else ""
            raise ValueError(f"'action_mask', row {row}: no action is legal{where}; at least one must be")

    def is_forbidden(self, mask: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """``[rows, branches]``: the choices of encoded actions that a ``[rows, actions]`` mask does not allow."""
        columns = rows[:, : self.n_branches].astype(np.int64) + self.offsets[:-1]
        if self.by_row:  # The column -1 is for no row.
            mask = np.concatenate([mask, ~mask.any(axis=1, keepdims=True)], axis=1)
        return np.take_along_axis(mask, columns, axis=1) == 0


def _join(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *(part.ravel() for part in parts)]).astype(dtype)


def _shaped(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    if leaf.is_whole:
        values = np.floor(values.astype(np.float64) + 0.5).clip(leaf.low.ravel(), leaf.high.ravel())
    return values.astype(leaf.dtype).reshape((len(values), *leaf.shape))


def _check_box(leaf: Leaf) -> None:
    name = f"the action space's Box {leaf.name!r}" if leaf.path else "the action space's Box"
    # A type's largest number stands for no bound, and beyond 2**53 a float lacks some whole numbers.
    if not (np.abs([leaf.low, leaf.high]) < (2**53 if leaf.is_whole else np.finfo(np.float32).max)).all():
        raise ValueError(f"{name} is unbounded; give it finite low and high, since actions are scaled to them")
