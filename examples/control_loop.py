"""A motor's speed loop at 50 Hz that learns while it runs. It needs ``pip install plugins/plants``.

    python examples/control_loop.py [TICKS]

The 10,000 ticks take 200 seconds. Stop it, or kill it, and start it again: it goes on from the folder ``motor``.
"""

import sys
import time

import numpy as np
from axiom_plants import Rig, rig_p
from gymnasium.spaces import Box

from sb3_axiom import AxiomSAC
from sb3_axiom.runtime import OnnxPolicy

n_ticks, rig = int(sys.argv[1]) if sys.argv[1:] else 10_000, Rig(seed=2)

# The motor answers within a tick or two, so the horizon is short. It has to be held exactly, so the agent explores little.
settings = {"gamma": 0.5, "n_steps": 1, "target_entropy": -2.5}
model = AxiomSAC.from_spaces("MlpPolicy", Box(-150, 150, (2,)), Box(-12, 12, (1,)), verbose=1, **settings)
with model.live("motor", steps=10_000) as agent:
    while model.num_timesteps < n_ticks:
        error = rig.tick(lambda measurement, _: agent.act(measurement))
        agent.observe(-np.log1p(error), applied=rig.applied)  # An operator takes over now and then.
        time.sleep(0.02 - time.monotonic() % 0.02)


def mean_error(controller):
    rig = Rig(seed=1)
    return np.mean([error for error in (rig.tick(controller) for _ in range(1000)) if not rig.overridden])


policy = OnnxPolicy("motor/policy.onnx")
print(f"Mean error: {mean_error(lambda measurement, _: policy.predict(measurement)[0]):.2f}")
print(f"With a P controller that knows the motor: {mean_error(rig_p):.2f}")
