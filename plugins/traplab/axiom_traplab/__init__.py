"""A puzzle that needs demonstrations, and a reward with a loophole. Importing this registers both with Gymnasium."""

from axiom_traplab.plants import PlantWatering
from axiom_traplab.plugin import axiom_register_envs
from axiom_traplab.puzzle import TrapPuzzle
from axiom_traplab.solvers import best_honest_return, demonstrations, honest_policy, puzzle_policy

__all__ = ["PlantWatering", "TrapPuzzle", "best_honest_return", "demonstrations", "honest_policy", "puzzle_policy"]

axiom_register_envs()
