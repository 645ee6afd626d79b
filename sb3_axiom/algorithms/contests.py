"""How ``learn`` drives the race of horizons, the trial of ``keep_best`` and the fading of imitation."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.noise import ActionNoise

from sb3_axiom import checks
from sb3_axiom.algorithms import defaults
from sb3_axiom.learner.contest import Actions, Contest, take_over
from sb3_axiom.learner.parts import WeakCall, method_of
from sb3_axiom.learner.race import Entry, Race
from sb3_axiom.learner.snapshots import Weights
from sb3_axiom.learner.trial import CHANGE_THE_POLICY, Selection, fingerprint
from sb3_axiom.replay import AxiomReplayBuffer

HORIZON = ("gamma", "n_steps")
#: A race cannot pay in a run with fewer steps, in all or for each env, or for a network with more weights.
LEAST_STEPS, LEAST_STEPS_EACH, MOST_WEIGHTS = 5000, 500, 1_000_000
#: The updates of a calibration's copy as a share of the run's, and those of all its copies together.
COPY_UPDATES, ALL_COPIES_UPDATES = 0.05, 0.2
#: A copy goes once more through this last share of the learning rate's schedule, in so many stages.
COPY_SCHEDULE, N_STAGES = 0.2, 10


def fill_in(model: Any) -> list[str]:
    """Give ``gamma`` and ``n_steps`` their usual numbers where they are "auto", and name those."""
    horizons, name = defaults.horizons(model), f"{type(model).__name__}.horizons"
    if not len(horizons) or any(np.shape(pair) != (2,) for pair in horizons):
        raise ValueError(f"{name} must list pairs of gamma and n_steps, not {horizons!r}")
    for gamma, n_steps in horizons:
        checks.share(f"a gamma in {name}", gamma)
        checks.positive_count(f"an n_steps in {name}", n_steps)
    automatic = {name: x for name, x in zip(HORIZON, horizons[0], strict=True) if checks.is_auto(vars(model)[name])}
    vars(model).update(automatic)
    return list(automatic)


def take_up(model: Any, given: Collection[str], automatic: Collection[str]) -> None:
    """Follow the arguments that have just been set: a number is kept from now on, and an "auto" is sought."""
    parts, step = model._axiom, model.num_timesteps
    progress = parts.progress
    progress.sought, progress.automatic = (
        [x for x in HORIZON if x in automatic or (x in names and x not in given)]
        for names in (progress.sought, progress.automatic)
    )
    if not {*HORIZON, "fade_imitation"}.isdisjoint(given):
        race, parts.race = parts.race, None
        if not model.fade_imitation:
            parts.imitation.restart()
        if race and parts.is_learning and step < race.end and len(entries := _entries(model)) > 1:
            parts.race = Race(step, race.end, entries)
            _begin(model, parts.race)
    if not CHANGE_THE_POLICY.isdisjoint(given):
        parts.trial = None


def _entries(model: Any) -> list[Entry]:
    """Who would race, the learner first: the class's horizons, with the numbers that the user gave."""
    sought, imitation, found = model._axiom.progress.sought, model._axiom.imitation, [_current(model)]
    for gamma, n_steps in defaults.horizons(model):
        gamma, n_steps = gamma if "gamma" in sought else model.gamma, n_steps if "n_steps" in sought else model.n_steps
        entry = Entry(gamma, n_steps, imitation.is_on)
        with suppress(ValueError), _using(model, entry):
            method_of(model, "validate")()
            found += [] if entry in found else [entry]
    has_loss = any(getattr(model, name, 0) for name in ("margin_weight", "bc_weight"))
    if model.imitates and model.fade_imitation and has_loss and imitation.is_on:
        found = [found[0], found[0]._replace(imitates=False), found[-1]._replace(imitates=False)]
    return list(dict.fromkeys(found))


def has_own_train(model: Any) -> bool:
    """Whether a subclass, or a patch on the instance, has replaced ``train``."""
    return getattr(getattr(model.train, "__func__", None), "__qualname__", None) != "AxiomAlgorithm.train"


