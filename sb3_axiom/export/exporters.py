"""The exporter protocol, and the call that chooses an exporter by a file's suffix."""

import inspect
from pathlib import Path
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_axiom import registry
from sb3_axiom.checks import check_names
from sb3_axiom.export.models import check_model
from sb3_axiom.files import PathLike


class Exporter(Protocol):
    """A function that writes a model to a file. A plugin offers it, under a suffix, through ``axiom_exporters``.

    Its further parameters are its options. It leaves the model as it was, and writes through
    ``sb3_axiom.files.atomic_write``, so that a failure leaves any earlier file whole.
    """

    def __call__(self, model: BaseAlgorithm, path: Path, /, *args: Any, **options: Any) -> object: ...


def export_model(model: BaseAlgorithm, path: PathLike, **options: Any) -> Path:
    """Write a model in the format that the file's suffix names: ``.onnx``, ``.c``, ``.safetensors``, or a plugin's.

    :param model: One of ours, or of SB3's or sb3-contrib's own.
    :param path: Where the file goes.
    :param options: Those of the exporter, such as ``opset`` for ``export_onnx``.
    """
    check_model("export_model", model)
    exporter = registry.exporter(path)
    if (known := options_of(exporter)) is not None:
        check_names(f"the exporter of {Path(path).name}", options, known)
    exporter(model, Path(path), **options)
    return Path(path)


def options_of(exporter: Exporter) -> list[str] | None:
    """The names of an exporter's options, or None if it takes any."""
    parameters = list(inspect.signature(exporter).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters[2:]]
