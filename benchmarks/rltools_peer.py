"""RLtools' TD3 or SAC as a contestant of ``speed.py --rltools PYTHON``: it reads numbers of steps, and prints seconds a step.

It has a venv of its own, since its MKL clashes with torch's: ``pip install "rltools[mkl]" gymnasium``, and a C++ compiler.
"""

import contextlib
import sys
import time

import gymnasium as gym
import rltools

family, env_id, width, batch = *sys.argv[1:3], *map(int, sys.argv[3:])
sizes = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width, "ACTOR_BATCH_SIZE": batch, "CRITIC_BATCH_SIZE": batch}
with contextlib.redirect_stdout(sys.stderr):
    state = getattr(rltools, family)(
        lambda: gym.wrappers.RescaleAction(gym.make(env_id), -1, 1),
        interface_name=f"w{width}_b{batch}",  # Each size keeps its own compiled module.
        enable_evaluation=False,
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=20_000,
        **sizes,
    ).State(0)
for _ in range(batch):  # Its warm-up, which has no updates.
    state.step()
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        state.step()
    print("seconds", (time.perf_counter() - start) / int(line), flush=True)