def _obstacle(model: Any) -> str | None:
    """Why a race cannot be held in this call of ``learn``."""
    n_steps = model._total_timesteps - model.num_timesteps
    normalizer = model._vec_normalize_env
    obstacles = {
        "the run is too short": n_steps < max(LEAST_STEPS, LEAST_STEPS_EACH * model.n_envs),
        "the network is too large": model.policy.n_weights() > MOST_WEIGHTS,
        "the replay buffer is of another class": type(model.replay_buffer) is not AxiomReplayBuffer,
        "train() is overridden": has_own_train(model),
        "VecNormalize scales the rewards by a gamma of its own": normalizer is not None and normalizer.norm_reward,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _why_trial(model: Any) -> str | None:
    """The argument that asks for one."""
    return "limits" if model.limits else "keep_best" if model.keep_best else None


def plan(model: Any, is_new_run: bool) -> int:
    """Set up what this call of ``learn`` holds, or go on with it. Returns the step at which training ends."""
    parts, start, end = model._axiom, model.num_timesteps, model._total_timesteps
    if not parts.is_learning:  # A loop of the user's own.
        if name := _why_trial(model):
            raise ValueError(f"{name} needs our own learn(); call that from yours, or leave {name} out")
        return end
    parts.notes = []
    has_trial = _why_trial(model)
    if is_new_run or not has_trial or (parts.selection and parts.selection.end != end):
        parts.selection = None
    if has_trial and not parts.selection and end > start:
        parts.selection = Selection(start, end)
    if parts.selection:
        end, warmup_end = parts.selection.training_end, parts.progress.warmup_start + model.learning_starts
        if model.gradient_steps and not (model._n_updates or model.imitates) and end <= warmup_end + model.n_envs:
            raise ValueError(
                f"the trial of {has_trial} ends training at step {end:,}, inside the warm-up of learning_starts="
                f"{model.learning_starts}, so nothing would be learned; learn for longer"
            )
    if is_new_run:
        parts.race, parts.imitation.is_raced = None, False
    if parts.race and parts.selection:
        parts.race.end = min(parts.race.end, end)
    if not parts.race and end > start and len(entries := _entries(model)) > 1:
        if not (obstacle := _obstacle(model)):
            parts.race = Race(start, end, entries)
        elif parts.progress.sought:
            _say(model, f"Keeping {entries[0]}, since {obstacle}")
    for contest in filter(None, (parts.race, parts.selection)):
        _begin(model, contest)
    if model.imitates:
        parts.imitation.begin(*model.replay_buffer.demos.storage.episodes(), model.n_envs)
    return end


def race_again(model: Any) -> None:
    """The reward has changed under way, so the horizon that won a race may no longer suit it."""
    parts = model._axiom
    if parts.race or not parts.progress.automatic or _obstacle(model):
        return
    parts.progress.sought = [*parts.progress.automatic]
    if len(entries := _entries(model)) > 1:
        end = parts.selection.training_end if parts.selection else model._total_timesteps
        parts.race = Race(model.num_timesteps, end, entries)
        _begin(model, parts.race)


def _begin(model: Any, contest: Contest) -> None:
    parts = model._axiom
    weights = Weights(WeakCall(model, lambda x: (x.policy, x._phases())), with_statistics=contest is parts.selection)
    if isinstance(contest, Selection):
        can_branch = model.gradient_steps and not has_own_train(model)
        contest.begin(
            weights, model.n_envs, parts.replay.reward_terms, WeakCall(model, _train_copy) if can_branch else None
        )
    elif isinstance(contest, Race):
        contest.begin(weights, model.n_envs, parts.replay.reward_terms)
        parts.has_raced = True
        parts.imitation.is_raced = not all(x.imitates for x in contest.entries)
    model.policy._is_contested = True


def is_on_trial(model: Any) -> bool:
    """Whether it acts greedily and learns nothing."""
    parts = model._axiom
    return parts.selection is not None and parts.is_learning and parts.selection.is_on


def act(model: Any, is_warming_up: bool, action_noise: Any) -> Actions:
    """``model._act``, by whoever's turn it is in each env."""
    parts, act_greedily = model._axiom, partial(model._act, False, None, True)
    greedy = parts.selection.greedy if parts.selection and parts.is_learning else None
    if greedy:  # The trial leaves the prices as they are.
        parts.replay.terms.greedy_envs = () if is_on_trial(model) else greedy.envs
    if is_on_trial(model):
        return parts.selection.act(act_greedily)
    if greedy and len(greedy.envs) == model.n_envs:
        return act_greedily()
    actions = _explore(model, is_warming_up, action_noise)
    if greedy and greedy.envs:
        take_over(actions, act_greedily(), greedy.envs)
    return actions


def _explore(model: Any, is_warming_up: bool, action_noise: Any) -> Actions:
    parts = model._axiom
    if not (parts.race and parts.is_learning):
        return model._act(is_warming_up, action_noise)
    if model.n_envs > 1 and isinstance(action_noise, ActionNoise):  # It moves on once a step, however many play.
        action_noise = action_noise().copy
    return parts.race.act(partial(model._act, is_warming_up, action_noise))


def record(model: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
    """A step that has just been stored."""
    parts, normalizer = model._axiom, model._vec_normalize_env
    if not parts.is_learning:
        return
    rewards = rewards if normalizer is None else normalizer.old_reward
    amounts = parts.replay.newest_amounts(len(dones)) if parts.replay.reward_terms else None
    for contest in filter(None, (parts.race, parts.selection)):
        contest.record(model.num_timesteps, rewards, amounts, dones)
    if parts.race and is_on_trial(model):
        parts.race = None
    if parts.selection and (greedy := parts.selection.greedy):
        greedy.record(dones, model._n_updates > 0)
        if parts.race:
            parts.race.leave_out(greedy.envs)
    if model.fade_imitation and model.imitates:
        parts.imitation.record(rewards, dones)


def advance_race(model: Any, n_updates: int) -> None:
    """After the leader's updates."""
    parts, race = model._axiom, model._axiom.race
    race.advance(model.num_timesteps, n_updates, partial(_train_challenger, model))
    if (leader := race.entry()) != _current(model):
        _use(model, leader)
    if race.is_over:
        parts.race, parts.progress.sought = None, []
        rivals = " and ".join(f"({x})" for x in race.entries if x != leader)
        _say(model, f"Chose {leader} at step {model.num_timesteps:,}" + f", over {rivals}" * bool(rivals))


def _train_challenger(model: Any, entry: Entry, count: int) -> None:
    parts = model._axiom
    with _using(model, entry), _set_aside(model):
        vars(model)["_n_updates"] = parts.race.n_updates
        model._update(count, model.batch_size, is_challenger=True)
    if parts.race.moves:
        parts.updater.move_targets(1 - (1 - model.tau) ** parts.race.moves)


def _train_copy(model: Any, n_copies: int) -> None:
    """For a calibration: with no step in the env, at the prices that are set now."""
    selection, attributes, remaining = model._axiom.selection, vars(model), model._current_progress_remaining
    progress, n_offline = model._axiom.progress, model._axiom.progress.offline_updates
    n_updates = (model._n_updates - n_offline) * (selection.training_end - selection.start) / progress.lifetime_steps
    count = math.ceil(n_updates * min(COPY_UPDATES, ALL_COPIES_UPDATES / n_copies) / N_STAGES)
    with _set_aside(model):
        try:
            for stage in range(N_STAGES, 0, -1):
                attributes["_current_progress_remaining"] = min(remaining + COPY_SCHEDULE * (stage - 0.5) / N_STAGES, 1)
                model._update(count, model.batch_size, model._on_offline_update, is_challenger=True)
        finally:
            attributes["_current_progress_remaining"], progress.offline_updates = remaining, n_offline


@contextmanager
def _set_aside(model: Any) -> Iterator[None]:
    """The block's updates are a copy's, and do not count as the learner's."""
    n_updates = model._n_updates
    try:
        with model._axiom.metrics.set_aside():
            yield
    finally:
        vars(model)["_n_updates"] = n_updates


def _current(model: Any) -> Entry:
    return Entry(model.gamma, model.n_steps, model._axiom.imitation.is_on)


def _use(model: Any, entry: Entry) -> None:
    """Not by assigning, which would make the numbers the user's."""
    for owner in (model, model._axiom.replay):
        vars(owner).update(gamma=entry.gamma, n_steps=entry.n_steps)
    model._axiom.imitation.switch(entry.imitates)


@contextmanager
def _using(model: Any, entry: Entry) -> Iterator[None]:
    before = _current(model)
    try:
        _use(model, entry)
        yield
    finally:
        _use(model, before)


def end_trial(model: Any, callback: BaseCallback) -> None:
    """When ``learn`` has taken its last step."""
    if (selection := model._axiom.selection) and model.num_timesteps >= selection.end:
        _judge(model, selection)
        if model.limits:
            _replace_best_models(model, callback)
    elif selection and model.limits:
        warnings.warn(
            "learn() was stopped before the end of its trial, so the policy may break its limits", stacklevel=3
        )


def _replace_best_models(model: Any, callback: BaseCallback) -> None:
    """An ``EvalCallback`` keeps the policy with the best return, which is one that breaks the limits."""
    if isinstance(callback, EvalCallback) and callback.best_model_save_path is not None:
        model.save(Path(callback.best_model_save_path, "best_model.zip"))
    for inner in getattr(callback, "callbacks", ()):
        _replace_best_models(model, inner)


def _judge(model: Any, selection: Selection) -> None:
    parts = model._axiom
    terms = getattr(parts.replay, "terms", None)
    parts.selection, parts.trial = None, selection.result(model.num_timesteps, list(terms.by_name) if terms else [])
    if parts.trial is None:
        advice = "learn for longer, or with fewer envs"
        if selection.needs_episodes and not selection.longest_episode:
            advice = 'no episode has ended, so give a limit for each step, as in {"cost": {"per_step": 0.05}}'
        outcome = "model.trial is None" + " and the limits may be broken" * bool(model.limits)
        warnings.warn(
            f"the trial of {_why_trial(model)} had {selection.end - selection.training_end:,} steps, too few for two fresh "
            f"episodes of the policy that it chose, so {outcome}; {advice}",
            stacklevel=4,
        )
        return
    parts.tried, n_tried = fingerprint(model.policy), selection.n_tried
    choice = f"the best of {n_tried} policies" if n_tried > 1 else "the last policy, with no room to try others"
    _say(model, f"Kept {'a policy calibrated to the limits' if selection.calibration else choice}: {parts.trial}")
    if doubt := parts.trial.doubt():
        warnings.warn(doubt, stacklevel=4)


def _say(model: Any, message: str) -> None:
    model._axiom.notes.append(message)
    if model.verbose >= 1:
        print(message)
