"""Raw observations to the floats that a features extractor takes."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_axiom.checks import suggestion
from sb3_axiom.networks.outliers import FEW, Outliers
from sb3_axiom.runtime.spaces.leaves import channels_last
from sb3_axiom.spaces import MASK_KEY, Arrays, Leaf, ObservationCodec, by_name
from sb3_axiom.spaces.description import PaddedSequence

Tensors = dict[str, th.Tensor]

#: Where the constraints keep the observation's own mask, once they have narrowed it. It marks a padded Box's rows.
OWN_MASK_KEY = "\0own mask"
#: Standardised inputs are clipped here, as VecNormalize does by default.
CLIP = 10.0
#: The ids in a grid lie below the first. Beside a value that is larger, only those below the second are taken for ids.
MANY_IDS, FEW_IDS = 64, 16
#: In a policy's state dict, which has them once for each network: a leaf's number, and the name of one of its statistics.
LEAF_KEY = re.compile(r"(?:^|\.)preprocessor\.leaves\.(\d+)\.(.+)")


class OneHot(nn.Module):
    """A discrete leaf as one-hot vectors, end to end."""

    entries: th.Tensor
    values: th.Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf = leaf
        self.width = int(leaf.counts.sum())
        self.space = spaces.MultiDiscrete(leaf.counts) if leaf.shape else spaces.Discrete(self.width)
        # Output j says whether entry `entries[j]` equals `values[j]`.
        values = [np.arange(low, low + count) for low, count in zip(leaf.low.ravel(), leaf.counts, strict=True)]
        self.register_buffer("entries", th.from_numpy(np.repeat(np.arange(leaf.size), leaf.counts)), persistent=False)
        self.register_buffer("values", th.from_numpy(np.concatenate(values)), persistent=False)

    def forward(self, values: th.Tensor) -> th.Tensor:
        values = values.reshape(-1, self.leaf.size).long()
        return ((values if self.leaf.size == 1 else values.index_select(1, self.entries)) == self.values).float()


class Affine(nn.Module):
    """Any other leaf as ``(value - shift) * scale``, with an image's channels put first."""

    shift: th.Tensor
    scale: th.Tensor

    def __init__(self, leaf: Leaf, normalize_images: bool = False) -> None:
        super().__init__()
        self.leaf, self.width = leaf, leaf.size
        self.transposes = leaf.is_image and channels_last(leaf.shape)
        self.shape = (leaf.shape[2], *leaf.shape[:2]) if self.transposes else leaf.shape or (1,)
        shift, scale = np.zeros(()), np.array(1 / 255 if leaf.is_image and normalize_images else 1.0)
        self.space: spaces.Space
        if leaf.kind == "discrete":
            shift, scale = leaf.low.reshape(self.shape), 1 / np.maximum(leaf.counts - 1, 1).reshape(self.shape)
            self.space = spaces.Box(0, 1, self.shape)
        elif leaf.kind == "binary":
            self.space = spaces.MultiBinary(self.shape)
        else:
            low, high = (self.arranged(bound[None])[0] for bound in leaf.typed_bounds())
            self.space = spaces.Box(low, high, dtype=leaf.dtype.type)
        self._shifts, self._scales = bool(shift.any()), bool((scale != 1).any())
        self.register_buffer("shift", th.tensor(shift, dtype=th.float32), persistent=False)
        self.register_buffer("scale", th.tensor(scale, dtype=th.float32), persistent=False)

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """A batch in the layout of the output."""
        return values.transpose(0, 3, 1, 2) if self.transposes else values.reshape(len(values), *self.shape)

    def _floats(self, values: th.Tensor) -> th.Tensor:
        if self.transposes:
            return values.float().permute(0, 3, 1, 2)
        return values.float() if self.leaf.shape else values.float().unsqueeze(1)

    def forward(self, values: th.Tensor) -> th.Tensor:
        values = self._floats(values)
        values = values - self.shift if self._shifts else values
        return values * self.scale if self._scales else values


