"""A run that survives: its checkpoint, its journal and what may go wrong with them."""

import errno
import json
import os
import shutil
import signal
import zlib

import numpy as np
import pytest
from gymnasium import spaces

from sb3_axiom import AxiomDQN, Transitions
from sb3_axiom.live.folder import Folder
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import weights
from tests.fixtures import make_journal
from tests.live.helpers import copy_as_if_killed, count, episodes, stored, tiny, wait_for

EXPORT = Folder.export


@pytest.fixture(autouse=True)
def no_export(monkeypatch):
    monkeypatch.setattr(Folder, "export", lambda *_: None)  # It is most of a short run's time.


@pytest.fixture
def killed(tmp_path):
    """The folder of a run that died after 10 steps, and its journal."""
    with tiny().live(tmp_path / "first", background=False, max_streams=2) as agent:
        count(agent, 0, 10)
        folder = copy_as_if_killed(tmp_path / "first", tmp_path / "run", agent)
    return folder, next(folder.glob("*.journal"))


def resumed(folder, **options):
    (model := tiny(**options)).live(folder, background=False).close()
    return model


def test_the_same_call_resumes_from_the_checkpoint_and_the_journal(tmp_path, monkeypatch):
    options = {"learning_starts": 10, "exploration_fraction": 1.0, "exploration_final_eps": 0.0, "seed": None}
    model = tiny(**options)
    with model.live(tmp_path / "run", background=False, steps=100, save_every=1e-3) as agent:
        count(agent, 0, 20)
        wait_for(lambda: count(agent, model.num_timesteps, model.num_timesteps + 1) and agent._folder._saved > 20)
        monkeypatch.setattr(Folder, "save_if_due", lambda *_: None)
        saved = AxiomDQN.load(tmp_path / "run" / "checkpoint.zip")
        count(agent, model.num_timesteps, end := model.num_timesteps + 9)
        copy_as_if_killed(tmp_path / "run", tmp_path / "copy", agent)
        monkeypatch.setattr(Folder, "export", EXPORT)
    assert sorted(x.name for x in (tmp_path / "run").glob("[!.]*")) == ["checkpoint.zip", "policy.onnx"]
    values = OnnxPolicy(tmp_path / "run" / "policy.onnx").outputs([3.0])["q_values"]
    np.testing.assert_allclose(values, model.q_values([3.0]), rtol=1e-4)
    monkeypatch.setattr(Folder, "export", lambda *_: None)
    assert saved._n_updates < model._n_updates
    for folder, steps in (("copy", 100), ("run", 5000)):  # A longer span does not bring ε back up.
        with (again := tiny(**options)).live(tmp_path / folder, background=False, steps=steps) as agent:
            assert np.array_equal(weights(again), weights(model)) or folder == "copy"
            assert (again.num_timesteps, again._n_updates) == (end, model._n_updates)
            assert again.exploration_rate == model.exploration_rate
            count(agent, end, end + 2)
        assert episodes(again) == [list(range(end)), [end, end + 1]]


def test_a_model_that_comes_back_keeps_what_was_done_to_it_meanwhile(tmp_path):
    model = tiny(exploration_fraction=0.1, exploration_final_eps=0.0)
    with model.live(tmp_path, background=False, steps=100) as agent:
        count(agent, 0, 20)
    model.add_transitions(Transitions.from_arrays([[50], [51]], [0], [50]))
    model.exploration_initial_eps = 0.5
    with model.live(tmp_path, background=False, steps=100) as agent:
        count(agent, 20, 25)
    assert model.exploration_rate == pytest.approx(0.25)
    assert episodes(resumed(tmp_path)) == [list(range(20)), [50], list(range(20, 25))]


def test_sigterm_leaves_the_block_and_a_smaller_buffer_keeps_the_newest_steps(tmp_path):
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit), tiny().live(tmp_path, background=False) as agent:
        count(agent, 0, 20)
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    assert signal.signal(signal.SIGTERM, before) is signal.SIG_DFL
    assert episodes(resumed(tmp_path, buffer_size=5)) == [list(range(15, 20))]


