"""Running a new file against the policy's ``predict``, before anybody else does."""

from typing import Any

import numpy as np
import torch as th

from sb3_axiom.export.graph import ActingGraph
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.runtime.policy import STATE_KEY
from sb3_axiom.runtime.spaces.budget import Budget
from sb3_axiom.spaces import MASK_KEY, Arrays, Leaf

N_SAMPLES, N_SINGLES = 64, 8
#: As a share of an action's range, or of the largest score.
TOLERANCE = 1e-4


def sample_inputs(graph: ActingGraph) -> Arrays:
    """A batch of the file's inputs, spread as training's were where the model knows that. Always the same one."""
    rng, contract = np.random.default_rng(0), graph.contract
    samples = {}
    for leaf in contract.seen.inputs:
        values = contract.to_raw(leaf.name, _sample(leaf, _spread(graph, leaf), rng))
        if leaf.row is not None:
            values[..., -1] = np.arange(leaf.shape[0]) < rng.integers(leaf.shape[0] + 1, size=(N_SAMPLES, 1))
            values = np.where(values[..., -1:] != 0, values, 0)
        samples[leaf.name] = np.ascontiguousarray(values, contract.inputs[leaf.name][0])
    if MASK_KEY in contract.inputs:
        mask = samples[MASK_KEY] = rng.random((N_SAMPLES, *contract.inputs[MASK_KEY][1])) < 0.6
        if contract.masked:
            branches = graph.actions.branches
            legal = graph.actions.offsets[:-1] + rng.integers(branches, size=(N_SAMPLES, len(branches)))
            np.put_along_axis(mask, legal, True, axis=1)
    if budget := contract.budget:
        _make_feasible(samples, budget, graph)
    if contract.state_size:  # An episode's first step, and later ones that follow other samples.
        samples[STATE_KEY] = np.zeros((N_SAMPLES, contract.state_size), np.float32)
        for _ in range(3):
            samples[STATE_KEY][1:] = _outputs(graph, samples)["next_state"][:-1]
    if not len(valid := np.flatnonzero(_outputs(graph, samples)["valid"])):
        raise ValueError(
            f"on none of {N_SAMPLES} random observations do the constraints {contract.constraints} leave an action, so the "
            "file cannot be checked; bound the observation space, or let some action always be legal"
        )
    return {key: values[np.resize(valid, N_SAMPLES)] for key, values in samples.items()}


def _outputs(graph: ActingGraph, inputs: Arrays) -> Arrays:
    return {name: x.numpy() for name, x in graph.outputs({key: th.from_numpy(x) for key, x in inputs.items()}).items()}


def _make_feasible(samples: Arrays, budget: Budget, graph: ActingGraph) -> None:
    if graph.contract.masked:
        samples[MASK_KEY] |= budget.is_cheapest
    if budget.key is not None:
        limits = samples[budget.key]
        least = np.nextafter(np.float32(budget.cheapest), np.float32(np.inf)) if budget.cheapest else 0
        limits[...] = np.maximum(limits, least if limits.dtype.kind == "f" else np.ceil(budget.cheapest))


