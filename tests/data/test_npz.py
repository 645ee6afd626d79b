import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_axiom.data import Transitions
from tests.data.helpers import as_lists, encode

FIXTURE = Path(__file__).parents[1] / "fixtures" / "demos_v1.npz"
IN_FIXTURE = {
    "observations/arm.angle": [[0.0, 0.5], [1.0, 1.5]],
    "observations/mode": [0, 1],
    "actions/0": [1, 0],
    "actions/1": [[0.25], [-1.0]],
    "rewards": [1.5, -2.0],
    "next_observations/arm.angle": [[1.0, 1.5], [2.0, 2.5]],
    "next_observations/mode": [1, 2],
    "terminations": [False, True],
    "truncations": [False, False],
    "infos/is_trap": [True, False],
}
OURS = {
    "observations": [0, 1, 10, 11],
    "actions": [0, 1, 0, 1],
    "rewards": [1, 2, 3, 4],
    "next_observations": [1, 2, 11, 12],
    "terminations": [False, True, False, False],
    "truncations": [False, False, False, True],
}


@pytest.fixture
def load(tmp_path):
    def load(drop=(), **arrays):
        np.savez_compressed(tmp_path / "log.npz", **{k: v for k, v in {**OURS, **arrays}.items() if k not in drop})
        return Transitions.load(tmp_path / "log.npz")

    return load


def test_format_1_is_read_and_written(tmp_path):
    log = Transitions.load(FIXTURE)
    assert as_lists(log) == IN_FIXTURE
    log.save(tmp_path / "new" / "copy")
    assert as_lists(Transitions.load(str(tmp_path / "new" / "copy"))) == IN_FIXTURE
    with np.load(tmp_path / "new" / "copy") as saved:
        assert {key: saved[key].tolist() for key in saved} == {"format_version": 1, **IN_FIXTURE}


@pytest.mark.parametrize(
    ("drop", "arrays"),
    [
        (("terminations", "truncations"), {"terminals": [0.0, 1, 0, 0], "timeouts": [[0.0], [0], [0], [1]]}),
        (("terminations", "truncations"), {"dones": [0, 1, 0, 1], "timeouts": [0, 0, 0, 1]}),
        (("truncations",), {"dones": [0, 1, 0, 1]}),
        (("observations", "next_observations"), {"obs": [0, 1, 10, 11], "Next_Obs": [1, 2, 11, 12]}),
        (("next_observations",), {"observations": [0, 1, 2, 10, 11, 12]}),
        ((), {"rewards": [[1], [2], [3], [4]], "infos/qpos": np.zeros((4, 3)), "infos": [{}] * 4, "note": [None]}),
    ],
)
def test_other_spellings(load, drop, arrays):
    assert as_lists(load(drop, **arrays)) == OURS


@pytest.mark.parametrize(
    ("drop", "arrays", "message"),
    [
        (("actions",), {"act": [0]}, "no 'actions'; it has .*'act'"),
        (("terminations",), {}, "no 'terminations'"),
        ((), {"obs": [0]}, "'observations' and 'obs' both"),
        ((), {"observations/x": [0]}, "'observations' and 'observations/x' both"),
        ((), {"dones": [0]}, "dones has 1 rows"),
        ((), {"format_version": 2}, "format 2.*upgrade"),
        ((), {"format_version": "one"}, "whole number"),
    ],
)
def test_refusals_name_the_file(load, drop, arrays, message):
    with pytest.raises(ValueError, match=rf"log\.npz: .*{message}"):
        load(drop, **arrays)


def test_a_misfit_names_the_file_field_and_row(load):
    with pytest.raises(ValueError, match=r"demos \(.*log\.npz\): actions\[2\] = 7 is outside \[0, 1\]"):
        encode(load(actions=[0, 1, 7, 1]), spaces.Discrete(13), spaces.Discrete(2))


def test_nothing_is_unpickled(load, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    with pytest.raises(ValueError, match="actions holds pickled objects"):
        load(actions=[Marker()] * 4)
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match=r"not an \.npz"):
        Transitions.load(tmp_path / "pickle.npz")
    assert not (tmp_path / "unpickled").exists()


@given(st.integers(0, FIXTURE.stat().st_size - 1))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "cut.npz"
    path.write_bytes(FIXTURE.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"cut\.npz: the file is cut short"):
        Transitions.load(path)


def test_a_failed_save_keeps_the_earlier_file(load, tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space left")

    log = load()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError):
        log.save(tmp_path / "log.npz")
    assert as_lists(Transitions.load(tmp_path / "log.npz")) == OURS


def test_table_options_are_not_ignored():
    with pytest.raises(TypeError, match="takes no argument 'columns'"):
        Transitions.load(FIXTURE, columns={})
