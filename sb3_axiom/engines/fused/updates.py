"""Each family's act, target and losses on a graph. Read them beside their definitions in ``sb3_axiom.algorithms``."""

from typing import Any

import numpy as np

from sb3_axiom.engines.fused import ops
from sb3_axiom.engines.fused.graph import Graph, Node, zeros
from sb3_axiom.engines.fused.inputs import BatchInputs, Observations
from sb3_axiom.engines.fused.kernels import losses
from sb3_axiom.engines.fused.networks import Tracer, ownership_of
from sb3_axiom.engines.interface import Settings


class Family:
    """What the families' updates share."""

    def __init__(self, graph: Graph, policy: Any, settings: Settings) -> None:
        self.graph, self.policy, self.settings = graph, policy, settings
        self.offsets = policy.action_codec.offsets

    def act(self, tracer: Tracer, observations: Observations) -> list[np.ndarray]:
        """The parts of the encoded actions."""
        raise NotImplementedError

    def compute_target(self, tracer: Tracer, batch: BatchInputs) -> np.ndarray:
        raise NotImplementedError

    def critic_loss(self, tracer: Tracer, batch: BatchInputs, target: np.ndarray) -> np.ndarray:
        """Returns the array that will hold the TD errors."""
        raise NotImplementedError

    def actor_loss(self, tracer: Tracer, batch: BatchInputs) -> None:
        raise NotImplementedError

    def _bootstrap(self, batch: BatchInputs, next_values: Node) -> np.ndarray:
        target = zeros(*next_values.value.shape)
        self.graph.emit(losses.bootstrap, batch.rewards, batch.discounts, batch.terminated, next_values.value, target)
        return target

    def _td_loss(self, batch: BatchInputs, critics: list[Node], target: np.ndarray) -> np.ndarray:
        graph, kind, errors = self.graph, self.settings.td_loss, zeros(len(target))
        kernel, option = (
            (losses.quantile_loss, np.float32(self.settings.kappa))
            if kind == "quantile"
            else (losses.td_loss, kind == "huber")
        )
        graph.emit(errors.fill, 0)
        for q in critics:
            ops.loss(graph, kernel, q, target, batch.weights, option, graph.metric("loss"), errors)
        graph.emit(losses.add_mean, errors, graph.metric("td_error"))
        graph.emit(losses.add_mean, critics[0].value.ravel(), graph.metric("q_mean"))
        return errors

    def _margin_loss(self, batch: BatchInputs, scores: Node) -> None:
        ops.loss(
            self.graph, losses.margin_loss, scores, batch.now.legal, batch.choices, self.offsets, batch.is_demo,
            np.float32(self.settings.margin), float(self.settings.margin_weight),
            self.graph.metric("loss"), self.graph.metric("margin_loss"),
        )  # fmt: skip


class QLearning(Family):
    """DQN and QR-DQN."""

    def act(self, tracer: Tracer, observations: Observations) -> list[np.ndarray]:
        scores = tracer.q_network(self.policy.q_net, observations.features).means(self.policy.tail)
        return [ops.greedy(self.graph, scores, observations.legal, self.offsets)]

    def compute_target(self, tracer: Tracer, batch: BatchInputs) -> np.ndarray:
        values = tracer.q_network(self.policy.q_net_target, batch.next.features)
        chooser = tracer.q_network(self.policy.q_net, batch.next.features) if self.settings.double else values
        choices = ops.greedy(self.graph, chooser.means(self.settings.tail), batch.next.legal, self.offsets)
        return self._bootstrap(batch, values.chosen(choices))

    def critic_loss(self, tracer: Tracer, batch: BatchInputs, target: np.ndarray) -> np.ndarray:
        values = tracer.q_network(self.policy.q_net, batch.now.features)
        errors = self._td_loss(batch, [values.chosen(batch.choices)], target)
        if self.settings.imitates:
            self._margin_loss(batch, values.means())
        return errors


class ActorCritic(Family):
    """TD3, DDPG and the hybrid algorithm."""

    @property
    def has_choices(self) -> bool:
        return self.policy.action_codec.n_branches > 0

    def _choose(self, tracer: Tracer, critic: Any, observations: Observations, parameters: Node) -> np.ndarray:
        if not self.has_choices:
            return np.zeros((len(parameters.value), 0), np.int64)
        scores = tracer.scores(critic, observations.features, parameters)
        return ops.greedy(self.graph, scores, observations.legal, self.offsets)

    def act(self, tracer: Tracer, observations: Observations) -> list[np.ndarray]:
        parameters = tracer.actor(self.policy.actor, observations.features)
        return [self._choose(tracer, self.policy.critic, observations, parameters), parameters.value]

    def compute_target(self, tracer: Tracer, batch: BatchInputs) -> np.ndarray:
        policy, graph = self.policy, self.graph
        parameters = tracer.actor(policy.actor_target, batch.next.features)
        graph.emit(losses.smooth, parameters.value, tracer.noise.smoothing, parameters.value)
        choices = self._choose(
            tracer, policy.critic if self.settings.double else policy.critic_target, batch.next, parameters
        )
        smallest, *others = tracer.critic(policy.critic_target, batch.next.features, choices, parameters)
        for other in others:
            graph.emit(lambda low=smallest.value, value=other.value: np.minimum(low, value, out=low))
        return self._bootstrap(batch, smallest)

    def critic_loss(self, tracer: Tracer, batch: BatchInputs, target: np.ndarray) -> np.ndarray:
        critic, taken = self.policy.critic, Node(batch.parameters)
        errors = self._td_loss(batch, tracer.critic(critic, batch.now.features, batch.choices, taken), target)
        if self.settings.imitates and self.has_choices:
            with self.graph.tracking(False):
                mixed = tracer.actor(self.policy.actor, batch.now.features)
            ownership = ownership_of(critic, batch.choices, taken)
            self.graph.emit(losses.replace_own, mixed.value, taken.value, *ownership, mixed.value)
            self._margin_loss(batch, tracer.scores(critic, batch.now.features, mixed))
        return errors

    def actor_loss(self, tracer: Tracer, batch: BatchInputs) -> None:
        graph, critic, settings, total = self.graph, self.policy.critic, self.settings, self.graph.metric("actor_loss")
        preactivations = tracer.preactivations(self.policy.actor, batch.now.features)
        parameters = ops.tanh(graph, preactivations)
        q, legal = tracer.scores(critic, batch.now.features, parameters), batch.now.legal
        if self.has_choices and critic.ownership is None:
            q = ops.pick(graph, q, ops.greedy(graph, q, legal, self.offsets), self.offsets)
            legal = np.ones((len(legal), 1), np.bool_)
        ops.loss(graph, losses.q_term, q, legal, settings.imitates, total)
        if settings.imitates:
            ops.loss(
                graph, losses.cloning_loss, parameters, batch.parameters, *ownership_of(critic, batch.choices, parameters),
                batch.is_demo, float(settings.cloning_weight), total, graph.metric("bc_loss"),
            )  # fmt: skip
        if settings.preactivation_penalty:
            ops.loss(graph, losses.square_penalty, preactivations, float(settings.preactivation_penalty), total)
