"""``export_c``, an exporter on the public protocol. ``docs/c.md`` describes the files."""

import math
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.checks import check_flag, check_integer
from sb3_axiom.export.c.layout import Layout
from sb3_axiom.export.c.legend import legend, quoted
from sb3_axiom.export.c.network import generate
from sb3_axiom.export.c.self_test import examples, run_self_test
from sb3_axiom.export.onnx_file import to_onnx
from sb3_axiom.files import PathLike, atomic_folder
from sb3_axiom.runtime import OnnxPolicy

_MARK = "Written by sb3-axiom"
#: Room for saved registers and for libm's own frames; and for an operator's instructions.
_SPARE_STACK, _OPERATOR_BYTES = 1024, 80
_STANDARD_HEADERS = {"assert", "complex", "ctype", "errno", "fenv", "float", "inttypes", "iso646", "limits", "locale"}
_STANDARD_HEADERS |= {"math", "setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string"}
_STANDARD_HEADERS |= {"tgmath", "time", "wchar", "wctype"}


def export_c(
    model: BaseAlgorithm,
    path: PathLike,
    vec_normalize: VecNormalize | PathLike | Literal[False] | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    units: Mapping[str, str | Sequence[str]] | None = None,
    max_rows: int | None = None,
    self_test: bool = True,
    frame_stack: int | None = None,
    channels: Literal["first", "last"] | None = None,
) -> Path:
    """Write the policy as ``policy.c`` and ``policy.h``: C99 that needs no heap, and no library but libm.

    It needs the extra ``sb3-axiom[c]``. If anything fails, neither file is written. The model is left as it was.

    :param model: One of ours, or of SB3's or sb3-contrib's own.
    :param path: Where the ``.c`` file goes. Its name is the prefix of every name in the header, which goes beside it.
    :param vec_normalize: As for ``export_onnx``.
    :param metadata: Entries of your own, such as a commit, for the header's comment.
    :param units: For the header's comment, by the name of an input or of the action: a text, or one for each entry.
    :param max_rows: How many rows of a set the file has room for. By default, as many as training had.
    :param self_test: Compile the file and run its self-test first. It warns if this machine has no C compiler.
    :param frame_stack: As for ``export_onnx``.
    :param channels: As for ``export_onnx``.
    """
    path, header = Path(path), Path(path).with_suffix(".h")
    _check_paths(path, header)
    check_flag("self_test", self_test)
    if max_rows is not None:
        check_integer("max_rows", max_rows, 1)
    graph = to_onnx(model, vec_normalize, metadata=metadata, frame_stack=frame_stack, channels=channels)
    policy = OnnxPolicy(graph.SerializeToString())
    layout = Layout(policy, max_rows)
    places = legend(policy, layout, {} if units is None else units)
    network = generate(graph, {x.name: x.shape for x in layout.ports}, [x.name for x in layout.outputs])
    prefix = path.stem.replace("-", "_")
    values = {
        "mark": _MARK,
        "name": path.stem,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "info": policy.metadata,
        "layout": layout,
        "legend": places,
        "network": network.source,
        "examples": examples(policy, layout),
        "constant_bytes": network.constant_bytes + layout.constant_bytes,
        "code_bytes": _OPERATOR_BYTES * network.n_operators,
        "stack_bytes": network.array_bytes + layout.array_bytes + _SPARE_STACK,
    }
    contents = {path.name: _render("source", values), header.name: _render("header", values)}
    if self_test:
        run_self_test(contents, f"{prefix.upper()}_TEST_MAIN")
    with atomic_folder(path.parent, contents) as folder:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    return path


def _check_paths(path: Path, header: Path) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*\.c", path.name):
        raise ValueError(
            f"a C file's name is the prefix of its functions, so it must be a letter, then any letters, digits, _ or -, "
            f"and then .c; {path.name!r} is not"
        )
    if path.stem.lower() in _STANDARD_HEADERS:
        raise ValueError(f"{header.name} would hide the C library's header of that name; give another name")
    for file in (path, header):
        if file.exists() and not file.read_bytes().startswith(f"/* {_MARK}".encode()):
            raise FileExistsError(f"{file} was not written by sb3-axiom, so it is kept; move it, or give another name")


def _render(template: str, values: Mapping[str, Any]) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"quoted": quoted, "floats": _floats}
    text = files(__name__).joinpath(f"{template}.jinja").read_text(encoding="utf-8")
    return environment.from_string(text).render(values).encode()


def _floats(values: Any) -> str:
    """Literals that give these float32 numbers back exactly, eight to a line."""
    numbers = np.ravel(values).astype(np.float32).tolist()
    words = [f"{x:#.9g}f" if math.isfinite(x) else f"{'-' * (x < 0)}INFINITY" for x in numbers]
    return ",\n        ".join(", ".join(words[at : at + 8]) for at in range(0, len(words), 8))
