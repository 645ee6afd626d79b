"""``export_onnx``. ``docs/deployment.md`` describes the file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import onnx
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.checks import check_integer, check_option
from sb3_axiom.export.contract import BY_ACTION, Contract
from sb3_axiom.export.graph import ActingGraph
from sb3_axiom.export.models import check_model, frozen_policy, model_info
from sb3_axiom.export.tracing import trace
from sb3_axiom.export.verification import sample_inputs, verify
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.runtime.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, with_checksum
from sb3_axiom.runtime.policy import METADATA_KEY, ONNX_FORMAT, OnnxPolicy
from sb3_axiom.spaces import Arrays, Codebook

OPSETS = tuple(range(15, 21))
#: The metadata has three examples, or one where its inputs and outputs have more numbers than this.
_SMALL_EXAMPLE = 1000


def export_onnx(
    model: BaseAlgorithm,
    path: PathLike,
    vec_normalize: VecNormalize | PathLike | Literal[False] | None = None,
    opset: int = 17,
    metadata: Mapping[str, Any] | None = None,
    *,
    frame_stack: int | None = None,
    channels: Literal["first", "last"] | None = None,
) -> Path:
    """Write one ONNX file that takes raw observations and gives the actions of ``predict(deterministic=True)``.

    The file is run against ``predict`` first, and is not written if they disagree. The model is left as it was.

    :param model: One of ours, or of SB3's or sb3-contrib's own.
    :param path: Where the file goes.
    :param vec_normalize: A ``VecNormalize`` or the path of a saved one, or False to confirm that there was none. By
        default the statistics come from the model's env or, for our models, from their zip.
    :param opset: The version of ONNX's standard operators, from 15 to 20.
    :param metadata: Entries of your own, such as a commit, with values that JSON can hold.
    :param frame_stack: How many frames ``VecFrameStack`` joined. Only a stock model with no env cannot tell.
    :param channels: Where the env's images have their channels. Only a stock model with no env cannot tell.
    """
    check_model("export_onnx", model)
    proto = to_onnx(model, vec_normalize, opset, metadata, frame_stack=frame_stack, channels=channels)
    # Not last, where the zeros of an unfinished copy could wipe it out and leave a file that parses.
    proto.metadata_props.insert(0, onnx.StringStringEntryProto(key=CHECKSUM_KEY, value=BLANK_CHECKSUM))
    with atomic_write(path) as file:
        file.write(with_checksum(proto.SerializeToString()))
    return Path(path)


def to_onnx(
    model: BaseAlgorithm,
    vec_normalize: VecNormalize | PathLike | Literal[False] | None = None,
    opset: int = 17,
    metadata: Mapping[str, Any] | None = None,
    *,
    frame_stack: int | None = None,
    channels: Literal["first", "last"] | None = None,
) -> onnx.ModelProto:
    """The checked graph that ``export_onnx`` would write, for an exporter that translates it into another format."""
    check_model("to_onnx", model)
    check_integer("opset", opset, OPSETS[0])
    check_option("opset", opset, OPSETS)
    entries = _user_entries({} if metadata is None else metadata)
    contract = Contract(model, vec_normalize, frame_stack, channels)
    with th.no_grad(), th.random.fork_rng(devices=[]):
        graph = ActingGraph(frozen_policy(model), contract).eval()
        samples = sample_inputs(graph)
        results = graph.outputs({key: th.from_numpy(values[:3]) for key, values in samples.items()})
        inputs = contract.ports({key: values[:3] for key, values in samples.items()})
        outputs = {name: values.numpy() for name, values in results.items()}
        row_axes = {contract.input_names[key]: axis for key, axis in contract.row_axes.items()}
        row_axes |= dict.fromkeys(BY_ACTION if contract.actions.by_row else (), "rows")
        proto = trace(graph, inputs, outputs, int(opset), row_axes)
        # So that older releases open whatever they can serve.
        version = ONNX_FORMAT if contract.state_size or row_axes else 1
        header = {"format_version": version, **model_info(model), **contract.describe(), "opset": int(opset)}
        header |= {"user": dict(metadata or {}), "examples": _examples(inputs, outputs)}
        if isinstance(codebook := getattr(model, "codebook", None), Codebook):
            header["codebook"] = codebook.to_dict()
        onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps(header, separators=(",", ":")), **entries})
        verify(OnnxPolicy(proto.SerializeToString()), graph, samples)
    return proto


def _user_entries(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The user's entries as ONNX holds them: text as it is, and anything else as JSON."""
    ours = (METADATA_KEY, CHECKSUM_KEY)
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) and key not in ours for key in metadata):
        raise ValueError(f"metadata must be a dict whose keys are text other than {ours}, not {metadata!r}")
    entries = {}
    for key, value in metadata.items():
        try:
            entries[key] = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"metadata[{key!r}] must be text, a finite number, or a list or dict of them") from error
    return entries


def _examples(inputs: Arrays, outputs: Arrays) -> list[dict[str, Any]]:
    """Batches of one, as nested lists."""
    count = 3 if sum(values[0].size for values in (*inputs.values(), *outputs.values())) <= _SMALL_EXAMPLE else 1
    ports = {"inputs": inputs, "outputs": outputs}
    return [
        {
            side: {name: values[row : row + 1].tolist() for name, values in arrays.items()}
            for side, arrays in ports.items()
        }
        for row in range(count)
    ]
