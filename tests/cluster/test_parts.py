"""What can be shown of Ray without starting it."""

import os
import signal
import warnings
from types import SimpleNamespace

import pytest
import ray
import ray._private.accelerators.tpu as tpu
from stable_baselines3 import DQN

from sb3_axiom.callbacks import CheckpointCallback
from sb3_axiom.files import folders
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.search import cluster, run_copy
from sb3_axiom.zoo.search.guard import loopback_only
from sb3_axiom.zoo.search.run_copy import RunCopy
from tests.zoo.helpers import Ticker


@pytest.fixture
def inits(monkeypatch):
    """In place of starting or joining, ``ray.init`` notes whether the guard is on. Nothing here reaches a socket."""
    guarded = []
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: guarded.append("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" in os.environ))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    return guarded


@pytest.mark.parametrize("address", ["local", "127.0.0.1:6379", "localhost:6379", "[::1]:6379", "head.example:6379"])
def test_the_guard_covers_every_cluster_on_loopback(inits, address):
    with cluster.cluster(address):
        assert inits == ["example" not in address]
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER"),
        lambda patch: patch.delattr("ray._private.node.Node.start_api_server"),
        lambda patch: patch.delattr("ray._private.accelerators.tpu._get_tpu_metadata"),
        lambda patch: patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR", "RAY_RENAMED"),
        lambda patch: patch.setattr("ray.util.get_node_ip_address", lambda: "192.0.2.1"),
        lambda patch: patch.setattr(
            "ray.util.get_node_ip_address", lambda: ray._private.services.node_ip_address_from_perspective()
        ),
    ],
)
def test_a_ray_that_the_guard_does_not_fit_is_not_started(inits, monkeypatch, change):
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", lambda *_: "127.0.0.1")
    change(monkeypatch)
    with pytest.raises(ValueError, match="cannot be kept from asking outside addresses"), cluster.cluster():
        pass
    assert not inits


def test_a_node_with_a_tpu_asks_no_metadata_server(monkeypatch):
    asked = []
    monkeypatch.setattr(
        tpu.requests, "get", lambda url, **_: asked.append(url) or SimpleNamespace(status_code=0, text="")
    )
    with loopback_only():
        tpu.TPUAcceleratorManager.get_current_node_accelerator_type()
    assert not asked
    tpu.TPUAcceleratorManager.get_current_node_accelerator_type()
    assert asked


@pytest.fixture
def reserve(monkeypatch):
    def reserve(n_gpus, device, threads=1, share=None):
        nodes = [{"CPU": 8}, {"CPU": 4, **({"GPU": n_gpus} if n_gpus else {})}]
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": each} for each in nodes])
        return cluster.reservation(Experiment("dqn", "CartPole-v1", {}, device=device, num_threads=threads), share)

    return reserve


@pytest.mark.parametrize(
    ("given", "cpus", "gpus", "warning"),
    [
        ((2, "cuda"), 1, 1, ""),
        ((2, "cuda:0", 6, 0.25), 4, 0.25, ""),
        ((2, "auto", 1, 0.5), 1, 0.5, ""),
        ((2, "cpu", 6), 6, 0, ""),
        ((0, "auto", 100), 8, 0, ""),
        ((0, "auto", -1), 1, 0, ""),
        ((2, "auto"), 1, 0, "choose with --device"),
        ((0, "cuda"), 1, 0, "no GPU up"),
    ],
)
def test_what_a_job_reserves(reserve, given, cpus, gpus, warning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert reserve(*given) == {"num_cpus": cpus, "num_gpus": gpus}
    assert [warning in str(each.message) for each in caught] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("given", "cause"),
    [((2, "cuda:1"), "Ray chooses"), ((2, "cpu", 1, 0.5), "--device cpu"), ((0, "cuda", 1, 0.5), "has none up")],
)
def test_what_a_job_cannot_reserve(reserve, given, cause):
    with pytest.raises(ValueError, match=cause):
        reserve(*given)


@pytest.mark.parametrize(
    ("cpus", "count", "shares"), [((0, 2, 6), 16, (0, 4, 12)), ((4, 4), 2, (1, 1)), ((0,), 3, (3,))]
)
def test_envs_are_spread_by_the_cpus(monkeypatch, cpus, count, shares):
    nodes = [{"Alive": True, "NodeID": index, "Resources": {"CPU": float(n)}} for index, n in enumerate(cpus)]
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": False, "NodeID": -1, "Resources": {"CPU": 9}}, *nodes])
    assert tuple(map(cluster.spread(count).count, range(len(cpus)))) == shares


def test_a_cancelled_task_does_not_pass_for_finished(tmp_path, monkeypatch):
    """Ray blocks SIGINT in its workers, and cancels a task by setting off its handler."""

    class Cancelled(Ticker):
        def step(self, action):
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
            return super().step(action)

    monkeypatch.setattr(signal, "raise_signal", lambda number: None)
    with pytest.raises(KeyboardInterrupt):
        DQN("MlpPolicy", Cancelled(), buffer_size=10).learn(20, CheckpointCallback(tmp_path / "a.zip", 0))
    assert (tmp_path / "a.zip").exists()


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "run" / "env").mkdir(parents=True)
    for name in ("env/args.yml", "checkpoint.zip", "progress.json"):
        (tmp_path / "run" / name).write_text("old")
    home = SimpleNamespace(call=lambda function, *args: function(*args))
    return RunCopy(home, tmp_path / "run", tmp_path / "far")


def test_a_copy_sends_what_has_changed_and_the_result_last(copy, monkeypatch):
    written, write = [], run_copy.atomic_write
    monkeypatch.setattr(run_copy, "atomic_write", lambda path: written.append(path.name) or write(path))
    assert (copy.folder / "env" / "args.yml").read_text() == "old"
    for name in ("result.json", "checkpoint.zip", "progress.json", ".a.partial"):
        (copy.folder / name).write_text("newer")
    copy.send()
    (copy.folder / "checkpoint.zip").unlink()
    copy.send()
    assert written == ["progress.json", "checkpoint.zip", "result.json"]
    at_home = {path.name: path.read_text() for path in copy.original.rglob("[!.]*.*")}
    assert at_home == {"args.yml": "old", "progress.json": "newer", "result.json": "newer"}


def test_a_copy_overwrites_no_other_trainer(copy, monkeypatch):
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0)
    (copy.folder / "checkpoint.zip").write_text("ours")
    with folders.lock(copy.original), pytest.raises(ValueError, match="still training"):
        copy.send()
    (copy.original / "checkpoint.zip").write_text("theirs")
    with pytest.raises(ValueError, match="another process has written"):
        copy.send()
    assert (copy.original / "checkpoint.zip").read_text() == "theirs"
