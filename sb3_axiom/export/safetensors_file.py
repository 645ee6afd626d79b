"""A whole model as weights and JSON, with no pickle. ``docs/deployment.md`` describes the file."""

import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_axiom.checks import check_names
from sb3_axiom.export.attributes import NeedsPickleError, decode, encode
from sb3_axiom.export.models import check_model, model_info
from sb3_axiom.files import PathLike, atomic_write, check_format_version
from sb3_axiom.learner import own_layers
from sb3_axiom.learner.summary import LOCAL
from sb3_axiom.policies.base import uncompiled
from sb3_axiom.runtime.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, verify_checksum, with_checksum
from sb3_axiom.runtime.policy import METADATA_KEY
from sb3_axiom.stock.views import is_axiom, view_of

SAFETENSORS_FORMAT = 3
#: Attributes that belong to the episodes under way, that setting the model up makes again, or that are in the state.
_TRANSIENT = (
    *("_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer", "ep_success_buffer", "start_time"),
    *("_last_state", "lr_schedule", "ent_coef_optimizer", "env_pipeline", "_saved_statistics"),
)
#: Without these there is no network to put the weights in, or it would act otherwise.
_ESSENTIAL = ("policy_class", "policy_kwargs", "constraints", "observation_stages")


def save_safetensors(model: BaseAlgorithm, path: PathLike) -> Path:
    """Write a model's weights, settings, counters and ``VecNormalize`` statistics, with no pickle.

    The optimisers' state and the replay buffer are not stored. Nor is code, such as a lambda for a schedule or a trap
    function: a warning names each such setting, and ``load_safetensors`` takes it as a keyword.

    :param model: One of ours, or of SB3's or sb3-contrib's own.
    :param path: Where the file goes.
    """
    check_model("save_safetensors", model)
    state_dicts, variables = model._get_torch_save_params()
    skipped = {*model._excluded_save_params(), *(name.partition(".")[0] for name in state_dicts + variables)}
    skipped |= set() if is_axiom(type(model)) else {"exploration_schedule"}  # SB3 makes it anew, whoever's it was.
    if is_axiom(type(model)) and (swapped := own_layers.swapped(model.policy, vars(model)["_axiom"].layers)):
        raise ValueError(
            f"{path} would hold no code, so it would load without the layer that you put at policy.{min(swapped)}; use "
            "save(), or build that layer in a subclass of the policy"
        )
    values = {name: value for name, value in vars(model).items() if name not in {*skipped, *_TRANSIENT, *LOCAL}}
    values = {name: value for name, value in values.items() if "batch_norm_stats" not in name}  # Views of weights.
    attributes, left_out = {}, []
    for name, value in values.items():
        try:
            attributes[name] = encode(value, name)
        except NeedsPickleError:
            left_out.append(name)
    cls = next(base for base in type(model).__mro__ if "<locals>" not in base.__qualname__)
    if cls is not type(model):
        warnings.warn(f"{type(model).__name__} cannot be imported, so {path} will load as {cls.__name__}", stacklevel=2)
    if left_out:
        warnings.warn(
            f"{path} holds no code, so it lacks {', '.join(left_out)}; give that to load_safetensors as a keyword",
            stacklevel=2,
        )
    with view_of(model).at_rest():
        tensors, aliases = _unique(_tensors(model))
    header = {"format_version": SAFETENSORS_FORMAT, "class": encode(cls, "class"), "info": model_info(model)}
    header |= {"attributes": attributes, "left_out": left_out, "aliases": aliases}
    header["frozen"] = [name for name, x in _parameters(model).items() if not x.requires_grad]
    header["state"] = encode(view_of(model).declared_state(), "state")
    metadata = {"format": "pt", METADATA_KEY: json.dumps(header), CHECKSUM_KEY: BLANK_CHECKSUM}
    with atomic_write(path) as file:
        file.write(with_checksum(safetensors.torch.save(tensors, metadata)))
    return Path(path)


def _modules(model: BaseAlgorithm) -> dict[str, th.nn.Module]:
    """The policy, and any network that a subclass saves beside it."""
    parts = {name: recursive_getattr(model, name) for name in ["policy", *model._get_torch_save_params()[0]]}
    return {name: uncompiled(part) for name, part in parts.items() if isinstance(part, th.nn.Module)}


def _parameters(model: BaseAlgorithm) -> dict[str, th.nn.Parameter]:
    return {name: x for prefix, module in _modules(model).items() for name, x in module.named_parameters(prefix)}


