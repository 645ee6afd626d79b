import shutil
import time

import numpy as np
from gymnasium import spaces

from sb3_axiom import AxiomDQN
from tests.envs import box

NUMBER = box(1, low=-1e6, high=1e6)


def tiny(cls=AxiomDQN, observations=NUMBER, actions=None, **options):
    """With no env. It makes no update unless it is given ``learning_starts``."""
    options = {"buffer_size": 500, "learning_starts": 10**6, "batch_size": 8, "seed": 0, "device": "cpu"} | options
    return cls.from_spaces(
        "MultiInputPolicy", observations, actions or spaces.Discrete(3), policy_kwargs={"net_arch": [8]}, **options
    )


def count(agent, start, stop, **told):
    """Steps that name themselves: from ``t`` to ``t + 1``, for a reward of ``t``. Gives the actions."""
    actions = []
    for t in range(start, stop):
        actions.append(agent.act([t], told.get("stream")))
        agent.observe(t, [t + 1], **told)
    return actions


def stored(model, demos=False):
    buffer = model.replay_buffer
    return (buffer.demos if demos else buffer.experience).storage.to_steps()


def episodes(model, demos=False):
    """Each one's rewards."""
    steps = stored(model, demos)
    return [part.tolist() for part in np.split(steps.rewards, np.flatnonzero(steps.ends)[:-1] + 1)]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def copy_as_if_killed(folder, copy, agent):
    """The folder as it is once the journal has the agent's newest step."""
    newest = agent._learner.record.pack()
    wait_for(lambda: any(newest in path.read_bytes() for path in folder.glob("*.journal")))
    return shutil.copytree(folder, copy)
