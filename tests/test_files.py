import errno
import os
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from sb3_axiom.files import atomic, atomic_folder, atomic_write, fit_folder, folders
from sb3_axiom.files.archive import DAMAGE, open_arrays
from sb3_axiom.runtime.checksum import BLANK_CHECKSUM, with_checksum

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no modes or groups")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "model.zip").write_bytes(b"old")
    return tmp_path / "model.zip"


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


@pytest.fixture
def reader(monkeypatch):
    """As on Windows, the target cannot be replaced until its reader has gone, some pauses later. No time passes."""
    real, pauses = os.replace, []

    def hold(n_pauses, winerror):
        def replace(source, target):
            if len(pauses) < n_pauses:
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = winerror
                raise error
            real(source, target)

        monkeypatch.setattr(os, "replace", replace)
        monkeypatch.setattr(atomic.time, "sleep", pauses.append)
        return pauses

    return hold


@pytest.mark.parametrize("winerror", [5, 32])
def test_a_write_waits_for_a_reader(target, reader, winerror):
    pauses = reader(3, winerror)
    write(target)
    assert target.read_bytes() == b"new" and len(pauses) == 3


def test_a_reader_that_stays_is_named_and_keeps_its_file(target, reader):
    pauses = reader(1000, 5)
    with pytest.raises(PermissionError, match=r"model\.zip is read-only or open in another program"):
        write(target)
    assert 10 < sum(pauses) < 15
    assert target.read_bytes() == b"old" and list(target.parent.iterdir()) == [target]


def test_any_other_refusal_is_not_waited_for(target, reader):
    pauses = reader(1, None)
    with pytest.raises(PermissionError, match="Access is denied"):
        write(target)
    assert not pauses


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot open a folder")
def test_the_bytes_are_synced_before_the_name_and_the_folder_after(target, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda number: synced.append((os.fstat(number).st_ino, target.read_bytes())))
    write(target)
    assert synced == [(target.stat().st_ino, b"old"), (target.parent.stat().st_ino, b"new")]


def test_a_folder_that_cannot_be_synced_is_no_error(target, monkeypatch):
    def fsync(number):
        if stat.S_ISDIR(os.fstat(number).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    write(target)
    assert target.read_bytes() == b"new"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_folder(folder, content, names="abc"):
    with atomic_folder(folder, names) as staged:
        for name in names:
            (staged / name).write_bytes(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@posix_only
@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o400, 0o666, 0o755])
def test_permissions_stay_and_the_partial_file_is_never_more_open(target, monkeypatch, wanted):
    at_creation, real = [], atomic.copy_permissions
    monkeypatch.setattr(atomic, "copy_permissions", lambda old, new: (at_creation.append(mode(new)), real(old, new)))
    target.chmod(wanted)
    os.utime(target, (0, 0))
    write(target)
    assert mode(target) == wanted and not at_creation[0] & ~(wanted & 0o700) and target.stat().st_mtime > 0


@posix_only
def test_a_new_file_gets_the_usual_mode_and_a_pipe_is_not_replaced(target):
    write(new := target.with_name("n" * 250))
    assert mode(new) == mode(target)
    os.mkfifo(pipe := target.with_name("pipe"))
    with pytest.raises(OSError, match="device or a pipe"):
        write(pipe)


@pytest.mark.skipif(os.name == "nt" or os.getuid(), reason="only root may choose any owner")
def test_the_owner_stays_and_another_group_gains_nothing(target, monkeypatch):
    os.chown(target, 12, 34)
    target.chmod(0o660)
    write(target)
    assert (target.stat().st_uid, target.stat().st_gid, mode(target)) == (12, 34, 0o660)

    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    write(target)
    assert mode(target) == 0o600