def _variables(model: BaseAlgorithm) -> dict[str, th.Tensor]:
    """Loose tensors, such as SAC's entropy coefficient."""
    variables = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    return {name: x for name, x in variables.items() if x is not None}


def _tensors(model: BaseAlgorithm) -> dict[str, th.Tensor]:
    states = (module.state_dict(prefix=f"{name}.") for name, module in _modules(model).items())
    return {name: x for state in states for name, x in state.items()} | _variables(model)


def _unique(tensors: dict[str, th.Tensor]) -> tuple[dict[str, th.Tensor], dict[str, str]]:
    """Each tensor once, and for its other names, which a shared module gives it, the first one."""
    first: dict[Any, str] = {}
    owners = {name: first.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), name) for name, x in tensors.items()}
    copies = {name: tensors[name].detach().cpu().clone(memory_format=th.contiguous_format) for name in first.values()}
    return copies, {name: owner for name, owner in owners.items() if name != owner}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, json.JSONDecodeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file of a model: {error}") from error


def read_header(path: PathLike) -> dict[str, Any]:
    """The file's JSON, read without importing anything that it names."""
    with _opened(path) as file:
        verify_checksum(path, Path(path).read_bytes())
        if METADATA_KEY not in (file.metadata() or {}):
            raise ValueError(f"{path} is a safetensors file that sb3-axiom did not write")
        header = json.loads(file.metadata()[METADATA_KEY])
        check_format_version(path, "safetensors", header["format_version"], SAFETENSORS_FORMAT)
    return header


def load_safetensors(path: PathLike, env: Any = None, device: th.device | str = "auto", **overrides: Any) -> Any:
    """The model that ``save_safetensors`` wrote, of its own class. It predicts, exports and, with an env, learns.

    :param path: The file. The classes that it names must be installed, or imported already.
    :param env: As for ``load``. A new ``VecNormalize`` around it gets the saved statistics.
    :param device: A torch device.
    :param overrides: Arguments of the constructor that replace the saved ones, or that the file could not hold.
        ``policy_kwargs`` replaces only the keys that it names.
    """
    header = read_header(path)
    with _opened(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors |= {name: tensors[owner] for name, owner in header["aliases"].items()}
        try:
            cls, state = decode(header["class"], "class"), decode(header.get("state"), "state")
            data = {name: decode(x, name) for name, x in header["attributes"].items() if name not in overrides}
            if "policy_kwargs" in overrides:
                saved, given = header["attributes"].get("policy_kwargs", {}), overrides["policy_kwargs"] or {}
                overrides["policy_kwargs"] = {
                    key: decode(x, key) for key, x in saved.items() if key not in given
                } | given
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        missing = [name for name in header["left_out"] if name not in overrides]
        if not (isinstance(cls, type) and {"observation_space", "action_space"} <= data.keys()):
            raise LookupError("it lacks its class or its spaces")
    view = view_of(cls)
    check_names("load_safetensors", overrides, {*view.overridable(), *header["left_out"]})
    for name in set(missing) & set(_ESSENTIAL):
        raise ValueError(
            f"{path} could not hold the code in its {name}; give {name}=... to load_safetensors, as the model was made"
        )
    if missing and env is not None:
        warnings.warn(
            f"{path} could not hold {', '.join(missing)}, so training goes on with the default; give that to "
            "load_safetensors as a keyword",
            stacklevel=2,
        )
    data = {name: value for name, value in data.items() if name not in LOCAL} | overrides
    model = view.restore(data, state, env, device, overrides)
    try:
        _load_tensors(model, tensors, header.get("frozen", ()))
    except (RuntimeError, KeyError) as error:
        raise ValueError(
            f"the weights in {path} do not fit the network: {' '.join(str(error).split()):.300}"
        ) from error
    view_of(model).take_up(overrides)
    return model


def _load_tensors(model: BaseAlgorithm, tensors: dict[str, th.Tensor], frozen: Collection[str]) -> None:
    for prefix, module in _modules(model).items():
        weights = {name.removeprefix(f"{prefix}."): x for name, x in tensors.items() if name.startswith(f"{prefix}.")}
        if weights or prefix == "policy":  # Earlier releases stored the policy alone.
            module.load_state_dict(weights)
    for name, variable in _variables(model).items():
        if name in tensors or name != "ent_coef_tensor":  # Ours has it since version 3.
            variable.data.copy_(tensors[name])
    parameters = _parameters(model)
    for name in parameters.keys() & frozen:
        parameters[name].requires_grad_(False)
