"""An actor and its critics, for actions with continuous parameters."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_axiom import checks
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.learner.config import declared, refuse_idle
from sb3_axiom.learner.parts import alias, readable
from sb3_axiom.learner.phases import Loss, Phase, keeps_constraints
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks import Actor, Critic, losses
from sb3_axiom.networks.layers import training_pass
from sb3_axiom.policies.actor_critic import ContinuousPolicy
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import LAST_ACTION_KEY

FALLING_RATE = FallingRate(1e-3, 2e-4)
#: The weight on the squared distance from what the constraints allow. The gradient passes through them, so without it
#: an actor that is held at a limit would push on for ever, as a PI controller's integral does.
_ANTI_WINDUP = 10.0

_check_noise = checks.instance_of(ActionNoise, 'an SB3 ActionNoise, "auto" or None')


def _running_statistics(network: str) -> readable:
    return readable(lambda model: get_parameters_by_name(getattr(model.policy, network), ["running_"]))


class ActorCriticAlgorithm(AxiomAlgorithm, is_abstract=True):
    """The family of TD3, DDPG, SAC and the hybrid algorithm. Its update is TD3's (Fujimoto et al. 2018); SAC has its own.

    :param learning_starts: How many random steps come before the first update. "auto" becomes a twentieth of the first
        ``learn``, from 100 to 5,000.
    :param gradient_steps: How many updates follow each ``train_freq``; -1 for one for each new transition. A default of 3
        becomes 1 with ``CnnPolicy``, a features extractor of your own, or a ``plain`` network.
    :param action_noise: One of SB3's, None, or "auto" for Gaussian noise of 0.1 on actions scaled to [-1, 1].
    :param policy_delay: Update the actor once in so many updates.
    :param target_policy_noise: σ of the noise that smooths the next action in the target.
    :param target_noise_clip: The limit of that noise.
    :param pessimism: The next state's value lies between the critics' mean, at 0, and their minimum, at 1.
    :param td_loss: "huber" or "mse"; by default Huber with ``per`` (Fujimoto et al. 2020) and otherwise squared.
    :param bc_weight: The weight of behaviour cloning on the demonstrations, or on a log (TD3+BC; Fujimoto and Gu 2021).
    :param move_penalty: With ``memory`` or ``max_change``: the weight, in the actor's loss, of the square of the move from the
        last action, scaled to [-1, 1]. A slow plant averages quick moves away, so its reward alone lets them thrash.
    :param preactivation_penalty: The weight of the mean square of what goes into the actor's tanh. It keeps that from
        saturating, where no gradient would bring a parameter back.
    """

    learning_starts: Any = declared(checks.unless(checks.is_auto, checks.count))
    action_noise: Any = declared(checks.optional(checks.unless(checks.is_auto, _check_noise)))
    policy_delay: int = declared(checks.positive_count)
    target_policy_noise: float = declared(checks.size)
    target_noise_clip: float = declared(checks.size)
    pessimism: float = declared(checks.share)
    td_loss: str | None = declared(losses.check_td_loss)
    bc_weight: float = declared(checks.size, needs="demos")
    move_penalty: float = declared(checks.size)
    preactivation_penalty: float = declared(checks.size)

    horizons = ((0.99, 2), (0.96, 5), (0.9, 1))
    action_kind = "continuous"
    policy: ContinuousPolicy
    #: The ``policy_kwargs`` that apply unless they are given. A model keeps its own copy, which files store.
    default_network: dict[str, Any] = {  # noqa: RUF012
        "net_arch": [128, 128],
        "layer_norm": True,
        "residual": True,
        "value_gain": 10.0,
        "optimizer_class": th.optim.AdamW,
        "optimizer_kwargs": {"weight_decay": 0.01},
    }
    #: σ of ``action_noise="auto"``.
    parameter_noise = 0.1

    # SB3's names
    actor: Actor = alias("actor")
    actor_target: Actor = alias("actor_target")
    critic: Critic = alias("critic")
    critic_target: Critic = alias("critic_target")
    actor_batch_norm_stats, actor_batch_norm_stats_target = map(_running_statistics, ("actor", "actor_target"))
    critic_batch_norm_stats, critic_batch_norm_stats_target = map(_running_statistics, ("critic", "critic_target"))
    batch_norm_stats, batch_norm_stats_target = critic_batch_norm_stats, critic_batch_norm_stats_target

    def phases(self) -> Sequence[Phase]:
        critic, actor, delay = self.critic, self.actor, self.policy_delay
        return [
            Phase("critic", self.critic_phase, critic.optimizer, critic, self.critic_target, target_every=delay),
            Phase("actor", self.actor_loss, actor.optimizer, actor, self.actor_target, every=delay, target_every=delay),
        ]

    def noise(self) -> dict[str, int]:
        return {"smoothing": self.policy.action_codec.n_parameters}

    @keeps_constraints
    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · Q_target(s', a')``, with ``a'`` the target actor's, smoothed.

        ``Q_target`` lies between the critics' mean and their minimum, by ``pessimism``.
        """
        following, limit = batch.next_observations, self.target_noise_clip
        smoothing = (batch.noise["smoothing"] * self.target_policy_noise).clamp(-limit, limit) if batch.noise else 0
        parameters = self.policy.constraints.project(following, (self.actor_target(following) + smoothing).clamp(-1, 1))
        next_values = self.critic_target.of(following, self._next_choices(batch, parameters), parameters)
        return batch.bootstrap(losses.pessimistic(next_values, self.pessimism))

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        values = self.critic.of(batch.observations, batch.choices, batch.parameters)
        kind = self.td_loss or ("huber" if self.per else "mse")
        sample_losses = losses.td_loss(values, target.expand_as(values), kind).sum(dim=1)
        td_errors = (values.detach() - target).abs().amax(dim=1)
        metrics = {"td_error": td_errors.mean(), "q_mean": values.detach()[:, 0].mean()}
        return Loss((batch.weights * sample_losses).mean(), metrics, td_errors)

    def actor_loss(self, batch: Batch) -> Loss:
        """``−Q_1(s, μ(s))``."""
        observations, penalty = batch.observations, 0.0
        if self.preactivation_penalty:
            proposed, preactivations = self.actor.with_preactivations(observations)
            penalty = self.preactivation_penalty * preactivations.square().mean()  # type: ignore[assignment]
        else:
            proposed = self.actor(observations)
        with training_pass():
            allowed = self.policy.constraints.project(observations, proposed)
            q = self._actor_objective(batch, self.critic.q1_forward(self.critic.as_in_sb3(observations), allowed))
        total, metrics, _ = self._with_cloning(self._with_moves(Loss(-q.mean()), batch, proposed), batch, proposed, q)
        return Loss(total + penalty, metrics)

    def _with_moves(self, loss: Loss, batch: Batch, parameters: th.Tensor) -> Loss:
        """Plus ``move_penalty · |a − a_last|²``, as in model predictive control, and a term against windup.

        The values include neither.
        """
        total, metrics, constraints = loss.total, dict(loss.metrics), self.policy.constraints
        if self.move_penalty and LAST_ACTION_KEY in batch.observations:
            last = batch.observations[LAST_ACTION_KEY]
            metrics["move_loss"] = ((parameters - last[:, :-1]) * (1 - last[:, -1:])).square().sum(dim=1).mean()
            total = total + self.move_penalty * metrics["move_loss"]
        if constraints.projecting:
            total = total + _ANTI_WINDUP * constraints.overshoot(batch.observations, parameters).square().sum(1).mean()
        return Loss(total, metrics)

    def _with_cloning(self, loss: Loss, batch: Batch, parameters: th.Tensor, q: th.Tensor) -> Loss:
        """With demonstrations or a log: the actor's loss in units of the values, plus its error on them."""
        is_offline = self._axiom.progress.is_offline
        if not (self.imitates or is_offline):
            return loss
        errors = ((parameters - batch.parameters) * self._own(batch.choices)).square().sum(dim=1)
        cloning = self._cloning_weight() * (errors.mean() if is_offline else batch.mean_over_demos(errors))
        weighted = cloning if is_offline else cloning * self._axiom.imitation.weight
        return Loss(loss.total / (q.detach().abs().mean() + 1e-6) + weighted, {**loss.metrics, "bc_loss": cloning})

    def perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        if action_noise is None:
            return
        parameters = rows[:, self.policy.action_codec.n_branches :]
        noise = action_noise() if callable(action_noise) else rng.normal(0, self.parameter_noise, parameters.shape)
        if (noise := np.asarray(noise)).size not in (len(rows), parameters.size):
            raise ValueError(
                f"action_noise gives shape {noise.shape}, and an action has {parameters.shape[1]} parameters"
            )
        parameters += noise.reshape(len(rows), -1)
        np.minimum(np.maximum(parameters, -1, out=parameters), 1, out=parameters)

    # Where the hybrid algorithm differs

    def _next_choices(self, batch: Batch, parameters: th.Tensor) -> th.Tensor:
        return batch.choices  # There are none.

    def _actor_objective(self, batch: Batch, scores: th.Tensor) -> th.Tensor:
        """``[batch]``: what the actor maximises, given the first critic's values."""
        return scores[:, 0]

    def _own(self, choices: th.Tensor) -> th.Tensor | float:
        """1 for the parameters that belong to each sample's choice."""
        return 1.0

    def _cloning_weight(self) -> float:
        return self.bc_weight / self.policy.action_codec.n_parameters

    # Setting up

    def _check_arguments(self, given: Collection[str]) -> None:
        super()._check_arguments({*given} - {"bc_weight"} if self._axiom.progress.is_offline else given)
        is_changed = "move_penalty" in given and self.move_penalty not in (0, self._schema.defaults["move_penalty"])
        if is_changed and not self.memory and self.max_change is None:
            refuse_idle(self, "move_penalty", self.move_penalty, "memory=True or max_change")
        is_alone = (self.policy_kwargs | self._policy_arguments()).get("n_critics") == 1
        for name in {"pessimism", "actor_pessimism"} & {*given} if is_alone else ():
            if (value := getattr(self, name)) not in (self._schema.defaults[name], 1):
                refuse_idle(self, name, value, "n_critics above 1")

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | ({"default_network": self.default_network} if self.default_network else {})

    def _setup_model(self) -> None:
        self.default_network = deepcopy(self.default_network)
        super()._setup_model()
