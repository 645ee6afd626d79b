"""Observations as a flat mapping from names to batches of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .leaves import Description, Leaf, Path, children, leaves_of, numbers
from .sets import as_tables, check_count, first_item, stacked, without_flags

Arrays = dict[str, np.ndarray]

PLAIN_KEY = "obs"
MASK_KEY = "action_mask"


def by_name(value: Any) -> dict[str, Any]:
    """What has a part for each leaf, or a plain observation's one part under its name."""
    return value if isinstance(value, dict) else {PLAIN_KEY: value}


class ObservationCodec:
    """Names the arrays of an observation, and checks those that a caller gives.

    :param description: The observation space, from ``describe``.
    """

    def __init__(self, description: Description) -> None:
        keys = {key for key, part in children(description) or () if children(part) is None}
        if keys == {PLAIN_KEY, MASK_KEY} and len(description["spaces"]) == 2 and "paths" not in description:
            # The form that wrap_env gives a plain observation, put together by hand.
            description = {**description, "paths": {PLAIN_KEY: [], MASK_KEY: [MASK_KEY]}}
        self.description = description
        self.leaves = leaves_of(description, PLAIN_KEY)
        self.is_dict = description["type"] == "Dict"
        self.mask = next((leaf for leaf in self.leaves if leaf.name == MASK_KEY), None)
        #: What the network sees: every leaf but the mask.
        self.inputs = [leaf for leaf in self.leaves if leaf is not self.mask]
        #: Whether the environment's own observation is one array, whatever mask was put beside it.
        self.is_plain = len(self.inputs) == 1 and not self.inputs[0].path
        #: The sets of rows, and the one that the action chooses from.
        self.sets = [leaf for leaf in self.inputs if leaf.has_rows]
        self.chosen = next((leaf for leaf in self.sets if leaf.by_row), None)
        self._with_rows = [leaf for leaf in self.leaves if leaf.has_rows]
        is_box = self.is_plain and self.inputs[0].kind == "box" and not (self.sets or self.inputs[0].is_image)
        self._box_shape = self.inputs[0].shape if is_box else None

    def to_arrays(self, observations: Any) -> Arrays:
        """A VecEnv's batch by leaf name, unchecked."""
        return observations if self.is_dict else {PLAIN_KEY: observations}

    def from_arrays(self, arrays: Mapping[str, Any]) -> Any:
        """The inverse of ``to_arrays``."""
        return arrays if self.is_dict else arrays[PLAIN_KEY]

    def nested(self, values: Mapping[str, Any]) -> Any:
        """One observation in the environment's own nesting, from its leaves by name. Only a Dict keeps its mask."""
        is_dict = not self.is_plain and isinstance(self.inputs[0].path[0], str)
        return _nest([(x.path, without_flags(x, values[x.name])) for x in (self.leaves if is_dict else self.inputs)])

    def batch(
        self, observation: Any, action_masks: Any = None, n_actions: int | None = None, pads: bool = True
    ) -> tuple[Arrays, bool]:
        """Check one observation, a batch or a list of observations, flat or nested.

        :param action_masks: Takes the place of the observation's own mask.
        :param n_actions: The length of a mask, where one is welcome although the space has none.
        :param pads: Give each set at least the rows that it has in training. Otherwise it has those of the batch's longest.
        :return: Each leaf with a batch axis, the mask as booleans, and whether the input was a batch.
        """
        is_usual = type(observation) is np.ndarray and observation.shape == self._box_shape and action_masks is None
        # A sum of squares is the quickest test that every entry is a finite float32.
        if is_usual and observation.dtype.char in "fd" and np.vdot(observation, observation) < 1e38:
            return {self.inputs[0].name: observation[None].astype(np.float32, "C")}, False
        observation = self._stacked(observation)
        arrays, leading, counts = {}, {}, list[int]()
        for leaf in self.inputs:
            value = self._find(leaf, observation)
            if leaf.has_rows:
                tables, is_batch = as_tables(leaf, value)
                counts = list(map(len, tables)) if leaf is self.chosen else counts
                value, size = self._joined(leaf, tables, pads), len(tables) if is_batch else None
            else:
                value, size = _as_batch(leaf, value)
            arrays[leaf.name], leading[leaf.name] = _checked(leaf, value, size), size
        sizes = set(leading.values())
        if len(sizes) > 1:
            found = ", ".join(f"{name!r} has {'no batch axis' if n is None else n}" for name, n in leading.items())
            raise ValueError(f"the observation's parts disagree on the batch size: {found}")
        size = sizes.pop()
        if action_masks is None and isinstance(observation, Mapping):
            action_masks = observation.get(MASK_KEY)
        if action_masks is not None:
            width = self.mask.size if self.mask else n_actions
            if self.chosen is not None:
                width = arrays[self.chosen.name].shape[1]
                action_masks = _masks_of_rows(self.chosen, action_masks, counts, width)
            arrays[MASK_KEY] = _as_mask(action_masks, 1 if size is None else size, width)
        return arrays, size is not None

    def _joined(self, leaf: Leaf, tables: list[np.ndarray], pads: bool) -> np.ndarray:
        can_pad = leaf.row is not None or self.mask is not None
        if not can_pad and (len(set(map(len, tables))) > 1 or not len(tables[0])):
            raise ValueError(
                f"observation {leaf.name!r} is a Box with no mask, so it needs a row, and as many in each observation of a "
                "batch; for other sets, train with a mask or on a Sequence"
            )
        return stacked(tables, leaf.shape[0] if pads and can_pad else 0)

    def for_training(self, arrays: Arrays) -> Arrays:
        """A batch with its sets, and their mask, padded as in training. One with more rows than that is refused."""
        fitted = arrays
        for leaf in self._with_rows:
            if getattr(arrays[leaf.name], "shape", ())[1:] == leaf.shape:
                continue
            if leaf is self.mask:
                tables = list(arrays[leaf.name])
            else:
                tables, _ = as_tables(leaf, arrays[leaf.name])
                is_used = self.present(leaf, {**arrays, leaf.name: stacked(tables)})
                check_count(leaf, int(np.max(is_used.nonzero()[1], initial=-1)) + 1, leaf.by_row)
            fitted = {**fitted, leaf.name: stacked(tables, leaf.shape[0])[:, : leaf.shape[0]]}
        return fitted

    def present(self, leaf: Leaf, arrays: Arrays) -> np.ndarray:
        """``[batch, rows]``: which rows of a set are no padding."""
        if leaf.row is not None:
            return arrays[leaf.name][..., -1] != 0
        return np.ones(arrays[leaf.name].shape[:2], bool) if self.mask is None else arrays[MASK_KEY] != 0

    def legal_rows(self, arrays: Arrays) -> np.ndarray:
        """``[batch, rows]``: which rows the action may be."""
        assert self.chosen is not None
        return self.present(self.chosen, arrays) & (arrays.get(MASK_KEY, 1) != 0)

    def _stacked(self, value: Any) -> Any:
        """A list of whole observations as one batch by leaf name. Anything else is returned as it is."""
        is_tuple = not self.is_plain and isinstance(self.inputs[0].path[0], int)
        kinds = (Mapping, tuple) if is_tuple else (Mapping,)
        if not (isinstance(value, list) and value and all(isinstance(row, kinds) for row in value)):
            return value
        stacked = {leaf.name: [self._find(leaf, row) for row in value] for leaf in self.inputs}
        if all(isinstance(row, Mapping) and MASK_KEY in row for row in value):
            stacked[MASK_KEY] = [row[MASK_KEY] for row in value]
        return stacked

    def require_mask(self, arrays: Arrays) -> None:
        """Refuse to act without a mask if the space has one."""
        if self.mask is not None and MASK_KEY not in arrays:
            raise ValueError(
                f"this model was trained with action masks, and the observation has no {MASK_KEY!r}: pass "
                "action_masks=env.action_masks(), or wrap the env (an evaluation env too) with sb3_axiom.wrap_env"
            )

    def _find(self, leaf: Leaf, observation: Any) -> Any:
        if isinstance(observation, Mapping) and leaf.name in observation:
            return observation[leaf.name]
        try:
            value = leaf.pick(observation)
            if not isinstance(value, Mapping) and not _is_reset_pair(value):
                return value
        except LookupError:
            pass
        if _is_reset_pair(observation):
            raise ValueError("the observation is the pair that env.reset() returns; unpack it: obs, info = env.reset()")
        given = f"the keys {list(observation)}" if isinstance(observation, Mapping) else type(observation).__name__
        raise ValueError(f"the observation has no {leaf.name!r}: it needs {[x.name for x in self.inputs]}, got {given}")


