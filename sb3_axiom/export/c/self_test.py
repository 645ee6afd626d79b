"""The examples that a C file carries, and running them with this machine's compiler."""

import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sb3_axiom.export.c.layout import Layout, Port
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import Arrays

#: As a share of an action's range.
TOLERANCE = 1e-4
#: A file has as many examples as fit in so many numbers, within these bounds.
_NUMBERS, _FEWEST, _MOST = 2000, 1, 16


@dataclass(frozen=True)
class Examples:
    """Calls of the C function, with what the ONNX file gives. Each array has a row for each."""

    observations: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray
    #: For each number of the action.
    tolerances: np.ndarray


def examples(policy: OnnxPolicy, layout: Layout) -> Examples:
    """The ONNX file's own examples and mixtures of them, without those that rounding would decide."""
    rng, codec, n_rows = np.random.default_rng(0), policy.action_codec, 4 * _MOST
    feed = {}
    for port in layout.ports[: -len(layout.outputs)]:
        own = [np.array(example["inputs"][port.name], port.dtype) for example in policy.metadata["examples"]]
        own_rows = np.stack([np.resize(values, port.shape).ravel() for values in own])  # A set repeats its rows.
        picks = rng.integers(len(own), size=(n_rows, 1 if port.dtype == bool else own_rows.shape[1]))
        picks[: len(own)] = np.arange(len(own))[:, None]
        feed[port.name] = np.take_along_axis(own_rows, picks, 0).reshape(n_rows, *port.shape[1:])

    def run(inputs: Arrays) -> tuple[np.ndarray, Arrays]:
        names = [port.name for port in layout.outputs]
        outputs = dict(zip(names, policy.session.run(names, inputs), strict=True))
        return np.hstack([outputs[port.name].reshape(n_rows, -1) for port in layout.actions]), outputs

    actions, outputs = run(feed)
    nudged = {
        name: x * rng.uniform(1 - 3e-7, 1 + 3e-7, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in feed.items()
    }
    tolerances = np.append(np.zeros(codec.n_branches), TOLERANCE * (codec.high - codec.low))
    is_fragile = (np.abs(run(nudged)[0] - actions) > tolerances / 2).any(axis=1)
    if not outputs["valid"].any():
        raise ValueError("with this max_rows none of the file's examples has a legal action, so it cannot be tested")
    usable = outputs["valid"] & ~is_fragile
    size = layout.observation_size + 2 * layout.state_size + layout.action_size
    rows = np.flatnonzero(usable if usable.any() else outputs["valid"])[: np.clip(_NUMBERS // size, _FEWEST, _MOST)]

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        return np.hstack([np.zeros((len(rows), 0)), *(x.reshape(n_rows, -1)[rows] for x in arrays)])

    def frames(port: Port) -> np.ndarray:
        return feed[port.name].reshape(n_rows, port.n_blocks, port.n_frames, port.size // port.n_blocks)

    def state(carried: np.ndarray | None, kept: slice) -> np.ndarray:
        stacks = [frames(port)[:, :, kept] for port in layout.inputs if port.n_frames > 1]
        return joined([*([carried] if layout.n_carried else []), *[np.ones(n_rows)] * bool(stacks), *stacks])  # type: ignore[list-item]

    observations = joined([frames(port)[:, :, -1] for port in layout.inputs if port.size])
    before, after = state(feed.get("state"), slice(-1)), state(outputs.get("next_state"), slice(1, None))
    return Examples(observations, before, actions[rows], after, tolerances)


def run_self_test(contents: Mapping[str, bytes], macro: str) -> None:
    """Raise unless the files compile and pass.

    :param contents: The files by name, the source first.
    :param macro: The one that gives them a ``main``.
    """
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler and not (failure := _failure(compiler, contents, f"-D{macro}")):
        return
    # A stub that only offers to install a compiler, as on macOS, says nothing about the file.
    if not compiler or _failure(compiler, {"empty.c": b"#include <math.h>\nint main(void) { return 0; }\n"}):
        warnings.warn(
            "this machine has no working cc, gcc or clang, so the C file is untested; its header says how to test it",
            stacklevel=3,
        )
        return
    raise ValueError(f"the C file {failure}, so no file was written")


def _failure(compiler: str, contents: Mapping[str, bytes], *flags: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        program = Path(folder, "self_test.exe")
        command = [compiler, "-std=c99", *flags, "-x", "c", next(iter(contents)), "-o", program.name, "-lm"]
        built = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if built.returncode:
            return f"does not compile ({' '.join(built.stderr.split()):.400})"
        try:
            code = subprocess.run([program], capture_output=True).returncode
        except OSError as error:
            return f"cannot be run ({error})"
    if 0 < code <= _MOST + 1:
        return f"disagrees with the ONNX graph in check {code} of its self-test"
    return f"crashed in its self-test, with the code {code}; its arrays may not fit on the stack" if code else None
