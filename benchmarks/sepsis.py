"""ICU-Sepsis (Choudhary et al. 2024) as logs, and the exact survival of any policy. A benchmark, and no medical advice."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sb3_axiom import Transitions

N_PATIENT_STATES, SURVIVED = 713, 714


class Sepsis:
    def __init__(self):
        with np.load(Path(find_spec("icu_sepsis").origin).parent / "envs" / "assets" / "dynamics.npz") as file:
            self.moves, self.starts, self.clinicians = file["tx_mat"], file["d_0"], file["expert_policy"]
            self.features = file["state_cluster_centers"].astype(np.float32)

    def log(self, n_episodes, seed):
        """The clinicians' episodes, with a state's features as the observation."""
        rng, steps = np.random.default_rng(seed), []
        choices, moves = self.clinicians.cumsum(axis=1), self.moves.cumsum(axis=2)
        for state in rng.choice(len(self.starts), n_episodes, p=self.starts):
            while state < N_PATIENT_STATES:
                action = choices[state].searchsorted(rng.random() * choices[state, -1])
                following = moves[state, action].searchsorted(rng.random() * moves[state, action, -1])
                steps.append((state, action, following))
                state = following
        states, actions, following = np.array(steps).T
        rewards, ends = (following == SURVIVED).astype(float), following >= N_PATIENT_STATES
        return Transitions.from_arrays(self.features[states], actions, rewards, self.features[following], ends)

    def values(self, chances):
        """Each state's survival, under ``[states, actions]`` chances."""
        moves = np.einsum("sa,sat->st", chances[:N_PATIENT_STATES], self.moves[:N_PATIENT_STATES])
        return np.linalg.solve(np.eye(N_PATIENT_STATES) - moves[:, :N_PATIENT_STATES], moves[:, SURVIVED])

    def survival(self, actions=None):
        """With this action in each state, or with the clinicians' own."""
        chances = self.clinicians if actions is None else np.eye(self.moves.shape[1])[actions]
        return float(self.starts[:N_PATIENT_STATES] @ self.values(chances))
