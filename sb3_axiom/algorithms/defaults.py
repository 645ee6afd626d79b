"""The defaults that depend on other arguments. Every other default is in its class's signature."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import update_learning_rate

from sb3_axiom.learner.config import differs
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.learner.race import Horizon
from sb3_axiom.policies.base import is_as_written
from sb3_axiom.stock.buffers import is_stock_class, relabels

#: With ``shared_components``, one component's effect is faint beside the noise that all the others put into the reward.
#: Longer windows, a longer horizon and priorities each add to that noise.
FOR_COMPONENTS = {
    "learning_rate": FallingRate(3e-3, 3e-5),
    "batch_size": 32,
    "gamma": 0.97,
    "n_steps": 1,
    "target_update_interval": 150,
    "per": False,
    "exploration_fraction": 1.0,
    "exploration_final_eps": 0.1,
}
#: With ``choose_from``, each sample brings many rows. A discount for each step favours the short jobs of a queue, so it is
#: slight, and later random choices would drown the small difference between two rows, so the window is one step.
#: A queue's episodes vary too much for a race to tell horizons apart.
FOR_SETS = {"learning_rate": FallingRate(1e-3, 3e-5), "batch_size": 32}
SET_HORIZONS = ((0.999, 1),)
#: For a control loop: memory, and one continuous action. Its few episodes are noisy, and a larger network or more updates
#: learn that noise. With less exploration some seeds end poorly.
FOR_LOOPS = {"learning_rate": FallingRate(2e-3, 2e-5), "gradient_steps": 1, "target_entropy": "auto_0.5"}
LOOP_NETWORK = {"net_arch": [64, 64], "optimizer_kwargs": {"weight_decay": 0.2}}
#: What ``from_logs`` fills in. A longer window would follow the log's later actions, and so give the log's own values.
FOR_LOGS = {"n_steps": 1, "per": False, "support": 0.1, "noisy": False}
#: At the usual rate, a convolution over a large picture loses most of its ReLUs before it has found a small object.
USUAL_RATE, CONVOLUTION_RATE = 1e-3, FallingRate(2.5e-4)
_EXPLORATION = {"exploration_fraction", "exploration_initial_eps", "exploration_final_eps"}


def resolve(arguments: dict[str, Any], given: Collection[str], policy_name: str | None) -> dict[str, Any]:
    """A constructor's arguments, with the defaults that follow from those that were given. A later rule sees the earlier."""
    values, network = dict(arguments), arguments["policy_kwargs"]

    def default(**defaults: Any) -> None:
        values.update({name: x for name, x in defaults.items() if name in values and name not in given})

    if network.get("shared_components"):
        default(**FOR_COMPONENTS)
    elif values.get("choose_from") is not None:
        default(**FOR_SETS)

    if is_stock_class(values["replay_buffer_class"], values["replay_buffer_kwargs"]):
        default(n_steps=1, per=False)
    elif relabels(values["replay_buffer_class"]):
        default(n_steps=1)

    if "risk" in values and "sigma_init" in network:
        default(noisy=True)

    if values.get("noisy") and _EXPLORATION.isdisjoint(given):
        default(exploration_initial_eps=0.0, exploration_final_eps=0.0)
    elif values["demos"] is not None:
        # A policy that has learned from demonstrations is worth following from the first step. It still has to explore, to
        # find what they did not show.
        default(exploration_initial_eps=max(0.3, values.get("exploration_final_eps") or 0))

    if values.get("budget") is not None:
        # Under a budget most branches do nothing. The mean of the advantages would put each sample's error, once for
        # every such branch, on the rare actions too, and drown what little is seen of them.
        default(dueling=False)

    if values["memory"] and "pessimism" in values:
        # What stays hidden, such as a load or the next set point, makes rare large TD errors. Their squares would drown the
        # faint effect of an action that has to wait out a dead time.
        default(td_loss="huber")

    has_own_network = is_as_written(network) or network.get("features_extractor_class") is not None
    if "pessimism" in values and values["gradient_steps"] == 3 and (has_own_network or policy_name == "CnnPolicy"):
        default(gradient_steps=1)  # An actor-critic's three go with our dense network.

    return values


def left_to_env(model: Any) -> set[str]:
    """The arguments that were left out, and whose defaults are not known until there is an env."""
    return _for_loop(model) | ({"learning_rate"} if _has_usual_rate(model) else set())


def follow_spaces(model: Any) -> None:
    """Take the defaults that depend on the spaces, before the policy is built."""
    # A model that is being loaded got its memory from the file, and keeps the values that it was saved with.
    if "memory" in model._axiom.named and _is_loop(model):
        for name in _for_loop(model):
            setattr(model, name, FOR_LOOPS[name])
        model.default_network = model.default_network | deepcopy(LOOP_NETWORK)
        model._setup_lr_schedule()


def _for_loop(model: Any) -> set[str]:
    """Which of ``FOR_LOOPS`` the model would take, if it had one continuous action."""
    usual = model.defaults()
    left_out = FOR_LOOPS.keys() & usual.keys() - model._axiom.named if _may_be_loop(model) else set()
    return {name for name in left_out if not differs(getattr(model, name), usual[name])}


def _may_be_loop(model: Any) -> bool:
    """``FOR_LOOPS`` goes with our actor-critics' own network."""
    return bool(model.memory) and _is_ours(model, "default_network") and not model._follows_sb3


def _is_loop(model: Any) -> bool:
    space = getattr(model, "action_space", None)
    return isinstance(space, spaces.Box) and space.low.size == 1 and _may_be_loop(model)


def _is_ours(model: Any, name: str) -> bool:
    """Whether a class attribute is there, and no subclass of the user's has set it."""
    owners = [cls for cls in type(model).__mro__ if name in vars(cls)]
    return bool(owners) and owners[0].__module__.startswith("sb3_axiom.")


def follow_network(model: Any) -> None:
    """Take the defaults that depend on the layers of a policy that has just been built, and so on the observation space."""
    policy = model.policy
    if _has_usual_rate(model) and not policy.plain and policy.has_large_convolution:
        model.learning_rate = CONVOLUTION_RATE
        model._setup_lr_schedule()
        for value in (x for module in policy.modules() for x in vars(module).values()):
            if isinstance(value, th.optim.Optimizer):
                update_learning_rate(value, model.lr_schedule(1))


def _has_usual_rate(model: Any) -> bool:
    rate = model.learning_rate
    return (
        rate is model.defaults()["learning_rate"] and rate == USUAL_RATE and "learning_rate" not in model._axiom.named
    )


def follow_run(model: Any, n_steps: int) -> None:
    """Take the defaults that depend on the length of the first run."""
    if n_steps and model.learning_starts == "auto":
        model.learning_starts = min(max(n_steps // 20, 100), 5000)


def horizons(model: Any) -> Sequence[Horizon]:
    """What ``gamma="auto"`` and ``n_steps="auto"`` choose from."""
    if model.choose_from is not None and _is_ours(model, "horizons"):
        return SET_HORIZONS
    # A short horizon ends before a long dead time does, and a loop's few episodes are too noisy to choose by.
    is_fixed = _is_loop(model) and _is_ours(model, "horizons")
    return type(model).horizons[: 1 if is_fixed else None]