@posix_only
def test_a_folder_keeps_its_permissions_and_other_files(tmp_path):
    write_folder(folder := tmp_path / "fit", b"old")
    (folder / "notes").write_bytes(b"mine")
    folder.chmod(0o750)
    (folder / "a").chmod(0o600)
    write_folder(folder, b"new")
    assert contents(folder) == {"a": b"new", "b": b"new", "c": b"new", "notes": b"mine"}
    assert (mode(folder), mode(folder / "a"), mode(folder / "b")) == (0o750, 0o600, mode(folder / "notes"))


def test_a_killed_writers_file_goes_with_the_next_save_and_a_live_ones_stays(target):
    script = "import os, sys, sb3_axiom.files as f\nwith f.atomic_write(sys.argv[1]): os._exit(9)"
    assert subprocess.call([sys.executable, "-c", script, target]) == 9
    assert len(os.listdir(target.parent)) == 2
    for name, age in ((".old.0123abcd.partial", 10**6), (".young.0123abcd.partial", 60), (".mine.partial", 10**6)):
        target.with_name(name).touch()
        os.utime(target.with_name(name), (target.stat().st_mtime - age,) * 2)
    with atomic_write(target) as file:
        write(target.with_name("other"))
        file.write(b"last")
    expected = {"model.zip": b"last", "other": b"new", ".young.0123abcd.partial": b"", ".mine.partial": b""}
    assert contents(target.parent) == expected


KILLED = """
import os, sys
from sb3_axiom.files import atomic_folder, fit_folder
real, left = os.replace, iter(range(int(sys.argv[2])))
os.replace = lambda *paths: os._exit(9) if next(left, None) is None else real(*paths)
with atomic_folder(sys.argv[1], fit_folder.FILES) as staged:
    for name in fit_folder.FILES:
        (staged / name).write_bytes(b"new")
"""


@pytest.mark.parametrize("renames", [0, 1, 3, 6])
def test_a_kill_between_two_renames_leaves_the_earlier_fit(tmp_path, renames):
    write_folder(tmp_path, b"old", fit_folder.FILES)
    assert subprocess.call([sys.executable, "-c", KILLED, tmp_path, str(renames)]) == 9
    assert fit_folder.policy_in(tmp_path).read_bytes() == b"old"
    write(tmp_path / "other")
    assert contents(tmp_path) == dict.fromkeys(fit_folder.FILES, b"old") | {"other": b"new"}


@pytest.mark.parametrize("failing", "abc")
def test_an_error_between_two_renames_leaves_the_earlier_files(tmp_path, monkeypatch, failing):
    def replace(source, target):
        if target.name == failing:
            raise PermissionError("in use")
        os.replace(source, target)

    write_folder(tmp_path, b"old", "bc")
    monkeypatch.setattr(folders, "replace", replace)
    with pytest.raises(PermissionError, match="in use"):
        write_folder(tmp_path, b"new")
    assert contents(tmp_path) == {"b": b"old", "c": b"old"}


def test_a_changed_estimate_is_noticed(tmp_path):
    content = with_checksum(f'{{"gamma": 0.9, "sb3_axiom_checksum": "{BLANK_CHECKSUM}"}}'.encode())
    write_folder(tmp_path, content, fit_folder.FILES)
    assert fit_folder.estimate_of(tmp_path).read_bytes() == content
    write_folder(tmp_path, content.replace(b"0.9", b"0.8"), fit_folder.FILES)
    with pytest.raises(ValueError, match=r"estimate\.json is damaged"):
        fit_folder.policy_in(tmp_path)


def test_no_flipped_bit_in_an_npz_goes_unnoticed(tmp_path):
    path, arrays = tmp_path / "a.npz", {"long": np.arange(9000, dtype=np.uint8), "last": np.ones(2)}
    np.savez(path, **arrays)
    whole = path.read_bytes()
    for place in [*range(200), *range(len(whole) - 400, len(whole))]:
        for bit in (1, 8, 128):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                with open_arrays(path) as opened:
                    found = dict(opened)
            except (zipfile.BadZipFile, *DAMAGE):
                continue
            np.testing.assert_equal(found, arrays, f"byte {place}")
