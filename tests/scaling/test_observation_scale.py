"""An input's statistics are NumPy's on clean data, and no few values can move them."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_axiom import AxiomDQN
from sb3_axiom.networks.preprocessing import Standardized
from sb3_axiom.spaces import ObservationCodec
from sb3_axiom.spaces.description import describe
from tests.envs import Bandit, small

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def new_part(values):
    space = spaces.Box(-np.inf, np.inf, values.shape[1:], values.dtype)
    return Standardized(ObservationCodec(describe(space)).leaves[0])


def measured(values, first=100, size=256, part=None):
    """In the batches that training gives: the warm-up, and then a few hundred at a time."""
    values = values.reshape(len(values), -1)
    part = part or new_part(values)
    for batch in np.split(values, range(first, len(values), size)):
        part.measure(batch)
    return part


def assert_as_numpy(part, values, tolerance):
    values = np.float64(values).reshape(len(values), -1)
    np.testing.assert_allclose(part.std, values.std(axis=0), rtol=tolerance)
    assert (np.abs(part.shift.numpy() - values.mean(axis=0)) <= tolerance * values.std(axis=0)).all()
    np.testing.assert_allclose(part.scale * part.std, 1, rtol=1e-5)


def flags(rng, n, share):
    return np.float32(rng.random(n) < share)


CLEAN = {
    "normal": (lambda rng, n: rng.normal(5000, 3, n), 1e-3),
    "uniform": (lambda rng, n: rng.uniform(-1e-6, 1e-6, n), 1e-5),
    "exponential": (lambda rng, n: rng.exponential(size=n), 1e-5),
    "log-normal": (lambda rng, n: rng.lognormal(size=n), 0.1),
    "a counter": (lambda rng, n: np.arange(n), 1e-5),
    "a random walk": (lambda rng, n: rng.normal(size=n).cumsum(), 1e-5),
    "growing spread": (lambda rng, n: rng.normal(size=n) * 1.003 ** np.arange(n), 1e-5),
    "a sudden shift": (lambda rng, n: rng.normal(size=n) + 1e4 * (np.arange(n) > n - 300), 1e-3),
    "a flag in 1%": (lambda rng, n: flags(rng, n, 0.01), 1e-5),
    "a flag in 1%, on noise": (lambda rng, n: flags(rng, n, 0.01) + rng.normal(0, 1e-3, n), 0.1),
    "rare amounts": (lambda rng, n: flags(rng, n, 0.01) * rng.uniform(100, 500, n), 1e-5),
    "a tiny flag in 0.3%": (lambda rng, n: 1e-4 * flags(rng, n, 0.003), 1e-5),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(("first", "size"), [(100, 256), (1, 256), (5000, 1)])
def test_clean_data_gets_its_own_mean_and_deviation(name, first, size):
    draw, tolerance = CLEAN[name]
    values = np.float32(draw(np.random.default_rng(0), 5000))
    assert_as_numpy(measured(values, first, size), values, tolerance)


@given(
    seed=st.integers(0, 99),
    places=st.sets(st.integers(0, 20) | st.integers(0, 599), min_size=1, max_size=2),
    glitch=st.sampled_from([-9999, 50, 3e38]),
    first=st.sampled_from([1, 2, 9, 100]),
    size=st.sampled_from([3, 256]),
)
def test_glitches_move_nothing_wherever_they_come(seed, places, glitch, first, size):
    clean = np.float32(np.random.default_rng(seed).normal([2, 7], 0.037, (600, 2)))
    values = clean.copy()
    values[list(places), 0] = glitch
    part = measured(values, first, size)
    assert part.std[0] == pytest.approx(np.delete(clean[:, 0], list(places)).std(), rel=1e-3)
    assert part.shift[0] == pytest.approx(2, abs=0.01)
    assert part.std[1] == pytest.approx(clean[:, 1].std(), rel=1e-3)


@pytest.mark.parametrize("bad", [slice(5000, 5020), slice(None, None, 500)], ids=["a dropout", "now and then"])
def test_nor_do_many_in_a_long_run(bad):
    values = np.float32(np.random.default_rng(0).normal(size=20_000))
    clean = np.delete(values, bad)
    values[bad] = -9999
    assert_as_numpy(measured(values), clean, 1e-3)


@pytest.mark.parametrize("place", [50, 500, 3000])
def test_a_glitch_does_not_get_in_with_a_rare_flag(place):
    clean = flags(np.random.default_rng(0), 5000, 0.01)
    values = clean.copy()
    values[place] = -9999
    assert_as_numpy(measured(values), clean, 0.1)


def test_a_saved_state_goes_on_exactly_and_a_released_one_is_protected():
    values = flags(np.random.default_rng(0), 2000, 0.01)[:, None]
    values[[300, 1500]] = -9999
    saved, resumed, released = measured(values[:612]).state_dict(), new_part(values), measured(1e6 * values)
    resumed.load_state_dict(saved)
    whole = measured(values).state_dict()
    th.testing.assert_close(measured(values[612:], 256, part=resumed).state_dict(), whole, rtol=0, atol=0)

    released.load_state_dict({key: whole[key] for key in ("shift", "scale", "std", "count")})
    assert th.equal(released(th.from_numpy(values)), resumed(th.from_numpy(values)))
    assert measured(values, part=released).std == pytest.approx(resumed.std, rel=0.05)


@pytest.mark.parametrize(
    ("centre", "spread", "dtype"), [(48.137, 2e-5, float), (1.7e9, 10, float), (1.7e9, 10, np.int64)]
)
def test_what_float32_cannot_hold_is_warned_of(centre, spread, dtype):
    values = np.random.default_rng(0).uniform([0, centre - spread], [9, centre + spread], (300, 2)).astype(dtype)
    with pytest.warns(UserWarning, match=r"'obs' at \[1\] varies too little beside its size for float32"):
        measured(values)


def test_constants_and_rounding_are_only_shifted():
    angles = np.random.default_rng(0).normal(size=1000)
    values = np.stack([np.full(1000, 0.1), np.zeros(1000), np.sin(angles) ** 2 + np.cos(angles) ** 2], axis=1)
    assert measured(values).scale.tolist() == [1, 1, 1]
    assert measured(np.sin(np.float32(angles)) ** 2 + np.cos(np.float32(angles)) ** 2).scale == 1


class Sensor(Bandit):
    """Pays for telling on which side of ``centre`` the reading lies. One reading may be a glitch."""

    def __init__(self, centre, spread, glitch_at=None):
        space = spaces.Box(centre - spread, centre + spread, (1,), np.float64)
        super().__init__(spaces.Discrete(2), lambda obs, action, rng: (obs[0] > centre) == action, space)
        self.glitch_at, self.n_resets = glitch_at, 0

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        self.n_resets += 1
        return np.array([-9999.0]) if self.n_resets == self.glitch_at else observation, info


def accuracy(centre, spread, glitch_at=None):
    options = {"learning_starts": 100, "batch_size": 32, "learning_rate": 5e-3, "exploration_final_eps": 0.5}
    model = small(AxiomDQN, Sensor(centre, spread, glitch_at), **options).learn(1000)
    readings = np.linspace(centre - spread, centre + spread, 200)[:, None]
    return np.mean(model.predict(readings, deterministic=True)[0] == (readings[:, 0] > centre))


@pytest.mark.parametrize("glitch_at", [1, 400])
def test_a_task_is_learned_in_spite_of_a_glitch(glitch_at):
    assert accuracy(0.0, 0.06, glitch_at) > 0.95


def test_a_few_steps_of_float32_are_learned_from():
    with pytest.warns(UserWarning, match="float32"):
        assert accuracy(48.137, 2e-5) > 0.85
