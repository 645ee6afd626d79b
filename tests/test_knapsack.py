"""The choice under a budget, in every runtime, against trying every action."""

from fractions import Fraction
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_axiom.engines.selection import make_engine
from sb3_axiom.export.tracing import trace
from sb3_axiom.networks.constraints import Constraints
from sb3_axiom.spaces import MASK_KEY, ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe
from tests.envs import box
from tests.export.helpers import Tract

ROWS = 48
SEEDS = st.integers(0, 2**32)


class Choosing(th.nn.Module):
    def __init__(self, costs):
        super().__init__()
        self.costs, sizes = costs, list(map(len, costs))
        codecs = ObservationCodec(describe(spaces.Dict(cap=box(1)))), ActionCodec(describe(spaces.MultiDiscrete(sizes)))
        policy = SimpleNamespace(observation_codec=codecs[0], action_codec=codecs[1], device="cpu")
        self.constraints = Constraints(codecs[1], codecs[0])
        self.constraints.replace({"mask": "mask", "budget": {"budget": {"costs": costs, "limit": "cap"}}}, policy)

    def forward(self, values, cap, mask):
        return self.constraints.choose({"cap": cap, MASK_KEY: mask}, values)


def problem(rng, n_branches, is_whole):
    """Costs, and rows of values, limits and masks: with ties, like branches, and limits right on a sum of costs."""
    scale, sizes = 10.0 ** rng.integers(-6, 9), rng.integers(1, 5, n_branches)
    costs = [rng.integers(0, 9, n) if is_whole else rng.random(n) * scale * (rng.random(n) < 0.8) for n in sizes]
    are_alike = rng.random() < 0.3
    costs = [costs[0]] * n_branches if are_alike else costs
    sizes = np.array(list(map(len, costs)))
    values = rng.normal(size=(ROWS, sizes.sum()))
    values[::2] = np.tile(values[::2, : sizes[0]], n_branches) if are_alike else values[::2].round()
    values *= 10.0 ** rng.integers(-8, 9, (ROWS, 1))
    mask, starts = rng.random(values.shape) < 0.7, np.cumsum(sizes) - sizes
    some = starts + rng.integers(sizes, size=(ROWS, n_branches))
    np.put_along_axis(mask, some, True, 1)
    cap = np.concatenate(costs)[some].sum(axis=1, keepdims=True) * rng.choice([1, 1, 0.6, 1.3], (ROWS, 1))
    return [x.tolist() for x in costs], (values.astype(np.float32), cap.astype(np.float32), mask)


def runtimes(module, inputs, folder):
    yield (choices := module(*map(th.from_numpy, inputs)).numpy())
    engine = make_engine(lambda *x: {"choices": module(*x)}, th.device("cpu"), "fused", 0)
    run = engine.bind(*inputs)
    yield [run() for _ in range(3)][-1]["choices"]
    feed = dict(zip(("values", "cap", "mask"), inputs, strict=True))
    (path := folder / "choice.onnx").write_bytes(trace(module, feed, {"choices": choices}, 15).SerializeToString())
    session = ort.InferenceSession(path)
    yield session.run(["choices"], feed)[0]
    yield Tract(path, session).run(["choices"], feed)[0]


def assert_keeps_the_limit(costs, cap, mask, choices):
    starts = np.cumsum([0, *map(len, costs)])
    assert np.take_along_axis(mask, choices + starts[:-1], 1).all()
    for row, chosen in enumerate(choices):
        legal = [np.array(x)[mask[row, start : start + len(x)]] for x, start in zip(costs, starts, strict=False)]
        least, spent = (
            sum(map(Fraction, x)) for x in ([float(min(x)) for x in legal], map(list.__getitem__, costs, chosen))
        )
        assert spent <= Fraction(float(cap[row, 0])) or spent == least


@settings(max_examples=6)
@given(SEEDS, st.sampled_from([1, 5, 37]), st.booleans())
def test_no_runtime_exceeds_the_limit(tmp_path_factory, seed, n_branches, is_whole):
    rng = np.random.default_rng(seed)
    costs, inputs = problem(rng, n_branches, is_whole)
    inputs[0][:8] = rng.choice([np.nan, np.inf, -np.inf, 3e38, -9e29, 9e29, 1e-44, 0], inputs[0][:8].shape)
    for choices in runtimes(Choosing(costs), inputs, tmp_path_factory.mktemp("onnx")):
        assert_keeps_the_limit(costs, *inputs[1:], choices)


@settings(max_examples=60)
@given(SEEDS, st.integers(1, 60), st.booleans())
def test_torch_keeps_the_limit(seed, n_branches, is_whole):
    costs, inputs = problem(np.random.default_rng(seed), n_branches, is_whole)
    assert_keeps_the_limit(costs, *inputs[1:], Choosing(costs)(*map(th.from_numpy, inputs)).numpy())


@settings(max_examples=60)
@given(SEEDS, st.integers(1, 6))
def test_it_loses_at_most_one_branchs_gain(seed, n_branches):
    costs, (values, cap, mask) = problem(np.random.default_rng(seed), n_branches, is_whole=True)
    starts = np.cumsum([0, *map(len, costs)])[:-1]
    chosen = Choosing(costs)(*map(th.from_numpy, (values, cap, mask))).numpy() + starts
    every = np.array(list(product(*(range(len(x)) for x in costs)))) + starts
    values = values.astype(float)
    is_allowed = mask[:, every].all(axis=2) & (np.concatenate(costs)[every].sum(axis=1) <= cap)
    best = np.where(is_allowed, values[:, every].sum(axis=2), -np.inf).max(axis=1)
    high, low = (
        f.reduceat(np.where(mask, values, x), starts, 1) for f, x in ((np.maximum, -np.inf), (np.minimum, np.inf))
    )
    loss = best - np.take_along_axis(values, chosen, 1).sum(axis=1)
    assert (loss <= (high - low).max(axis=1) * (1 + 1e-4)).all()
    is_free = is_allowed.sum(axis=1) == mask[:, every].all(axis=2).sum(axis=1)
    assert (loss[is_free] == 0).all()


@pytest.mark.parametrize(
    ("cap", "expected"), [(0, 0), (2.9, 0), (3, 1), (100, 33), (300, 100), (np.inf, 100), (np.nan, 0)]
)
def test_like_components_use_up_the_limit(cap, expected):
    values, mask = th.tensor([[0.0, 1.0] * 100]), th.ones(1, 200, dtype=th.bool)
    assert Choosing([[0, 3]] * 100)(values, th.tensor([[cap]]), mask).sum() == expected


def test_a_limit_that_float32_rounds_up_is_kept():
    values, mask = th.tensor([[0.0, 1.0] * 2]), th.ones(1, 4, dtype=th.bool)
    assert Choosing([[0, 10_000_002]] * 2)(values, th.tensor([[20_000_003]]), mask).sum() == 1


def test_what_is_left_is_spent_on_the_best_that_fits():
    """By value for cost the order is 6 for 3, 7 for 4, then 2 for 2. The second does not fit in 5, and the third does."""
    values, mask = th.tensor([[0.0, 6, 0, 7, 0, 2]]), th.ones(1, 6, dtype=th.bool)
    assert Choosing([[0, 3], [0, 4], [0, 2]])(values, th.tensor([[5.0]]), mask).tolist() == [[1, 0, 1]]
