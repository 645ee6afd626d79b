"""Making an optimiser without importing torch's compiler, which takes as long as torch itself, and 90 MB."""

from functools import partial
from inspect import unwrap
from typing import Any

import torch as th


def new_optimizer(cls: Any, parameters: Any, **options: Any) -> th.optim.Optimizer:
    """``cls(parameters, **options)``. A wrapper around ``add_param_group`` does that import, to hide from the compiler."""
    if cls not in (th.optim.Adam, th.optim.AdamW):
        return cls(parameters, **options)
    optimizer = cls.__new__(cls)
    optimizer.add_param_group = partial(unwrap(cls.add_param_group), optimizer)
    optimizer.__init__(parameters, **options)
    del optimizer.add_param_group
    return optimizer
