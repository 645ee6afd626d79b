"""The features extractors behind the three policy names."""

from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_axiom.networks.layers import submodule
from sb3_axiom.networks.preprocessing import Preprocessor, Tensors
from sb3_axiom.networks.rows import RowEncoder
from sb3_axiom.runtime.spaces.leaves import channels_last
from sb3_axiom.spaces import by_name
from sb3_axiom.spaces.description import PaddedSequence

#: The shortest side that the Nature CNN's three convolutions leave something of.
NATURE_MIN_SIDE = 36
#: ``MultiInputPolicy`` flattens an image with at most this many cells.
SMALL_GRID_CELLS = 16 * 16


def is_small_grid(shape: tuple[int, ...]) -> bool:
    height, width = shape[:2] if channels_last(shape) else shape[1:]
    return height * width <= SMALL_GRID_CELLS


def is_large_grid(shape: tuple[int, ...]) -> bool:
    """Whether two of its axes are long enough for the Nature CNN."""
    return sum(side >= NATURE_MIN_SIDE for side in shape) >= 2


def _covering_padding(side: int) -> int:
    """The least with which the Nature CNN reads a whole side. It reads 36 cells and then 8 at a time, and drops the rest."""
    return next(padding for padding in range(8) if (side + 2 * padding - NATURE_MIN_SIDE) % 8 <= padding)


class FlatExtractor(BaseFeaturesExtractor):
    """Every part of the observation, flattened and joined."""

    def __init__(self, observation_space: spaces.Space) -> None:
        parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
        super().__init__(observation_space, int(sum(map(get_flattened_obs_dim, parts))))

    def forward(self, observations: th.Tensor | Tensors) -> th.Tensor:
        if isinstance(observations, dict):
            return th.cat([part.flatten(1) for part in observations.values()], dim=1)
        return observations.flatten(1)


