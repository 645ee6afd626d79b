"""An ONNX graph as one private C function, written by emx-onnx-cgen."""

import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

_BYTES = {"double": 8, "int64_t": 8, "uint64_t": 8, "bool": 1, "uint8_t": 1, "int8_t": 1}
_ARRAY = re.compile(r"^(static const EMX_UNUSED | +(?:const )?)(\w+) (\*?)\w+((?:\[\d+\])+)(?:;| =)", re.MULTILINE)


@dataclass(frozen=True)
class Network:
    """C99 that defines ``static void network(inputs..., outputs...)``, and no name that a linker sees."""

    source: str
    #: The bytes of its constants, and of all its functions' arrays together.
    constant_bytes: int
    array_bytes: int
    n_operators: int


def generate(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str]) -> Network:
    """
    :param shapes: The one shape that each input and output is to have.
    :param outputs: Those to compute.
    """
    compiler, model = _compiler(), _anonymous(_folded(_fixed(model, shapes, outputs)))
    try:
        source = _strict(_private(compiler.compile(model)))
    except Exception as error:  # Besides its own errors, it raises those of onnx and of Python.
        reason = " ".join(str(error).partition("Hint:")[0].split())  # Its hints are about its own command line.
        raise ValueError(
            f"the network cannot be written as C ({reason:.300}), so no file was written; "
            "replace the layer that needs this operator, or export to ONNX"
        ) from error
    if re.search(r"\b(malloc|calloc|alloca)\(", source):
        raise ValueError("the network has a tensor whose size depends on its input, and a C file has no heap for it")
    sizes = {True: 0, False: 0}
    for storage, kind, pointer, axes in _ARRAY.findall(source):
        size = (8 if pointer else _BYTES.get(kind, 4)) * math.prod(map(int, re.findall(r"\d+", axes)))
        sizes[storage.startswith("static")] += 8 * math.ceil(size / 8)
    return Network(source, sizes[True], sizes[False], len(model.graph.node))


@cache  # A new one takes seconds to load its templates.
def _compiler() -> Any:
    try:
        from emx_onnx_cgen.compiler import Compiler, CompilerOptions
    except ImportError as error:
        raise ImportError(f'a C file needs emx-onnx-cgen ({error}): pip install "sb3-axiom[c]"') from error
    # With no thresholds, nothing goes on the heap, into static memory or into a file of weights.
    return Compiler(CompilerOptions(model_name="network", large_temp_threshold_bytes=0, large_weight_threshold=0))


def _fixed(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str]) -> onnx.ModelProto:
    """The part that leads to these outputs, with no free axis and no metadata."""
    graph = onnx.GraphProto()
    graph.CopyFrom(model.graph)
    kept = {port.name: port for port in graph.output}
    del graph.output[:], graph.value_info[:]
    graph.output.extend(kept[name] for name in outputs)
    for port in (*graph.input, *graph.output):
        for axis, size in zip(port.type.tensor_type.shape.dim, shapes[port.name], strict=True):
            axis.dim_value = size
    needed, nodes = set(outputs), list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if any(attribute.HasField("g") for attribute in node.attribute):  # Its body may read any value.
            needed.update(name for each in graph.node for name in each.output)
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    graph = onnx.helper.make_graph(nodes, "policy", graph.input, graph.output, graph.initializer)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With all that is constant worked out, the arithmetic of shapes included. This level adds no vendor's operator."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(path)


def _anonymous(model: onnx.ModelProto) -> onnx.ModelProto:
    """With each value named after its operator, since the user's keys and layers would become identifiers."""
    graph = model.graph
    names = {"": ""} | {value.name: f"v{at}" for at, value in enumerate([*graph.input, *graph.initializer])}
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ValueError(f"the network has the operator {node.op_type}, and a C file takes no branch or loop")
        names |= {name: f"{node.op_type}_{len(names) + at}" for at, name in enumerate(node.output) if name}
        node.name = node.op_type
        node.input[:], node.output[:] = [names[name] for name in node.input], [names[name] for name in node.output]
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, "unused")
    return model


def _private(source: str) -> str:
    """Make every name static, so that several policies link into one program."""
    for pattern, replacement in (
        (r"^/\*.*?\*/\n+", ""),
        (r"^extern [^\n]*\n", ""),
        (r"^_Bool network_load\(.*?^}\n+", ""),
        (r"^(const EMX_UNUSED|void network\()", r"static \1"),
        (r"^static inline", "static inline EMX_UNUSED"),  # clang warns of the helpers that no operator calls.
    ):
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE | re.DOTALL)
    return source.strip()


def _strict(source: str) -> str:
    """Pass arrays to the operators as ``void *``: C99 does not let an array of arrays become ``const`` in a call."""
    call = re.compile(r"^( +node\d+_\w+\()(.+)\);$", re.MULTILINE)
    return call.sub(lambda x: f"{x[1]}(void *){x[2].replace(', ', ', (void *)')});", source)