def _nest(parts: list[tuple[Path, Any]]) -> Any:
    if not parts[0][0]:
        return parts[0][1]
    keys = dict.fromkeys(path[0] for path, _ in parts)
    built = {key: _nest([(path[1:], value) for path, value in parts if path[0] == key]) for key in keys}
    return tuple(built.values()) if list(keys) == list(range(len(keys))) else built


def _is_reset_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)


def _as_batch(leaf: Leaf, value: Any) -> tuple[np.ndarray, int | None]:
    # As in SB3, an image may come in the other channel order, from a VecTransposeImage for one.
    array = leaf.turned(numbers(leaf.name, value))
    if array.shape == leaf.shape:
        return array[None], None
    if array.ndim and array.shape[1:] == leaf.shape:
        return array, len(array)
    batched = ", ".join(map(str, ("batch", *leaf.shape)))
    raise ValueError(f"observation {leaf.name!r} has shape {array.shape}; expected {leaf.shape} or ({batched})")


def _checked(leaf: Leaf, array: np.ndarray, size: int | None) -> np.ndarray:
    if fault := leaf.first_fault(array):
        raise ValueError(f"observation {leaf.name!r}{'' if size is None else f', row {fault[0]}'}: {fault[1]}")
    dtype = np.int64 if leaf.kind == "discrete" else np.uint8 if leaf.is_image else np.float32
    return array.astype(dtype, "C")  # A copy: torch refuses a reversed view, even of one element.