@pytest.mark.parametrize("n_lost", [1, 30, 10_000])
def test_a_journal_that_was_cut_short_gives_its_whole_steps(killed, n_lost):
    folder, journal = killed
    header, _, steps = journal.read_bytes().partition(b"\n")
    journal.write_bytes(journal.read_bytes()[:-n_lost] or header[:20])
    assert resumed(folder).num_timesteps == max(10 + -n_lost // ((len(steps) - 4) // 10), 0)


def test_a_damaged_step_is_left_out_and_told_of(killed):
    folder, journal = killed
    data = bytearray(journal.read_bytes())
    data[data.rindex(np.float32(4).tobytes() + np.float32(5).tobytes())] ^= 1
    journal.write_bytes(data)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert episodes(resumed(folder)) == [[0, 1, 2, 3], [5, 6, 7, 8, 9]]


def test_a_full_disk_is_told_of_and_costs_only_the_steps_while_it_lasts(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = tiny()
    with pytest.warns(RuntimeWarning, match="No space left") as told, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with model.live(tmp_path / "run", background=False) as agent:
            count(agent, 0, 5)
            wait_for(lambda: len(agent.problems) == 2)
            patch.undo()
            count(agent, 5, 8)
            copy_as_if_killed(tmp_path / "run", tmp_path / "copy", agent)
    assert ["journal" in str(x.message) for x in told] == [False, True]
    assert episodes(model) == [list(range(8))]
    assert stored(resumed(tmp_path / "copy")).rewards.tolist()[-3:] == [5, 6, 7]


def test_a_folder_that_does_not_fit_is_refused_and_left_alone(killed, tmp_path):
    folder, journal = killed
    before = {x: x.read_bytes() for x in folder.iterdir()}
    for options, message in [
        ({"actions": spaces.Discrete(4)}, r"its action_space is Discrete\(3\)"),
        ({"noisy": True}, "it has another network"),
        ({"limits": {"cost": 1}}, "do not fit this model, first in 'amount/cost'"),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed(folder, **options)
    with (ahead := tiny()).live(tmp_path / "other", background=False) as agent:
        count(agent, 0, 20)
        with pytest.raises(ValueError, match="another agent is live"):
            resumed(tmp_path / "other")
    with pytest.raises(ValueError, match="has learned more than the run"):
        ahead.live(folder, background=False)
    assert {x: x.read_bytes() for x in folder.iterdir()} == before

    header = json.dumps({"format_version": 2}).encode() + b"\n"
    journal.write_bytes(header + zlib.crc32(header).to_bytes(4, "little"))
    with pytest.raises(ValueError, match="journal format 2"):
        resumed(folder)
    (tmp_path / "policy.onnx").write_text("that of a fit")
    with pytest.raises(ValueError, match=r"that live\(\) did not write"):
        resumed(tmp_path)


def test_a_journal_of_format_1_opens_whole(tmp_path):
    (model := make_journal.model()).live(shutil.copytree(make_journal.FOLDER, tmp_path / "run"), False).close()
    buffer, steps = model.replay_buffer, stored(model)
    assert (episodes(model), episodes(model, demos=True)) == ([[0, 2, 4], [1, 3, 5], [6]], [[7]])
    assert steps.actions.ravel().tolist() == (steps.rewards % 3).tolist()
    assert steps.next_observations["obs"].ravel().tolist() == (steps.rewards + 2).tolist()
    assert steps.terminated.tolist() == (steps.rewards == 4).tolist()
    assert buffer.experience.storage.amounts[:7].tolist() == [[t == 2, t / 2] for t in range(7)]
    assert (buffer.reader.n_traps, [x["r"] for x in model.ep_info_buffer]) == (1, [6, 9])
