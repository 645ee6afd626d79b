"""The learner in a process of its own. Each start takes seconds, so each test looks at several things."""

import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import psutil
import pytest
from stable_baselines3.common.logger import configure

from sb3_axiom import AxiomDQN
from tests.envs import weights
from tests.live.helpers import count, episodes, tiny, wait_for
from tests.manual import ROOT

#: It has no main guard, and a class that only it defines.
SCRIPT = """
import multiprocessing, sys
from sb3_axiom import AxiomDQN
from tests.live.helpers import count, tiny

class Chatty(AxiomDQN):
    def train(self, *args, **kwargs):
        print("this must not get among the learner's messages")
        super().train(*args, **kwargs)

multiprocessing.set_start_method("spawn")
with tiny(Chatty, learning_starts=5, engine="torch").live(sys.argv[1]) as agent:
    count(agent, 0, 50)
    print(agent._background._process.pid, flush=True)
    input()
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_model_follows_the_learner_and_ends_with_all_that_it_has(tmp_path):
    model = tiny(learning_starts=10, train_freq=1, learning_rate=0.02, limits={"cost": {"per_step": 0.0}}, gamma=0.0)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    draws = np.random.get_state()[1].copy()
    with model.live(steps=1000) as agent:
        learner = psutil.Process(agent._background._process.pid)
        for t in range(400):
            action = agent.act([0])
            action = action if t else 2
            agent.observe(
                float(action == 2), terminated=True, info={"cost": float(action == 0)}, applied=action, demo=not t
            )
        wait_for(lambda: model._n_updates == 390 * model.gradient_steps)
        newest, price = weights(model), model.replay_buffer.reward_terms[0].price
        with pytest.raises(ValueError, match="changing tau has to wait"):
            model.tau = 0.5
    assert not learner.is_running()
    assert not agent.problems
    np.testing.assert_array_equal(weights(model), newest)
    np.testing.assert_array_equal(np.random.get_state()[1], draws)
    assert model.replay_buffer.reward_terms[0].price == price > 0
    assert (model.num_timesteps, model.replay_buffer.n_transitions, model.replay_buffer.n_demo) == (400, 399, 1)
    assert next(iter(model.policy.optimizer.state.values()))["step"] == model._n_updates
    assert model.q_values([0])[2] == pytest.approx(1, abs=0.3)
    log = pd.read_csv(tmp_path / "progress.csv")
    assert log["time/episodes"].tolist() == list(range(4, 401, 4))
    assert log["replay/cost_price"].iloc[-1] == pytest.approx(price)


def test_a_run_survives_the_death_of_the_caller_and_of_its_learners(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})" + SCRIPT)
    folder, pipes = tmp_path / "run", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py", folder], **pipes) as caller:
        try:
            learner = psutil.Process(int(caller.stdout.readline()))
            last = np.float32(49).tobytes() + np.float32(50).tobytes()
            wait_for(lambda: any(last in x.read_bytes()[:-8] for x in folder.glob("*.journal")))
        finally:
            caller.kill()
    wait_for(lambda: is_gone(learner))

    monkeypatch.setattr("sb3_axiom.live.background.MOST_RESTARTS", 1)
    model = tiny(learning_starts=5, train_freq=1, engine="torch")
    with pytest.warns() as told, model.live(folder) as agent:
        assert model._n_updates == 45  # Those of the journal's steps.
        agent._background._process.kill()
        count(agent, 50, 60)
        wait_for(lambda: agent.problems)
        wait_for(lambda: count(agent, model.num_timesteps, model.num_timesteps + 1) and model._n_updates > 45)
        agent._background._process.kill()
        wait_for(lambda: not agent.is_learning)
        newest = weights(model)
        count(agent, model.num_timesteps, end := model.num_timesteps + 10)
    first, second = (str(x.message) for x in told if x.category is RuntimeWarning)
    assert "a new one takes up" in first
    assert "learns nothing more" in second
    for each in (model, AxiomDQN.load_checkpoint(folder / "checkpoint.zip")):
        assert each.replay_buffer.experience.storage.n_added == end
        assert episodes(each)[-1][-1] == end - 1
        np.testing.assert_array_equal(weights(each), newest)


def test_a_model_that_cannot_be_copied_is_refused_and_stays_usable():
    model, before = tiny(), psutil.Process().children()
    model.port = threading.Lock()
    with pytest.raises(ValueError, match="or give background=False"):
        model.live()
    assert set(psutil.Process().children()) <= set(before)
    with model.live(background=False) as agent:
        assert len(count(agent, 0, 2)) == 2
