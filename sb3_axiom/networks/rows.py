"""One small network for all the rows of a set, whatever their order and their number (Deep Sets; Zaheer et al. 2017)."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.networks.layers import LayerStyle, Linear
from sb3_axiom.networks.preprocessing import OneHot, Preprocessor


class RowEncoder(nn.Module):
    """Embeds each row, beside the features that all rows have in common, and sums the set up.

    The summary is the embeddings' mean, their sum and the set's size. The sum is the mean times the size that ``RowWise``
    gives, so a set that is larger than any in training looks like a sample of itself, and nothing leaves its range.
    """

    def __init__(self, n_columns: int, n_common: int, widths: Sequence[int], style: LayerStyle) -> None:
        super().__init__()
        self.layers = style.stack(n_columns, widths)
        self.common = nn.Linear(n_common, widths[0], bias=False) if n_common else None
        self.width, self.summary_dim = widths[-1], 2 * widths[-1] + 1

    def forward(self, rows: th.Tensor, common: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """``[batch, rows, width]`` embeddings, which are 0 in the padding, and the ``[batch, summary_dim]`` summary.

        :param rows: As ``RowWise`` gives them.
        """
        first, *others = self.layers
        hidden, sizes = first(rows), rows[..., -1:]
        if self.common is not None:
            hidden = hidden + self.common(common).unsqueeze(1)
        for layer in others:
            hidden = layer(hidden)
        present = (sizes > 0).float()
        hidden, count = hidden * present, present.sum(dim=1).clamp(min=1)
        mean, size = hidden.sum(dim=1) / count, sizes.sum(dim=1) / count
        return hidden, th.cat([mean, 2 * size * mean, size], dim=1)


class RowsInContext(nn.Module):
    """Gives each row the features from which a shared network values it: its embedding, scaled and shifted by a context.

    The context comes from the set's summary and the common features (FiLM; Perez et al. 2018).
    """

    #: On the scale and the shift. The ranking then starts alike in every context, and the rare ones learn from the common.
    GAIN = 0.3

    def __init__(self, n_columns: int, n_common: int, widths: Sequence[int], style: LayerStyle) -> None:
        super().__init__()
        self.encoder = RowEncoder(n_columns, n_common, widths, style)
        self.features_dim, self.context_dim = self.encoder.width, 2 * self.encoder.width
        self.context = style.stack(self.encoder.summary_dim + n_common, [self.context_dim])
        self.scale, self.shift = (Linear(self.context_dim, self.features_dim) for _ in range(2))

    def forward(self, rows: th.Tensor, common: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """The ``[batch, rows, features_dim]`` embeddings, and the ``[batch, context_dim]`` context."""
        embeddings, summary = self.encoder(rows, common)
        return embeddings, self.context(summary if common is None else th.cat([summary, common], dim=1))

    def join(self, embeddings: th.Tensor, context: th.Tensor) -> th.Tensor:
        """``[batch, rows, features_dim]``, for any of the embeddings."""
        scale, shift = (self.GAIN * layer(context).unsqueeze(1) for layer in (self.scale, self.shift))
        return th.addcmul(shift, embeddings, 1 + scale)


class Components(nn.Module):
    """Flat features as one row for each component: its own entries, those common to all, and a learned embedding.

    :param widths: With any, the rows go through ``RowsInContext``, so that each component sees a summary of all.
    """

    EMBEDDING_DIM = 4
    columns: th.Tensor

    def __init__(self, preprocessor: Preprocessor, n_components: int, widths: Sequence[int], style: LayerStyle) -> None:
        super().__init__()
        tables, start, any_own = [], 0, False
        for name, part in preprocessor.parts.items():
            columns = np.arange(start, start + part.width)
            start += part.width
            if part.leaf.shape[:1] != (n_components,) or part.leaf.is_image:
                tables.append(np.tile(columns, (n_components, 1)))
                continue
            if isinstance(part, OneHot) and np.ptp(part.leaf.counts.reshape(n_components, -1), axis=0).any():
                raise ValueError(f"shared_components needs the same number of values for each component in {name!r}")
            tables.append(columns.reshape(n_components, -1))
            any_own = True
        if not any_own:
            shapes = {name: part.leaf.shape for name, part in preprocessor.parts.items()}
            raise ValueError(
                f"shared_components needs an observation with one entry or row for each of the action's {n_components} "
                f"components, but its shapes are {shapes}"
            )
        self.register_buffer("columns", th.from_numpy(np.concatenate(tables, axis=1)), persistent=False)
        self.embedding = nn.Parameter(0.1 * th.randn(n_components, self.EMBEDDING_DIM))
        n_columns = self.columns.shape[1] + self.EMBEDDING_DIM
        self.rows = RowsInContext(n_columns + 1, 0, widths, style) if widths else None
        self.n_components, self.features_dim = n_components, self.rows.features_dim if self.rows else n_columns

    def forward(self, features: th.Tensor) -> th.Tensor:
        own = features.index_select(1, self.columns.flatten()).reshape(-1, *self.columns.shape)
        # Repeated and not expanded, since the tract runtime cannot load the export of that.
        rows = th.cat([own, self.embedding.repeat(own.shape[0], 1, 1)], dim=2)
        if self.rows is not None:
            rows = self.rows.join(*self.rows(th.cat([rows, th.ones_like(rows[..., :1])], dim=2)))
        return rows.reshape(-1, self.features_dim)
