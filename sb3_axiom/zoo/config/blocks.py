"""Finding an environment's block in a zoo config, and bringing each way of writing it to one plain form."""

import copy
import re
from pathlib import Path
from typing import Any

from sb3_axiom import registry
from sb3_axiom.zoo.config.expressions import parse_expression
from sb3_axiom.zoo.config.names import Name, full_name, holds_class
from sb3_axiom.zoo.config.yaml_files import read_yaml

Config = dict[str, Any]

#: The keys that the zoo reads itself, with their defaults. Every other key is an argument of the algorithm.
ZOO_KEYS: Config = {
    "n_timesteps": 100_000,
    "n_envs": 1,
    "policy": "MlpPolicy",
    "normalize": False,
    "frame_stack": None,
    "env_wrapper": None,
    "vec_env_wrapper": None,
    "callback": None,
    "env_kwargs": None,
    "monitor_kwargs": None,
    "noise_type": None,
    "noise_std": None,
}
CLASS_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")
_SIZE_KEY = re.compile(r"^n_|_(arch|size|dim|steps)$|^(pi|vf|qf)$")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?")


def _blocks(path: Path) -> dict[str, Any]:
    if path.suffix == ".py":
        raise ValueError(f"{path}: a config in Python would have to be run; write it as YAML")
    blocks = read_yaml(path)
    if not isinstance(blocks, dict) or not blocks:
        raise ValueError(f"{path}: expected a block of hyperparameters under each environment's id")
    # A run's own config.yml, or what --dry-run prints, is one block without a name.
    if "n_timesteps" in blocks or "policy" in blocks:
        return {"default": blocks}
    return {str(name): block for name, block in blocks.items()}


def find_block(algo: str, env_id: str, atari: bool, path: Path | None = None) -> tuple[Path | None, Config]:
    """The file and the block for an environment: its own, else ``atari`` for an Atari game, else ``default``.

    :param path: The file to look in. Without one, the installed configs are searched, and an environment that none of
        them covers gets an empty block.
    """
    installed = [folder / f"{algo}.yml" for folder in registry.zoo_config_folders()]
    files = {file: _blocks(file) for file in ([path] if path else filter(Path.is_file, installed))}
    for name in [env_id, *(["atari"] if atari else []), "default"]:
        for file, blocks in files.items():
            if name in blocks:
                if not isinstance(blocks[name], dict):
                    raise ValueError(f"{file}: {name} must have 'key: value' lines indented under it")
                return file, {str(key): value for key, value in blocks[name].items()}
    if path:
        raise ValueError(f"{path}: no block for {env_id} and no default; there are: {', '.join(files[path])}")
    return None, {}


def tidy(block: Config, folder: Path) -> Config:
    """A block with its keyword strings read, its class names in full, and its paths absolute.

    :param folder: What a relative path starts from.
    """
    config = {}
    for key, value in block.items():
        try:
            config[key] = _tidy_value(key, value, folder)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return config


def _tidy_value(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, str):
        value = value if isinstance(value, Name) else value.strip()
        if key.endswith("_kwargs") or key == "normalize" or value == "None" or value.startswith(("dict(", "[", "(")):
            value = parse_expression(value)
    if key.endswith("_kwargs") and not isinstance(value, dict | None):
        raise ValueError(f'expected a mapping or "dict(...)", not {value!r}')
    if key in CLASS_LISTS:
        return [_class_entry(entry) for entry in (value if isinstance(value, list) else [value]) if entry is not None]
    if key in ("demos", "demos.path"):
        return _source(value, folder)
    return value if key.startswith(("env_kwargs", "demos.")) else _plain(value, key.rpartition(".")[2])


def _source(value: Any, folder: Path) -> Any:
    """Logged steps in any form that ``Transitions.load`` takes, with each file's path made absolute."""
    if isinstance(value, list | tuple):
        return [_source(part, folder) for part in value]
    if isinstance(value, dict):
        options = {key: None if part == "None" else part for key, part in value.items()}
        return options | ({"path": _source(value["path"], folder)} if "path" in value else {})
    if not isinstance(value, str):
        return value
    path = folder / Path(value).expanduser()
    if path.suffix and ":" not in value and not path.exists():
        raise ValueError(f"there is no file {path}")
    return str(path.resolve()) if path.exists() else value  # Otherwise a Minari id, or a plugin's source.


def _class_entry(entry: Any) -> Any:
    if isinstance(entry, str):
        return full_name(entry)
    if isinstance(entry, dict) and len(entry) == 1:
        ((name, kwargs),) = entry.items()
        kwargs = parse_expression(kwargs) if isinstance(kwargs, str) else kwargs
        if isinstance(name, str) and isinstance(kwargs, dict | None):
            return {full_name(name): kwargs} if kwargs else full_name(name)
    raise ValueError(f"expected a class's name, with any arguments indented under it, not {entry!r}")


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _plain(part, str(name)) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, key) for part in value]
    if value == "None":
        return None
    if isinstance(value, str) and holds_class(key):
        return full_name(value)
    return as_number(value, int) if _SIZE_KEY.search(key) else value


def as_number(value: Any, kind: type) -> Any:
    """Any spelling of a number as a float, or as an int if it is whole and ``kind`` is int. The rest is unchanged."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value.replace("_", ""))
    if kind is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def override(config: Config, changes: Config) -> Config:
    """``config`` with some keys replaced. ``policy_kwargs.net_arch`` replaces one key inside a mapping."""
    changed = copy.deepcopy(config)
    for path, value in changes.items():
        *parents, key = path.split(".")
        place = changed
        for parent in parents:
            place[parent] = {} if place.get(parent) in (None, True, False) else place[parent]
            if not isinstance(place[parent], dict):
                raise ValueError(f"cannot set {path}, because {parent} is not a mapping")
            place = place[parent]
        place[key] = value
    return changed
