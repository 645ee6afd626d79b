"""What code that was written for SB3's buffers does to ours, with SB3's as the oracle."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_axiom import AxiomDQN, record_demos
from sb3_axiom.native.calls import Chain
from sb3_axiom.replay import AxiomReplayBuffer, Drawn
from sb3_axiom.stock.buffers import StockReplay
from tests.envs import Random, small, weights
from tests.replay.test_buffer import ACTIONS, fill, give_demos, make
from tests.replay.test_terms import Distance

VECTOR = spaces.Box(0, 255, (3,))
NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def both(space=VECTOR, size=20, edits=False):
    """Ours and SB3's after the same 11 steps of three envs."""
    is_dict, rng = isinstance(space, spaces.Dict), np.random.default_rng(0)
    buffers = [
        x(size, space, ACTIONS, "cpu", 3) for x in (AxiomReplayBuffer, DictReplayBuffer if is_dict else ReplayBuffer)
    ]

    def observe(part=space):
        if isinstance(part, spaces.Dict):
            return {key: observe(x) for key, x in part.items()}
        return rng.integers(200, size=(3, *part.shape)).astype(part.dtype)

    obs = observe()
    for step in range(11):
        if edits:
            (obs["b"] if is_dict else obs)[step % 3].flat[-1] += 1
        next_obs, infos = observe(), [{"TimeLimit.truncated": step == 8 and env == 0} for env in range(3)]
        rest = rng.integers(2, size=3), rng.random(3), np.full(3, step == 8), infos
        for buffer in buffers:
            buffer.add(obs, next_obs, *rest)
        obs = next_obs
    return buffers


@pytest.mark.parametrize(
    "space", [VECTOR, spaces.Box(0, 255, (32, 32, 2), np.uint8), spaces.Dict(a=VECTOR, b=VECTOR)], ids=type
)
def test_an_observation_that_was_edited_in_place_is_stored_as_it_is_given(space):
    ours, theirs = both(space, edits=True)
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    for name in NAMES:
        first, second = (x if isinstance(x, dict) else {"": x} for x in (getattr(ours, name), getattr(theirs, name)))
        for key in second:
            np.testing.assert_array_equal(first[key], second[key], strict=True)


def test_a_bad_choice_is_refused_in_the_middle_of_an_episode():
    buffer, obs = make(9), np.zeros((1, 1))
    buffer.add(obs, obs, np.array([1]), np.zeros(1), np.zeros(1), [{}])
    with pytest.raises(ValueError, match="choices counted from 0"):
        buffer.add(obs, obs, np.array([-1]), np.zeros(1), np.zeros(1), [{}])
    assert buffer.n_transitions == 1


@pytest.mark.parametrize("size", [20, 60])
def test_the_arrays_are_read_as_sb3s(size):
    ours, theirs = (buffer.observations for buffer in both(size=size))
    mask, at = theirs[..., 0] > 99, np.s_
    keys = [
        2,
        -1,
        at[1:5],
        at[::-2, 1],
        at[2, 1, 0],
        at[[4, 0], [1, 2], :],
        at[[[1], [2]], :, 1],
        at[3, ..., 1],
        at[..., 1],
    ]
    for key in [*keys, at[1, :, [0, 2]], at[:0], at[None], (), mask, mask[:, 0], at[:, 0]]:
        np.testing.assert_array_equal(ours[key], theirs[key], strict=True)
    for use in (np.asarray, np.shape, len, list, np.sin, lambda x: x > 9, lambda x: 2 * x, lambda x: x.max(axis=0)):
        np.testing.assert_array_equal(use(ours), use(theirs), strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)), theirs, strict=True)
    with pytest.raises(IndexError):
        ours[len(theirs)]


def test_reading_a_row_reads_no_other(monkeypatch):
    buffer, counts = fill(make(1000, 2), 1000), []
    pool = buffer.experience.storage.columns["obs"]
    monkeypatch.setattr(pool, "read", lambda rows, read=pool.read: counts.append(len(rows)) or read(rows))
    assert buffer.next_observations[5].tolist() == [[12], [13]] and sum(counts) == 2