class NoFeatures(BaseFeaturesExtractor):
    """For an observation that is only the set which the action chooses from. It is never called."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, 1)
        self._features_dim = 0


class GridExtractor(BaseFeaturesExtractor):
    """Convolutions over a grid of any size, dtype and channel order.

    A large grid gets the Nature CNN (Mnih et al. 2015). One that is too small for it gets 3×3 convolutions, with a
    stride of 2 for as long as it is not small.

    :param features_dim: 512 after the Nature CNN and 128 otherwise, by default.
    :param pads: Pad a large grid where the Nature CNN would not see its last rows or columns, of which it drops up to 7.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int | None = None, pads: bool = False) -> None:
        shape = observation_space.shape or ()
        if not isinstance(observation_space, spaces.Box | spaces.MultiBinary) or len(shape) not in (2, 3):
            raise ValueError(
                f"CnnPolicy needs a Box with two or three axes, not {observation_space}; use MlpPolicy for vectors "
                "and discrete spaces, and MultiInputPolicy for a Dict or Tuple"
            )
        # An image already has its channels first.
        transposes = len(shape) == 3 and not is_image_space(observation_space) and channels_last(shape)
        grid = (shape[2], *shape[:2]) if transposes else (1, *shape)[-3:]
        is_large = is_large_grid(grid[1:])
        super().__init__(observation_space, features_dim or (512 if is_large else 128))
        self.transposes, self.grid, self.is_padded = transposes, grid, False
        if is_large:
            top, left = (_covering_padding(side) * pads for side in grid[1:])
            padded = spaces.Box(0, 1, (grid[0], grid[1] + 2 * top, grid[2] + 2 * left))
            nature = NatureCNN(padded, self.features_dim, normalized_image=True)
            nature.cnn[0].padding, self.is_padded = (top, left), bool(top or left)  # type: ignore[assignment]
            self.cnn, self.linear = nature.cnn, nature.linear
            return
        channels, height, width = grid
        layers: list[nn.Module] = []
        while height * width > SMALL_GRID_CELLS:
            layers += [nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.ReLU()]
            channels, height, width = 16, (height + 1) // 2, (width + 1) // 2
        padding = int(min(height, width) < 5)
        self.cnn = nn.Sequential(*layers, nn.Conv2d(channels, 16, 3, padding=padding), nn.ReLU(), nn.Flatten())
        n_flat = 16 * (height - 2 + 2 * padding) * (width - 2 + 2 * padding)
        self.linear = nn.Sequential(nn.Linear(n_flat, self.features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        if observations.dim() == 3:
            observations = observations.unsqueeze(1)
        return self.linear(self.cnn(observations.permute(0, 3, 1, 2) if self.transposes else observations))


#: The extractors that end in a dense layer of their own.
CNNS = (GridExtractor, NatureCNN)


class MultiInputExtractor(BaseFeaturesExtractor):
    """Convolutions for each image that is more than a small grid, everything else flattened, and all of it joined.

    :param cnn_output_dim: The number of features from each such image.
    :param normalized_image: As in SB3: take any Box with three axes for an image.
    :param pads: As in ``GridExtractor``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        pads: bool = False,
    ) -> None:
        parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
        extractors = [
            GridExtractor(part, cnn_output_dim, pads)
            if is_image_space(part, normalized_image=normalized_image) and not is_small_grid(part.shape or ())
            else FlatExtractor(part)
            for part in parts
        ]
        super().__init__(observation_space, sum(extractor.features_dim for extractor in extractors))
        self.extractors = nn.ModuleList(extractors)

    def forward(self, observations: th.Tensor | Tensors) -> th.Tensor:
        parts = observations.values() if isinstance(observations, dict) else [observations]
        return th.cat([extractor(part) for extractor, part in zip(self.extractors, parts, strict=True)], dim=1)


class SetExtractor(BaseFeaturesExtractor):
    """The features of all other parts of the observation, and a summary of each set, whose rows see those features.

    :param make_extractor: Gives the features extractor for the space of the other parts.
    :param make_encoder: Gives a ``RowEncoder``, for the width of a row and that of those features.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        make_extractor: Callable[[spaces.Space], BaseFeaturesExtractor],
        make_encoder: Callable[[int, int], RowEncoder],
    ) -> None:
        parts = by_name(getattr(observation_space, "spaces", observation_space))
        sets = {name: part for name, part in parts.items() if isinstance(part, PaddedSequence)}
        rest = [(name, part) for name, part in parts.items() if name not in sets]
        extractor = make_extractor(spaces.Dict(rest)) if rest else None
        n_common = extractor.features_dim if extractor else 0
        encoders = [make_encoder(part.shape[1], n_common) for part in sets.values()]
        super().__init__(observation_space, n_common + sum(x.summary_dim + x.width for x in encoders))
        self.names, self.extractor, self.encoders = list(sets), extractor, nn.ModuleList(encoders)

    def forward(self, observations: th.Tensor | Tensors) -> th.Tensor:
        rest = dict(by_name(observations))
        sets = [rest.pop(name) for name in self.names]
        common = self.extractor(rest) if self.extractor else None
        features = [] if common is None else [common]
        for encoder, rows in zip(self.encoders, sets, strict=True):
            embeddings, summary = encoder(rows, common)
            # One row may be all that matters, such as the nearest obstacle. The padding's zeros take part, so a 0 always must.
            features += [summary, embeddings.amax(dim=1).relu() if rows.shape[1] else embeddings.sum(dim=1)]
        return th.cat(features, dim=1)


def only_flattens(extractor: BaseFeaturesExtractor) -> bool:
    """Whether the features are just the preprocessed leaves, end to end."""
    plain = (
        FlatExtractor,
        FlattenExtractor,
        MultiInputExtractor,
        CombinedExtractor,
        nn.Flatten,
        nn.ModuleList,
        nn.ModuleDict,
    )
    return all(type(module) in plain for module in extractor.modules())


class Encoder(nn.Module):
    """Raw observations to features. All of a policy's encoders share one preprocessor."""

    preprocessor: Preprocessor = submodule()
    features_extractor: BaseFeaturesExtractor = submodule()

    def __init__(self, preprocessor: Preprocessor, extractor: BaseFeaturesExtractor) -> None:
        super().__init__()
        self.preprocessor, self.features_extractor = preprocessor, extractor
        self.features_dim = extractor.features_dim

    def forward(self, observations: Any) -> th.Tensor:
        return self.features_extractor(self.preprocessor(observations))