def _spread(graph: ActingGraph, leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    if leaf.name in graph.contract.moments:
        return graph.contract.moments[leaf.name]
    spread = graph.contract.view.spread(graph.policy, leaf.name)
    return spread and (spread[0].reshape(leaf.shape), spread[1].reshape(leaf.shape))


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


def verify(file: OnnxPolicy, graph: ActingGraph, samples: Arrays) -> None:
    """Raise unless the file acts as ``predict`` does, on a batch and on single observations."""
    # A network with large inputs magnifies float32's rounding, in torch as much as in any other runtime.
    rng, nudged = np.random.default_rng(0), dict(samples)
    for key, values in samples.items():
        if values.dtype.kind == "f" and key not in (STATE_KEY, getattr(graph.contract.budget, "key", None)):
            nudged[key] = values * rng.uniform(1 - 1e-6, 1 + 1e-6, values.shape).astype(np.float32)
    for leaf in (leaf for leaf in graph.contract.raw.sets if leaf.row):
        nudged[leaf.name][..., -1] = samples[leaf.name][..., -1]
    rounding = _largest_gap(graph, _predicted(graph, nudged), _predicted(graph, samples))
    for rows in (slice(None), *(slice(row, row + 1) for row in range(N_SINGLES))):
        _compare(file, graph, {key: values[rows] for key, values in samples.items()}, TOLERANCE + 2 * rounding)
    if sets := graph.contract.row_axes:  # Tracing may have taken the number of rows for a constant.
        longer = {key: values.repeat(2, axis=1) if key in sets else values for key, values in samples.items()}
        _compare(file, graph, {key: values[:N_SINGLES] for key, values in longer.items()}, TOLERANCE + 2 * rounding)


def _compare(file: OnnxPolicy, graph: ActingGraph, batch: Arrays, largest_gap: float) -> None:
    codec, expected = graph.actions, _predicted(graph, batch)
    found = graph.decide({key: th.from_numpy(values) for key, values in batch.items()})
    scores = found.get("q_values", found.get("logits", th.zeros(len(expected), 1))).numpy()
    if not (np.isfinite(expected).all() and np.isfinite(scores).all()):
        raise ValueError("the model's own outputs are NaN or infinite, so no file was written; has training diverged?")
    try:
        got = codec.encode(codec.split(file.act(batch)))
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise _disagreement(f"fails on a batch of {len(expected)} ({' '.join(str(error).split()):.200})") from error
    if got.shape != expected.shape:
        raise _disagreement(f"gives {len(got)} action(s) for a batch of {len(expected)}")
    if codec.is_whole.any():  # Half way between two whole numbers, either will do.
        tie_gaps = np.abs(codec.unscaled(found["parameters"].numpy()) % 1 - 0.5)
        is_tie = codec.is_whole & (tie_gaps < 2 * TOLERANCE * codec.half_span)
        is_tie &= np.abs(got - expected)[:, codec.n_branches :] * codec.half_span < 1.5
        np.copyto(got[:, codec.n_branches :], expected[:, codec.n_branches :], where=is_tie)
    if not (gap := _largest_gap(graph, got, expected)) <= largest_gap:
        raise _disagreement(f"differs from predict by {gap:.2g} of an action's range")
    if graph.contract.state_size:
        skipped = graph.policy.stages.action_columns.stop  # Up to the action, which a tie may decide.
        kept, wanted = (x["next_state"][:, skipped:] for x in (file.run(batch), _outputs(graph, batch)))
        if not np.allclose(kept, wanted, rtol=TOLERANCE, atol=TOLERANCE):
            raise _disagreement("keeps another state than predict")
    chosen = (rows[:, : codec.n_branches].astype(np.int64) + codec.offsets[:-1] for rows in (got, expected))
    ours, theirs = (np.take_along_axis(scores, columns, 1) for columns in chosen)
    gaps = np.abs(ours - theirs)
    if budget := graph.contract.budget:
        budget.check_spending(got, batch, "the exported network", ", so no file was written")
        # Rounding may decide which branch is the last to be served, so only the sums need agree, within one's gain.
        gains = np.maximum.reduceat(scores, codec.offsets[:-1], 1) - np.minimum.reduceat(scores, codec.offsets[:-1], 1)
        gaps = np.abs((ours - theirs).sum(axis=1)) - gains.max(axis=1)
    if (gaps > TOLERANCE * np.abs(scores).max()).any():  # Anything closer is a tie.
        raise _disagreement("chooses other actions than predict")


def _largest_gap(graph: ActingGraph, rows: np.ndarray, others: np.ndarray) -> float:
    """As a share of a parameter's range, which is 2 in encoded actions."""
    return float(np.abs(rows - others)[:, graph.actions.n_branches :].max(initial=0) / 2)


def _predicted(graph: ActingGraph, raw: Arrays) -> np.ndarray:
    """``predict``'s actions behind the wrappers, encoded."""
    contract = graph.contract
    extras: dict[str, Any] = {"action_masks": raw[MASK_KEY]} if contract.masked else {}
    extras |= {"state": (raw[STATE_KEY],)} if contract.state_size else {}
    actions, _ = graph.policy.predict(contract.seen.from_arrays(contract.to_seen(raw)), deterministic=True, **extras)
    return graph.actions.encode(graph.actions.split(actions))


def _disagreement(what: str) -> ValueError:
    return ValueError(
        f"the exported network {what}, so no file was written; tracing cannot follow a network, constraint or "
        "stage that branches on values, calls len() on the batch, uses NumPy or draws random numbers"
    )
