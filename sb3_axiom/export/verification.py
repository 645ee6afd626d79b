"""Running a new file against the policy's ``predict``, before anybody else does."""

from typing import Any

import numpy as np
import torch as th

from sb3_axiom.export.graph import Graph
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import MASK_KEY, Arrays, Leaf

N_SAMPLES = 33
#: As a share of an action's range, or of the largest score.
TOLERANCE = 1e-4


def sample_inputs(graph: Graph) -> Arrays:
    """A batch of the file's inputs, spread as training's were where the model knows that. Always the same one."""
    rng, interface = np.random.default_rng(0), graph.interface
    samples = {}
    for leaf in interface.seen.inputs:
        values = interface.to_raw(leaf.name, _sample(leaf, _spread(graph, leaf), rng))
        samples[leaf.name] = np.ascontiguousarray(values, interface.inputs[leaf.name][0])
    if MASK_KEY in interface.inputs:
        mask = samples[MASK_KEY] = rng.random((N_SAMPLES, *interface.inputs[MASK_KEY][1])) < 0.6
        if interface.masked:
            branches = graph.actions.branches
            legal = graph.actions.offsets[:-1] + rng.integers(branches, size=(N_SAMPLES, len(branches)))
            np.put_along_axis(mask, legal, True, axis=1)
    return samples


def _spread(graph: Graph, leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    if leaf.name in graph.interface.moments:
        return graph.interface.moments[leaf.name]
    part = graph.policy.preprocessor.standardized.get(leaf.name) if isinstance(graph.policy, AxiomPolicy) else None
    if part is None or not part.count:
        return None
    return part.shift.numpy().reshape(leaf.shape), part.std.numpy().reshape(leaf.shape)


def _sample(leaf: Leaf, spread: tuple[np.ndarray, np.ndarray] | None, rng: np.random.Generator) -> np.ndarray:
    shape = (N_SAMPLES, *leaf.shape)
    if leaf.kind != "box" or leaf.is_image:
        return rng.integers(leaf.low.astype(np.int64), leaf.high.astype(np.int64), shape, endpoint=True)
    if spread is not None:
        return rng.normal(*spread, shape)
    # A huge bound, such as float32's largest number, stands for none.
    is_bounded = np.maximum(np.abs(leaf.low), np.abs(leaf.high)) < 1e9
    uniform = rng.uniform(np.where(is_bounded, leaf.low, 0), np.where(is_bounded, leaf.high, 0), shape)
    return np.where(is_bounded, uniform, np.clip(rng.normal(size=shape), leaf.low, leaf.high))


def verify(file: OnnxPolicy, graph: Graph, samples: Arrays) -> None:
    """Raise unless the file acts as ``predict`` does, on a batch and on single observations."""
    codec, n_branches = graph.actions, graph.actions.n_branches
    expected = _predicted(graph, samples)
    found = graph.decide({key: th.from_numpy(values) for key, values in samples.items()})
    scores = found.get("q_values", found.get("logits", th.zeros(N_SAMPLES, 1))).numpy()
    if not (np.isfinite(expected).all() and np.isfinite(scores).all()):
        raise ValueError("the model's own outputs are NaN or infinite, so no file was written; has training diverged?")
    # A network with large inputs magnifies float32's rounding, in torch as much as in any other runtime.
    rng = np.random.default_rng(0)
    nudged = {
        k: x * rng.uniform(1 - 1e-6, 1 + 1e-6, x.shape).astype(x.dtype)
        for k, x in samples.items()
        if x.dtype.kind == "f"
    }
    rounding = np.abs(_predicted(graph, samples | nudged) - expected)[:, n_branches:].max(initial=0)

    for rows in (slice(None), slice(0, 1), slice(N_SAMPLES - 1, None)):
        batch = {key: values[rows] for key, values in samples.items()}
        try:
            actions = file.act(batch)
        except Exception as error:  # onnxruntime's errors have no base of their own.
            raise _disagreement(f"fails on a batch of {len(expected[rows])} ({error})") from error
        got = codec.encode(codec.split(actions))
        if got.shape != expected[rows].shape:
            raise _disagreement(f"gives {len(got)} action(s) for {len(expected[rows])} observation(s)")
        gap = np.abs(got - expected[rows])[:, n_branches:].max(initial=0) / 2  # Encoded actions span 2.
        if not gap <= TOLERANCE + rounding:
            raise _disagreement(f"differs from predict by {gap:.2g} of an action's range")
        ours, theirs = (x[:, :n_branches].astype(np.int64) + codec.offsets[:-1] for x in (got, expected[rows]))
        lost = np.abs(np.take_along_axis(scores[rows], ours, 1) - np.take_along_axis(scores[rows], theirs, 1))
        if (lost > TOLERANCE * np.abs(scores).max()).any():  # Anything closer is a tie.
            raise _disagreement("chooses other actions than predict")


def _predicted(graph: Graph, raw: Arrays) -> np.ndarray:
    """``predict``'s actions behind the wrappers, encoded."""
    interface = graph.interface
    masks: dict[str, Any] = {"action_masks": raw[MASK_KEY]} if interface.masked else {}
    actions, _ = graph.policy.predict(interface.seen.from_arrays(interface.to_seen(raw)), deterministic=True, **masks)
    return graph.actions.encode(graph.actions.split(actions))


def _disagreement(what: str) -> ValueError:
    return ValueError(
        f"the exported network {what}, so no file was written; tracing cannot follow a features extractor or policy "
        "that branches on values, calls len() on the batch, uses NumPy or draws random numbers"
    )
