"""Builds a graph for each kind of call on first use, and runs it from then on."""

from typing import Any

import numpy as np

from sb3_axiom.engines.fused.graph import Graph
from sb3_axiom.engines.fused.inputs import BatchInputs, NoiseInputs, Observations
from sb3_axiom.engines.fused.networks import Tracer
from sb3_axiom.engines.fused.optimizer import FlatOptimizer
from sb3_axiom.engines.fused.updates import ActorCritic, Family, QLearning
from sb3_axiom.engines.interface import Learner
from sb3_axiom.policies import QPolicy
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import Arrays


class FusedEngine:
    name = "fused"

    def __init__(self, learner: Learner) -> None:
        self.learner, self.policy = learner, learner.policy
        self._adopt_weights()

    def _adopt_weights(self) -> None:
        self._optimizers = {role: FlatOptimizer(role, trained) for role, trained in self.policy.trained.items()}
        self._settings = self.learner.settings()
        self._programs: dict[Any, Any] = {}

    def _family(self, graph: Graph) -> Family:
        return (QLearning if isinstance(self.policy, QPolicy) else ActorCritic)(graph, self.policy, self._settings)

    def act(self, observations: Arrays, noise: Noise) -> np.ndarray:
        n_rows = len(next(iter(observations.values())))
        key = ("act", n_rows, self.policy.risk)
        if key not in self._programs:
            self._programs[key] = self._build_act(n_rows, noise)
        graph, inputs, noise_inputs, parts = self._programs[key]
        inputs.load(observations)
        noise_inputs.load(noise)
        graph.run()
        return parts[0].astype(np.float32) if len(parts) == 1 else np.concatenate(parts, axis=1, dtype=np.float32)

    def _build_act(self, n_rows: int, noise: Noise) -> tuple[Any, ...]:
        graph, noise_inputs = Graph(), NoiseInputs(noise)
        inputs = Observations(graph, self.policy, n_rows)
        with graph.tracking(False):
            parts = self._family(graph).act(Tracer(graph, self.policy, noise_inputs.arrays, {}), inputs)
        return graph, inputs, noise_inputs, parts

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        for optimizer in self._optimizers.values():
            if not optimizer.is_current:
                self._adopt_weights()
        if (settings := self.learner.settings()) != self._settings:
            self._settings, self._programs = settings, {}
        key = ("update", len(batch.rewards))
        if key not in self._programs:
            self._programs[key] = self._build_update(len(batch.rewards), noise)
        critic_graph, actor_graph, inputs, noise_inputs, errors = self._programs[key]
        inputs.load(batch)
        noise_inputs.load(noise)
        critic_graph.run()
        if not actor:
            return errors, critic_graph.metrics()
        actor_graph.run()
        return errors, critic_graph.metrics() | actor_graph.metrics()

    def _build_update(self, size: int, noise: Noise) -> tuple[Any, ...]:
        graph, actor_graph, noise_inputs = Graph(), Graph(), NoiseInputs(noise)
        inputs, family, critic = BatchInputs(graph, self.policy, size), self._family(graph), self._optimizers["critic"]
        tracer = Tracer(graph, self.policy, noise_inputs.arrays, critic.gradients)
        with graph.tracking(False):
            target = family.compute_target(tracer, inputs)
        errors = family.critic_loss(tracer, inputs, target)
        graph.backward()
        graph.emit(critic.step, self._settings, graph.metric("loss"), graph.metric("grad_norm"))
        if actor := self._optimizers.get("actor"):
            self._family(actor_graph).actor_loss(
                Tracer(actor_graph, self.policy, noise_inputs.arrays, actor.gradients), inputs
            )
            actor_graph.backward()
            actor_graph.emit(actor.step, self._settings, actor_graph.metric("actor_loss"), np.zeros(1))
        return graph, actor_graph, inputs, noise_inputs, errors

    def sync_targets(self, tau: float) -> None:
        for optimizer in self._optimizers.values():
            optimizer.sync_target(tau)
