"""Files of each released format go on opening whole. A fixture is never written again: a new format gets a new one."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_axiom import AxiomDQN, AxiomHybrid, load_safetensors
from sb3_axiom.learner import files
from sb3_axiom.replay import buffer as buffer_module
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import ALGORITHMS, Random, actions_of
from tests.fixtures import make_memory, make_sets, make_v2, make_v3
from tests.released.cases_v2 import frozen, moments, weights

FIXTURES = Path(__file__).parent / "fixtures" / "models_v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def actions(model):
    codec, observations = model.policy.action_codec, np.float32(EXPECTED["observations"])
    return codec.encode(codec.split(model.predict(observations, deterministic=True)[0]))


@pytest.mark.parametrize("cls", [cls for cls in ALGORITHMS if cls.__name__ in EXPECTED])
def test_a_model(cls):
    model = cls.load(FIXTURES / f"{cls.__name__}.zip", Random(None, actions_of(cls)))
    np.testing.assert_allclose(actions(model), EXPECTED[cls.__name__], atol=1e-5)
    assert model.learn(20, reset_num_timesteps=False).info()["updates"] == 14 + 4


def test_a_checkpoint_and_a_replay_buffer():
    model = AxiomDQN.load_checkpoint(FIXTURES / "checkpoint.zip", Random(None, actions_of(AxiomDQN)))
    other = AxiomDQN.load(FIXTURES / "checkpoint.zip")
    other.load_replay_buffer(FIXTURES / "replay_buffer.pkl")
    for buffer in (model.replay_buffer, other.replay_buffer):
        assert buffer.stats() == pytest.approx(EXPECTED["stats"])
        assert buffer.to_transitions().rewards.tolist() == EXPECTED["rewards"]
    assert model.pretrain(1).logger.name_to_value["train/loss"] == pytest.approx(EXPECTED["next_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("module", "constant", "kind"),
    [(files, "CHECKPOINT_FORMAT", "checkpoint"), (buffer_module, "FORMAT_VERSION", "replay buffer")],
)
def test_a_newer_checkpoint_or_replay_buffer_is_refused(module, constant, kind, tmp_path, monkeypatch):
    model = AxiomDQN.load_checkpoint(FIXTURES / "checkpoint.zip")
    save, load = (
        (model.save_checkpoint, AxiomDQN.load_checkpoint)
        if kind == "checkpoint"
        else (model.save_replay_buffer, model.load_replay_buffer)
    )
    with monkeypatch.context() as later_release:
        later_release.setattr(module, constant, 99)
        save(tmp_path / "newer.bin")
    with pytest.raises(ValueError, match=f"{kind} format 99.*upgrade sb3-axiom"):
        load(tmp_path / "newer.bin")


def test_version_2_of_a_model_a_checkpoint_a_replay_buffer_and_a_safetensors_file():
    expected = json.loads((make_v2.FOLDER / "expected.json").read_text())
    resumed = AxiomDQN.load_checkpoint(make_v2.FOLDER / "checkpoint.zip", make_v2.make_env())
    loaded = AxiomDQN.load(make_v2.FOLDER / "model.zip")
    loaded.load_replay_buffer(make_v2.FOLDER / "replay_buffer.pkl")
    progress = expected["state"]["progress"] | {
        "is_offline": False,
        "has_own_n_steps": False,
        "sought": [],
        "automatic": [],
        "is_live": False,
        "origin": 0,
        "learned_penalty": resumed.trap_penalty,
    }  # Which it lacks.
    assert make_v2.facts(resumed)["state"] == expected["state"] | {
        "codebook": None,
        "progress": progress,
        "as_built": [],
        "layer_settings": {},
        "plain": True,
        "trial": None,
    }
    for model in (resumed, loaded, load_safetensors(make_v2.FOLDER / "model.safetensors")):
        facts = make_v2.facts(model)
        assert [*facts["q_values"], facts["rate"]] == pytest.approx([*expected["q_values"], expected["rate"]], rel=1e-4)
        assert (facts["state"]["statistics"], model._axiom.progress.rate_end) == (expected["state"]["statistics"], 60)
    assert resumed.replay_buffer.stats() == loaded.replay_buffer.stats() == pytest.approx(expected["stats"])
    assert resumed.pretrain(1).logger.name_to_value["train/loss"] == pytest.approx(expected["next_loss"], rel=1e-4)


def test_version_3_of_a_model_a_checkpoint_and_a_safetensors_file():
    folder = make_v3.FOLDER
    expected = json.loads((folder / "expected.json").read_text())
    loaded, resumed = AxiomHybrid.load(folder / "model.zip"), AxiomHybrid.load_checkpoint(folder / "checkpoint.zip")
    plain = load_safetensors(folder / "model.safetensors", observation_stages=[make_v3.Total()])
    for policy in (loaded, resumed, plain):
        # The action, and the stage's own state. What lies between those is no part of a model's file.
        found, wanted = (np.array(x)[:, [0, 1, -3, -2, -1]] for x in (make_v3.episode(policy), expected["episode"]))
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    for model in (loaded, resumed):
        assert frozen(model) == pytest.approx(expected["frozen"], abs=1e-9)
        np.testing.assert_allclose(moments(model), expected["moments"], atol=1e-9)
    assert weights(resumed.pretrain(4).policy) == pytest.approx(expected["weights_after_4_updates"], abs=2e-5)


def test_a_model_with_memory_and_max_change_acts_as_it_did():
    """Its weights mean nothing without the very filter and gains that they were trained on, which no file holds."""
    folder = make_memory.FOLDER
    expected = json.loads((folder / "expected.json").read_text())
    exported = OnnxPolicy(folder / "policy.onnx")
    assert exported.metadata["format_version"] == 2
    for policy in (load_safetensors(folder / "model.safetensors"), exported):
        np.testing.assert_allclose(make_memory.episode(policy), expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_chooses_from_a_set_values_the_rows_as_it_did():
    folder = make_sets.FOLDER
    expected = json.loads((folder / "expected.json").read_text())
    model, exported = load_safetensors(folder / "model.safetensors"), OnnxPolicy(folder / "policy.onnx")
    for values in (model.q_values(make_sets.QUEUE), exported.outputs(make_sets.QUEUE)["q_values"]):
        np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-4)
    assert exported.predict(make_sets.QUEUE)[0] == np.argmax(expected)
