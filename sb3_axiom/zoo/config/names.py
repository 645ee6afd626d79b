"""Classes and functions that a config names, and importing them."""

import pkgutil
from typing import Any

# The short names that RL Zoo's configs may use without saying where they live.
_SHORT_NAMES = {
    "nn": "torch.nn",
    "th": "torch",
    "np": "numpy",
    "gym": "gymnasium",
    "HerReplayBuffer": "stable_baselines3.HerReplayBuffer",
    "RMSpropTFLike": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}


class Name(str):
    """A dotted name that was written without quotes, and so stands for the object and not for text."""


class StoredObject(str):
    """The class of an object in RL Zoo's record of a run. It would take running the file to make the object."""


def full_name(name: str) -> str:
    """``nn.ReLU`` as ``torch.nn.ReLU``."""
    first, dot, rest = name.strip().partition(".")
    return _SHORT_NAMES.get(first, first) + dot + rest


def holds_class(key: object) -> bool:
    """Whether text under this key names an object, as under ``activation_fn`` and ``optimizer_class``."""
    return isinstance(key, str) and key.endswith(("_class", "_cls", "_fn"))


def import_name(name: str) -> Any:
    """The object with this name, which is dotted or ``module:name``."""
    if not {".", ":"} & {*full_name(name)}:
        raise ValueError(f"cannot import {name!r}: give a class's full name (package.module.Class), or quote text")
    try:
        return pkgutil.resolve_name(full_name(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {name!r}: {error}") from error


def import_names(value: Any, key: object = None, any_text: bool = False) -> Any:
    """A copy of a config's value, with each name in it replaced by the object.

    :param any_text: The keys are the user's own, so a word under one such as ``ship_class`` is text.
    """
    if isinstance(value, dict):
        return {key: import_names(part, key, any_text) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(import_names(part, None, any_text) for part in value)
    if isinstance(value, StoredObject):
        raise ValueError(f"RL Zoo stored {key or 'an argument'} as a Python object ({value}), which is not read here")
    is_name = isinstance(value, str) and holds_class(key) and not (any_text and "." not in full_name(value))
    return import_name(value) if is_name or isinstance(value, Name) else value
