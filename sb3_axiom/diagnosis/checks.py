"""Our own checks. Causes come before the findings that may be their symptoms."""

from sb3_axiom.diagnosis import actions, costs, demos, endings, loopholes, observations, rewards
from sb3_axiom.diagnosis.evidence import Check

CHECKS: list[Check] = [
    observations.frozen_observation,
    endings.limit_below_demos,
    rewards.no_reward,
    costs.misread_costs,
    loopholes.loophole,
    rewards.quitting_pays,
    rewards.running_total,
    demos.demos_in_other_units,
    demos.demos_with_other_actions,
    actions.action_effects,
    actions.dead_choices,
    endings.end_as_truncation,
    endings.limit_as_termination,
    endings.goal_as_truncation,
    observations.stuck_inputs,
    observations.hidden_state,
    rewards.reward_offset,
    rewards.values,
]