def test_a_write_acts_or_is_refused():
    buffer = fill(make(2), 2)
    buffer.rewards[1] += 4
    buffer.rewards *= 2
    assert buffer.to_transitions().rewards.tolist() == [0, 10]
    ours, _ = both(spaces.Dict(a=VECTOR, b=VECTOR))
    for target in (ours.rewards, ours.dones[0], ours.actions[:2], np.asarray(ours.timeouts), ours.observations):
        with pytest.raises(ValueError, match="read-only"):
            target[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        ours.observations["a"] *= 2


@pytest.mark.parametrize("size", [20, 60])
def test_the_recent_reward(size):
    ours, theirs = both(size=size)
    stock = StockReplay(theirs, ours.observation_codec, ours.action_codec, 0.9)
    newest = theirs.rewards[np.arange(11) % theirs.buffer_size].ravel()
    for n in (1, 17, 999)[: 2 + (size > 33)]:
        assert ours.recent_reward(n) == stock.recent_reward(n) == pytest.approx(newest[-n:].mean())
    ours.reset(), theirs.reset()
    assert ours.recent_reward(5) is None is stock.recent_reward(5)


def halved(samples):
    return samples._replace(rewards=samples.rewards / 2)


class Halving(AxiomReplayBuffer):
    def sample(self, batch_size, env=None):
        return halved(super().sample(batch_size, env))


def wrap(model, change):
    sample = model.replay_buffer.sample
    model.replay_buffer.sample = lambda *args, **kwargs: change(sample(*args, **kwargs))
    return model


def test_a_replaced_sample_acts_in_the_update():
    def trained(change=None, **options):
        model = small(AxiomDQN, **{"per": False, "n_steps": 2, "reward_scale": 1.0} | options)
        return weights((wrap(model, change) if change else model).learn(40))

    expected = trained(lambda samples: samples, reward_scale=0.5)
    np.testing.assert_array_equal(trained(halved), expected)
    np.testing.assert_array_equal(trained(replay_buffer_class=Halving), expected)
    with pytest.raises(ValueError, match="must pass on the batch's discounts"):
        trained(lambda samples: samples._replace(discounts=None))


def test_a_sample_that_is_wrapped_late_acts():
    model, seen = small(AxiomDQN, per=False).learn(200), []
    wrap(model, lambda samples: seen.append(samples) or samples).train(3, 8)
    assert len(seen) == 3


def test_what_cannot_act_is_refused_by_name():
    class Inner(AxiomReplayBuffer):
        def _get_samples(self, *args, **kwargs):
            return halved(super()._get_samples(*args, **kwargs))

    for options, message in [
        ({"per": True}, r"sample\(\) has been replaced.*Give per=False"),
        ({"per": False, "demos": record_demos(Random(), lambda _: 0, 1, seed=0)}, "cannot serve for demos"),
        ({"replay_buffer_class": Inner}, r"does not draw through _get_samples\(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            small(AxiomDQN, **{"replay_buffer_class": Halving} | options).learn(30)


def test_a_dropped_buffer_is_freed_at_once():
    def use():
        buffer = give_demos(make(50, per=True, trap_aware=True, trap_penalty=1.0, reward_terms=[Distance()]))
        drawn = Drawn(4, buffer.observation_codec.leaves, (), buffer.action_codec, ())
        fill(buffer, 20).aim(drawn, 1.0, None, 1.0)
        steps = buffer.drawing(drawn, np.random.default_rng(0), None)
        Chain([*steps, *buffer.prioritising(drawn.rows, np.ones(4, np.float32))])()
        buffer.sample(2), buffer.logged(), buffer.observations[0], pickle.dumps(buffer)
        return [weakref.ref(x) for x in (buffer, buffer.experience.storage.links, buffer.demos)]

    use()  # numba's compiler leaves cycles of its own.
    gc.disable()
    try:
        assert [reference() for reference in use()] == [None] * 3
    finally:
        gc.enable()