def _masks_of_rows(leaf: Leaf, value: Any, counts: list[int], width: int) -> np.ndarray:
    """Masks for sets with these numbers of rows, padded alike. A Sequence's may also be as long as the action space."""
    is_batch = first_item(value) is not None and np.ndim(value[0]) > 0
    masks = [numbers(MASK_KEY, mask).ravel() for mask in (value if is_batch else [value])]
    lengths = [
        count if leaf.row and count <= len(x) == leaf.shape[0] else len(x)
        for x, count in zip(masks, counts, strict=False)
    ]
    if len(masks) != len(counts):
        raise ValueError(f"{MASK_KEY!r} has {len(masks)} mask(s), for {len(counts)} observation(s); give one for each")
    if lengths != counts:
        raise ValueError(
            f"{MASK_KEY!r} needs an entry for each row of {leaf.name!r}: that has {str(counts)[1:-1]:.80} rows, and the "
            f"mask {str(list(map(len, masks)))[1:-1]:.80} entries"
        )
    return stacked(masks, width)[:, :width]


def _as_mask(value: Any, rows: int, width: int | None) -> np.ndarray:
    if width is None:
        raise ValueError(f"{MASK_KEY!r} was given, but this model's actions have no discrete choice to mask")
    mask = numbers(MASK_KEY, value)
    if mask.size != rows * width or (rows > 1 and len(mask) != rows):
        raise ValueError(f"{MASK_KEY!r} has shape {mask.shape}; expected {width} entries for each of {rows} row(s)")
    if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"{MASK_KEY!r} must hold only 0 and 1, with 1 for a legal action; is it a list of indices, or "
            "among VecNormalize's norm_obs_keys?"
        )
    return mask.astype(bool, "C").reshape(rows, width)
