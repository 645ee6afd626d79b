import numpy as np

from sb3_axiom.data.fields import named
from sb3_axiom.spaces import ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "infos")


def encode(log, observation_space, action_space):
    return log.encode(ObservationCodec(describe(observation_space)), ActionCodec(describe(action_space, "action")))


def as_lists(log):
    """Every array of a log by its ``.npz`` key, in a form that ``==`` compares."""
    return {key: np.asarray(x).tolist() for name in FIELDS for key, x in named(name, getattr(log, name)).items()}
