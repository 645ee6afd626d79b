"""A torch module as an ONNX model that any runtime of its opset can load.

This takes torch's TorchScript exporter, which is deprecated, so pyproject.toml caps torch at a release that has it. The
newer exporter answers a request for opset 15 or 17 with 18 for most of our graphs; see docs/deployment.md.
"""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx
import torch as th
from onnx import helper

import sb3_axiom


def trace(
    module: th.nn.Module,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    opset: int,
    row_axes: Mapping[str, str] = {},
) -> onnx.ModelProto:
    """
    :param inputs: A batch for each of the module's arguments, by the name that it gets; ``outputs`` likewise.
    :param row_axes: For those of either whose second axis is free too, its name.
    """
    axes = {name: ["batch", row_axes[name]] if name in row_axes else ["batch"] for name in (*inputs, *outputs)}
    # torch refuses some names, such as "0", and takes others for values of its own.
    names = {f"axiom_port_{index}": name for index, name in enumerate([*inputs, *outputs])}
    ports, content = list(names), io.BytesIO()
    try:
        with warnings.catch_warnings(), _plain_attention():
            # These are about the exporter's deprecation, and about what tracing might miss, which is checked afterwards.
            warnings.simplefilter("ignore")
            th.onnx.export(
                module,
                tuple(map(th.from_numpy, inputs.values())),
                content,  # type: ignore[arg-type]
                input_names=ports[: len(inputs)],
                output_names=ports[len(inputs) :],
                dynamic_axes={port: dict(enumerate(axes[name])) for port, name in names.items()},
                opset_version=opset,
                dynamo=False,
            )
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the network cannot be written as ONNX of opset {opset}: {reason}") from error
    model = onnx.load_from_string(content.getvalue())
    _rename(model.graph, names)
    # Declared afresh, since torch drops an input that is unused and leaves some sizes open.
    for declared, arrays in ((model.graph.input, inputs), (model.graph.output, outputs)):
        del declared[:]
        for name, array in arrays.items():
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            declared.append(
                helper.make_tensor_value_info(name, element, [*axes[name], *array.shape[len(axes[name]) :]])
            )
    found = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    if found != {"ai.onnx": opset}:
        raise ValueError(f"the network needs the operator sets {found}, and not only the standard one at {opset}")
    model.ir_version = helper.find_min_ir_version_for(list(model.opset_import))
    model.producer_name, model.producer_version = "sb3-axiom", sb3_axiom.__version__
    onnx.checker.check_model(model, full_check=True)
    return model


@contextmanager
def _plain_attention() -> Iterator[None]:
    """In eval mode torch runs an attention layer as one fused operator, which ONNX lacks."""
    was_enabled = th.backends.mha.get_fastpath_enabled()
    th.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        th.backends.mha.set_fastpath_enabled(was_enabled)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _rename(top: onnx.GraphProto, names: dict[str, str]) -> None:
    """Give the ports their names, and move any inner value that has one of them out of the way."""
    names = {name: f"axiom_inner_{name}" for name in names.values()} | names
    for graph in _graphs(top):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.ClearField("doc_string")  # It may hold a stack trace, with local paths.
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
