"""Compiling the kernels where the CPU, the cache or the neighbours are not as they are here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_axiom
from sb3_axiom.native import cache

TRAIN = """
import sb3_axiom
model = sb3_axiom.AxiomDQN("MlpPolicy", "CartPole-v1", engine="fused", seed=0).learn(120)
print(sb3_axiom.__file__, model.policy.parameters_to_vector().sum())
"""


def start(script, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], cwd=cwd, env=environment, **pipes)


def finish(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, errors


def test_the_product_is_right_on_a_cpu_without_avx512(tmp_path):
    script = """
from sb3_axiom.engines.fused.kernels.simd import LANES
import tests.conftest  # hypothesis's settings, with no deadline.
from tests.engines.test_matmul import test_it_equals_numpy_and_writes_nowhere_else as check
from tests.engines.test_replay import test_a_random_program_gives_what_torch_gives as replay
check()
replay.hypothesis.inner_test(0)
print(LANES)
"""
    process = start(script, Path(__file__).parents[2], NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert finish(process)[0].strip() == "8"


@pytest.mark.slow
def test_two_processes_compile_at_once_and_a_third_need_not(tmp_path):
    first, second = map(finish, [start(TRAIN, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)])
    third = finish(start(TRAIN, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)))
    assert first[0] == second[0] == third[0]
    assert "compiling kernels" in first[1] + second[1]
    assert "compiling" not in third[1]


@pytest.mark.slow
def test_it_trains_where_no_cache_can_be_written(tmp_path):
    # A file in a folder's place stops even an administrator.
    package = shutil.copytree(
        Path(sb3_axiom.__file__).parent, tmp_path / "sb3_axiom", ignore=lambda *_: ["__pycache__"]
    )
    for marker in list(package.rglob("__init__.py")):
        marker.with_name("__pycache__").touch()
    blocked = str(package / "__pycache__")
    output, errors = finish(start(TRAIN, tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked, MPLCONFIGDIR=str(tmp_path)))
    assert output.startswith(str(package))
    assert "compiling kernels" in errors
    assert [*tmp_path.rglob("*.nbc"), *tmp_path.rglob("*.o")] == []


def test_a_damaged_or_outdated_cache_is_rebuilt(tmp_path):
    (tmp_path / "inner.py").write_text(
        "from sb3_axiom.native.jit import kernel\n@kernel\ndef number():\n    return 1\n"
    )
    (tmp_path / "outer.py").write_text("from inner import *\n@kernel\ndef call():\n    return number()\n")

    def run():
        script = "import outer; print(outer.call(), sum(outer.call.stats.cache_hits.values()))"
        return finish(start(script, tmp_path, PYTHONDONTWRITEBYTECODE="1"))[0].split()

    assert run() == ["1", "0"]
    inner, outer = sorted(tmp_path.rglob("*.nbc"))
    outer.write_bytes(outer.read_bytes()[:512] + bytes(512) + outer.read_bytes()[1024:])
    assert [run(), run()] == [["1", "0"], ["1", "1"]]
    outer.write_bytes(inner.read_bytes())  # Sound, but another entry's.
    assert run() == ["1", "0"]
    (tmp_path / "inner.py").write_text((tmp_path / "inner.py").read_text().replace("1", "22"))
    assert run() == ["22", "0"]


def test_a_warm_start_compiles_nothing_and_imports_nothing_large(tmp_path):
    script = """
import sys
from llvmlite import binding
from sb3_axiom import compat
emit, emitted = binding.TargetMachine.emit_object, []
binding.TargetMachine.emit_object = lambda *arguments: emitted.append(1) or emit(*arguments)
for cls, env in ((compat.DQN, "CartPole-v1"), (compat.SAC, "Pendulum-v1")):
    assert cls("MlpPolicy", env, batch_size=8, device="cpu").learn(120).active_engine == "fused"
print(len(emitted), *{"torch._dynamo", "sympy", "scipy.linalg", "pandas", "matplotlib"} & set(sys.modules))
"""
    for _ in range(2):
        output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert output.stdout.split() == ["0"]


def test_a_loaded_model_predicts_without_compiling_an_update(tmp_path):
    sb3_axiom.AxiomDQN("MlpPolicy", "CartPole-v1").learn(120).save(tmp_path / "model")
    model = sb3_axiom.AxiomDQN.load(tmp_path / "model")
    for _ in range(5):
        model.predict(model.observation_space.sample())
    assert not getattr(model._axiom.updater.engine, "_programs", None)


def test_the_cache_refuses_damaged_entries_and_keeps_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    for n in range(6):
        cache.write(tmp_path / str(n), f"key {n}", bytes([n]))
        os.utime(tmp_path / str(n), (n, n))
    assert [cache.read(tmp_path / "0", key) for key in ("key 0", "key 1")] == [bytes([0]), None]
    (tmp_path / "5").write_bytes((tmp_path / "5").read_bytes()[:-1] + b"!")
    assert cache.read(tmp_path / "5", "key 5") is None
    cache.trim(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "4", "5"]