class ImageOrIds(Affine):
    """Bytes for a convolution, which needs the same scale at every cell. Only their values tell pixels from ids.

    A channel of pixels is divided by 255. One of ids has its mean taken out, and keeps its steps of 1 as far as they fit.
    """

    #: For each channel: its largest value so far, and the largest below 255, which among ids marks a wall or the unknown.
    largest: th.Tensor
    largest_id: th.Tensor
    mean: th.Tensor
    count: th.Tensor
    #: Factors on the standardised entries, for an observation stage that asks for some.
    gains: th.Tensor | None

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        for name in ("shift", "scale", "largest", "largest_id", "mean"):
            self.register_buffer(name, th.full((self.shape[0], 1, 1), 1 / 255 if name == "scale" else 0.0))
        self.register_buffer("count", th.zeros(()))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return ((self._floats(values) - self.shift) * self.scale).clamp(-CLIP, CLIP)

    @property
    def is_ids(self) -> th.Tensor:
        """For each channel."""
        return (self.largest_id > 0) & ((self.largest_id < FEW_IDS) | (self.largest.max() < MANY_IDS))

    def measure(self, values: np.ndarray) -> None:
        """Merge a batch into the statistics, in place."""
        if (self.largest_id >= MANY_IDS).all():  # A picture it will stay.
            return
        values = self.arranged(values)
        ids = np.where(values < 255, values, 0)
        largest, largest_id, mean = (
            self.mean.new_tensor(x).view_as(self.mean)
            for x in (values.max(axis=(0, 2, 3)), ids.max(axis=(0, 2, 3)), ids.mean(axis=(0, 2, 3)))
        )
        self.largest.clamp_(min=largest)
        self.largest_id.clamp_(min=largest_id)
        self.count += len(values)
        self.mean.lerp_(mean, len(values) / self.count)
        self.shift.copy_(self.mean * self.is_ids)
        self.scale.copy_(th.where(self.is_ids, (CLIP / (self.largest_id + 1)).clamp(max=1), 1 / 255))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Weights that come without these, as SB3's do, were trained on bytes that were divided by 255.
        of_picture = {"scale": 1 / 255, "largest": 255, "largest_id": 254}
        for name, buffer in self.named_buffers():
            state_dict.setdefault(prefix + name, th.full_like(buffer, of_picture.get(name, 0)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Standardized(Affine):
    """A Box leaf with the mean and the standard deviation of what has been seen so far, bar outliers, taken out.

    :param keeps_ids: In a grid, or among integers, magnify no entry so far that its rare ids would all be clipped alike.
    """

    std: th.Tensor
    count: th.Tensor
    #: Factors on the standardised entries, for an observation stage that asks for some.
    gains: th.Tensor | None

    def __init__(self, leaf: Leaf, keeps_ids: bool = False) -> None:
        super().__init__(leaf)
        self.keeps_ids = keeps_ids and (len(leaf.shape) > 1 or leaf.dtype.kind in "iu")
        self.register_buffer("shift", th.zeros(self.shape))
        self.register_buffer("scale", th.ones(self.shape))
        self.register_buffer("std", th.zeros(self.shape))
        self.register_buffer("count", th.zeros(()))  # Floats, as code that perturbs a whole state dict expects.
        self.register_buffer("gains", None, persistent=False)
        self.outliers = Outliers(leaf.size)

    def forward(self, values: th.Tensor) -> th.Tensor:
        values = ((self._floats(values) - self.shift) * self.scale).clamp(-CLIP, CLIP)
        return values if self.gains is None else values * self.gains

    def measure(self, values: np.ndarray) -> None:
        """Merge a batch into the statistics, in place."""
        given = self.arranged(values).reshape(len(values), -1)
        values = given.astype(np.float32, copy=False)  # As the network gets them.
        mean, std = (x.cpu().numpy().astype(np.float64).ravel() for x in (self.shift, self.std))
        count = int(self.count)
        total, n_before = count + len(values), count - self.outliers.n_aside
        if count <= FEW:
            # Among so few an outlier could not be told, so they were held to be measured again.
            values = np.concatenate([self.outliers.held(), values])
            mean = np.sort(values, axis=0)[len(values) // 2].astype(np.float64)
            std, total, n_before = 0 * std, len(values), 0 * n_before
            self.outliers.hold(values[:0])
        deviations = self.outliers.sift(values, mean, std, total)
        n_after = total - self.outliers.n_aside
        if total <= FEW:
            self.outliers.hold(values)

        move = deviations.sum(axis=0) / n_after
        squares = n_before * std**2 + np.einsum("ij,ij->j", deviations, deviations)
        mean, std = mean + move, np.sqrt(np.maximum(squares / n_after - move**2, 0))
        # An input that has not varied beyond float32's rounding is only shifted.
        step = np.spacing(np.abs(mean).astype(np.float32))
        unit = np.where(std > 2 * step + 1e-30, std, 1)
        if self.keeps_ids:
            extents = self.outliers.extents(mean)
            unit = np.maximum(unit, extents.max(axis=0, where=extents < MANY_IDS, initial=0) / CLIP)
        for buffer, value in ((self.shift, mean), (self.std, std), (self.scale, 1 / unit)):
            buffer.copy_(th.from_numpy(value).view(self.shape))
        self.count.fill_(total)
        if not np.can_cast(given.dtype, np.float32):
            self._warn_if_rounded_away(given, std < 16 * step)

    def _warn_if_rounded_away(self, given: np.ndarray, is_narrow: np.ndarray) -> None:
        """:param is_narrow: The entries whose whole spread is a few of float32's steps."""
        if len(entries := np.flatnonzero(is_narrow)) and len(given) > FEW:
            values = given[:, entries].astype(np.float64)
            low, high = np.percentile(values, [25, 75], axis=0)
            if len(entries := entries[high - low > 64 * np.spacing(np.abs(high))]):
                entry = [int(index) for index in np.unravel_index(entries[0], self.shape)]
                warnings.warn(
                    f"observation {self.leaf.name!r} at {entry} varies too little beside its size for float32, in which "
                    "the network works, to hold it; subtract a typical value from it in the env or the log",
                    stacklevel=1,
                )


class RowWise(nn.Module):
    """A set as ``[batch, rows, width + 1]``, with one scaling for all rows, and zeros in the padding.

    The last column of a row that is present is the size of its set, as a share of the largest in training. A network could
    not extrapolate that, so a larger set gets the size ``beyond``.
    """

    #: The most rows that have been present at once, or 0 if none was counted.
    most: th.Tensor
    #: How many sets were counted, and the means of their sizes and of the sizes' squares.
    moments: th.Tensor
    #: 1 for a set that is only observed. The very largest sets are too rare to have taught a ranking, so for a set to choose
    #: from it is one deviation above the mean.
    beyond: th.Tensor

    def __init__(self, leaf: Leaf, codec: ObservationCodec, standardizes: bool) -> None:
        super().__init__()
        self.leaf, self.codec, n_rows = leaf, codec, leaf.shape[0]
        low, high = (bound.reshape(n_rows, -1)[:, : -1 if leaf.row else None] for bound in (leaf.low, leaf.high))
        row = Leaf(leaf.name, leaf.path, "box", low.shape[1:], np.dtype(np.float32), low.min(axis=0), high.max(axis=0))
        self.row = Standardized(row) if standardizes else Affine(row)
        self.space = PaddedSequence(self.row.space, n_rows)  # type: ignore[arg-type]
        for name, values in (("most", th.zeros(())), ("moments", th.zeros(3)), ("beyond", th.ones(()))):
            self.register_buffer(name, values)

    def forward(self, values: th.Tensor, mask: th.Tensor | None) -> th.Tensor:
        values = values.float().flatten(2) if values.dim() > 2 else values.float().unsqueeze(2)
        if self.leaf.row is not None:
            values, present = values[..., :-1], values[..., -1:]
        else:
            present = th.ones_like(values[..., :1]) if mask is None else mask.float().unsqueeze(2)
        size = present.sum(dim=1, keepdim=True) / th.where(self.most > 0, self.most, self.leaf.shape[0])
        return th.cat(
            [th.where(present > 0, self.row(values), 0.0), present * th.where(size > 1, self.beyond, size)], dim=2
        )

    def measure(self, observations: Arrays) -> None:
        """Merge the rows that are present into the statistics, in place."""
        present = self.codec.present(self.leaf, observations)
        sizes, (count, *means) = present.sum(axis=1), self.moments.tolist()
        mean, square = (count * np.array(means) + [sizes.sum(), sizes @ sizes]) / (count + len(sizes))
        self.moments.copy_(th.tensor([count + len(sizes), mean, square]))
        self.most.clamp_(min=int(sizes.max()))
        if self.leaf.by_row and mean:
            self.beyond.fill_(min((mean + max(square - mean**2, 0) ** 0.5) / float(self.most), 1))
        if isinstance(self.row, Standardized) and present.any():
            rows = observations[self.leaf.name][present]
            self.row.measure(rows.reshape(len(rows), -1)[:, : self.row.width])


class Preprocessor(nn.Module):
    """Encodes each leaf but the mask as SB3 would, and standardises those that are asked for.

    :param scalar_keys: Discrete leaves that enter as ``(value - start) / (n - 1)`` and not one-hot.
    :param standardized: The Box leaves to standardise.
    :param grids: The images that may hold ids, and go to a convolution.
    :param keeps_ids: See ``Standardized``.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        scalar_keys: Sequence[str],
        normalize_images: bool,
        standardized: Collection[str],
        grids: Collection[str] = (),
        keeps_ids: bool = False,
    ) -> None:
        super().__init__()
        discrete = [leaf.name for leaf in codec.inputs if leaf.kind == "discrete"]
        for key in scalar_keys:
            if key not in discrete:
                raise ValueError(
                    f"scalar_keys: {key!r} is no discrete part of the observation; {suggestion(key, discrete)}"
                )
        self.is_plain = codec.is_plain
        self.parts: dict[str, OneHot | Affine] = {}
        self.sets = {leaf.name: RowWise(leaf, codec, leaf.name in standardized) for leaf in codec.sets}
        self.chosen, self.is_masked = codec.chosen and codec.chosen.name, codec.mask is not None
        for leaf in (leaf for leaf in codec.inputs if leaf.size and not leaf.has_rows):
            if leaf.kind == "discrete" and leaf.name not in scalar_keys:
                self.parts[leaf.name] = OneHot(leaf)
            elif leaf.name in standardized:
                self.parts[leaf.name] = Standardized(leaf, keeps_ids)
            else:
                self.parts[leaf.name] = ImageOrIds(leaf) if leaf.name in grids else Affine(leaf, normalize_images)
        self.leaves = nn.ModuleList(
            [*self.parts.values(), *self.sets.values()]
        )  # A ModuleDict would refuse names such as "type" or "a.b".
        self.standardized = {name: part for name, part in self.parts.items() if isinstance(part, Standardized)}
        self.grids = {name: part for name, part in self.parts.items() if isinstance(part, ImageOrIds)}

    @property
    def space(self) -> spaces.Space:
        """The observation space as a features extractor should see it. That lacks the set which the action chooses from."""
        parts = [(name, part.space) for name, part in (self.parts | self.sets).items() if name != self.chosen]
        return parts[0][1] if self.is_plain and parts else spaces.Dict(parts)

    def forward(self, observations: th.Tensor | Tensors) -> th.Tensor | Tensors:
        """:param observations: Tensors by leaf name or, as in SB3, the one tensor of a plain observation."""
        if not isinstance(observations, dict):
            observations = dict.fromkeys([*self.parts, *self.sets], observations)
        encoded = {name: part(observations[name]) for name, part in self.parts.items()}
        encoded |= {name: part(observations[name], None) for name, part in self.sets.items() if name != self.chosen}
        return next(iter(encoded.values())) if self.is_plain else encoded

    def rows(self, observations: th.Tensor | Tensors) -> th.Tensor:
        """The set that the action chooses from."""
        observations, name = by_name(observations), str(self.chosen)
        mask = observations.get(OWN_MASK_KEY, observations.get(MASK_KEY)) if self.is_masked else None
        if self.is_masked and mask is None and self.sets[name].leaf.row is None:
            raise ValueError(
                f"the values depend on which rows of {name!r} are padding, so give the mask with them: "
                f"{{{name!r}: ..., {MASK_KEY!r}: env.action_masks()}}"
            )
        return self.sets[name](observations[name], mask)

    def measure(self, observations: Arrays) -> None:
        for name, part in (self.standardized | self.grids).items():
            part.measure(observations[name])
        for rows in self.sets.values():
            rows.measure(observations)

    @property
    def has_statistics(self) -> bool:
        """Whether what it has measured changes an input."""
        return bool(self.standardized or self.sets) or any(part.is_ids.any() for part in self.grids.values())

    def load_statistics(self, state: Tensors) -> tuple[list[str], list[str]]:
        """Load its entries of a policy's state dict. Gives the missing keys, and the unexpected.

        torch would give each leaf a look at every key, which for hundreds of leaves takes their square.
        """
        of_leaves: list[Tensors] = [{} for _ in self.leaves]
        missing, unexpected = [], []
        for key, values in state.items():
            if (found := LEAF_KEY.search(key)) and int(found[1]) < len(of_leaves):
                of_leaves[int(found[1])][found[2]] = values
            elif found:
                unexpected.append(key)
        for number, (leaf, own) in enumerate(zip(self.leaves, of_leaves, strict=True)):
            result = leaf.load_state_dict(own, strict=False)
            missing += [f"preprocessor.leaves.{number}.{key}" for key in result.missing_keys]
            unexpected += [f"preprocessor.leaves.{number}.{key}" for key in result.unexpected_keys]
        return missing, unexpected
