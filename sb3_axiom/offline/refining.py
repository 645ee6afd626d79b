"""A network on the residuals of the ridge regression, for what that is too stiff to fit."""

import numpy as np
import torch as th

from sb3_axiom.offline.ensemble import BATCH_SIZE, Ensemble, Trainer, in_chunks
from sb3_axiom.offline.ridge import N_FOLDS, OutcomeModel

MAX_UPDATES, MAX_EPOCHS = 3000, 40


class Refinement:
    """It has the regression's form, a level and effects, and one member for each fold. Only what helps on unseen rows is kept.

    :param surprises: ``[rows, terms]``: the action's terms, less what the state foretells of them.
    """

    def __init__(self, model: OutcomeModel, surprises: th.Tensor, errors: th.Tensor, rng: np.random.Generator) -> None:
        n_rows, scale, folds = len(errors), float(errors.std()) or 1.0, model.folds
        features, targets = model.logged.features, errors / scale
        network = Ensemble(N_FOLDS, features.shape[1], 1 + surprises.shape[1])
        network.reset(rng)

        def loss(rows: th.Tensor) -> th.Tensor:
            outputs = network(features[rows])
            return (outputs[..., 0] + (outputs[..., 1:] * surprises[rows]).sum(dim=2) - targets[rows]).square().mean()

        pools = [np.flatnonzero(folds != fold) for fold in range(N_FOLDS)]
        Trainer(network, loss).train(pools, min(MAX_EPOCHS * n_rows // BATCH_SIZE + 100, MAX_UPDATES), rng)
        unseen, pooled = th.zeros(2, n_rows, 1 + surprises.shape[1])
        for rows in np.array_split(np.arange(n_rows), n_rows // 20_000 + 1):
            outputs = th.from_numpy(scale * in_chunks(lambda at: network(features[at]), rows, N_FOLDS))
            unseen[rows], pooled[rows] = outputs[folds[rows], rows - rows[0]], outputs.mean(dim=0)
        level, effect = unseen[:, 0], (unseen[:, 1:] * surprises).sum(dim=1)
        shares = [float((x @ errors / (x @ x + 1e-30)).clamp(0, 1)) for x in (level, effect)]
        #: What is still unexplained.
        self.errors = errors - shares[0] * level - shares[1] * effect
        #: ``[rows, terms]`` to add to the effects: by the member that did not see the row, and by all.
        self.unseen, self.pooled = shares[1] * unseen[:, 1:], shares[1] * pooled[:, 1:]
