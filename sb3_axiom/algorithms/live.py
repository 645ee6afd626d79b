"""How a run of ``live`` begins and ends."""

import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch as th

from sb3_axiom import checks
from sb3_axiom.algorithms import building, defaults
from sb3_axiom.envs.pipeline import describe_pipeline
from sb3_axiom.files import PathLike
from sb3_axiom.learner import runs, saving
from sb3_axiom.learner.offline import absent_env
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.learner.streams import Streams
from sb3_axiom.learner.trial import fingerprint
from sb3_axiom.live.agent import LiveAgent
from sb3_axiom.live.background import Background, pickled
from sb3_axiom.live.folder import Folder
from sb3_axiom.live.journal import Journal
from sb3_axiom.live.learner import Learner
from sb3_axiom.live.notices import Notices
from sb3_axiom.live.record import blank_observation
from sb3_axiom.live.serving import Job, fill_with_blanks
from sb3_axiom.replay import AxiomReplayBuffer

#: SB3's calls that take a VecEnv's step.
_NEED_AN_ENV = ("collect_rollouts", "_sample_action", "_store_transition")


def start(
    model: Any, path: PathLike | None, in_background: bool, n_steps: int, max_streams: int, save_every: float,
    log_interval: int | None,
) -> LiveAgent:  # fmt: skip
    if not isinstance(path, str | os.PathLike | None):
        raise ValueError(f"live() takes a folder first, not {path!r:.80}; for a number of steps, write live(steps=...)")
    checks.check_flag("background", in_background)
    checks.positive_count("steps", n_steps)
    checks.check_integer("max_streams", max_streams, 1)
    checks.positive_size("save_every", save_every)
    checks.optional(checks.positive_count)("log_interval", log_interval)
    _check(model)
    parts, notices = model._axiom, Notices()
    if parts.env_pipeline is None and not parts.progress.lifetime_steps:  # Export must know of no wrappers.
        parts.env_pipeline = describe_pipeline(absent_env(model.observation_space, model.action_space))
    folder = None if path is None else Folder(Path(path).resolve(), save_every, notices.tell)
    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.lock())
        # A model that comes back to the folder it left keeps whatever has been done to it since.
        source = folder if folder and folder.stamp() != parts.left else None
        if source:
            source.check(model)
        background = Background(model, notices.tell) if in_background else None
        stack.callback(_release, model, background)
        model.replay_buffer.cut()
        if source:
            source.load(model)
        _plan(model, n_steps)
        learner = Learner(model, max_streams, notices.tell)
        log_interval = log_interval if model._custom_logger or model._logger.output_formats else None
        if background:
            _hand_over(model, background, max_streams, log_interval, folder)
        else:
            learner.start()
        if folder:
            folder.replay(learner)
        with model.policy.shared.lock:  # The learner's first weights must not come while a recording is checked.
            stages = _prepare_acting(model)
        if background:
            _make_room(model.replay_buffer, max_streams)
            background.wait()
        else:
            learner.start_log(log_interval)
        if folder:
            folder.save(model, is_journalling=False)
            stack.enter_context(_exiting_on_sigterm())
        if background:
            gc.collect()  # Or all that has just been made would bring on a full collection, inside the loop.
        outlets: list[Callable[[bytes], None]] = [background.append] if background else []
        journal = None
        if folder:
            journal = Journal(folder.checkpoint, learner.record, max_streams, save_every, notices.tell)
            outlets.append(journal.items.append)
        stack.callback(_finish, learner, background, folder, journal)
        parts.is_live, parts.learns_elsewhere, model.policy._is_contested = True, in_background, True
        return LiveAgent(learner, stages, notices, outlets, background, folder, stack.pop_all())


def _check(model: Any) -> None:
    """Refuse what would be passed over."""
    model._axiom.refuse_if_live("a second live()")
    buffer = model._axiom.replay.own("live()")
    if model.keep_best:
        raise ValueError("keep_best tries policies in episodes of its own, which live() cannot play; set it to False")
    if model.vec_normalize_statistics() is not None:
        raise ValueError(
            "live() takes raw observations and rewards, and this model has them from a VecNormalize; train it without one, "
            "as normalize_obs and reward_scale do the same inside the model"
        )
    for name in _NEED_AN_ENV:
        if getattr(getattr(model, name), "__qualname__", None) != f"AxiomAlgorithm.{name}":
            raise ValueError(
                f"live() has no VecEnv, and so would not call this model's own {name}; override explore or train, or give "
                "observe() the action as applied"
            )
    if getattr(buffer.add, "__func__", None) is not AxiomReplayBuffer.add:
        raise ValueError(
            "live() would not call the replay buffer's own add; change the steps before observe() gets them"
        )


def _plan(model: Any, n_steps: int) -> None:
    """Begin a run, or go on with the model's last if that was live. Its schedules span ``n_steps`` from its start."""
    parts, progress = model._axiom, model._axiom.progress
    defaults.follow_run(model, n_steps)
    parts.is_learning, progress.is_offline = True, False
    parts.race = parts.selection = parts.trial = model._last_obs = None
    parts.imitation.is_raced = False
    model._review()
    if is_new := not progress.is_live:
        runs.restart(model)
        progress.origin = fingerprint(model.policy)
        if model._n_updates and not (
            progress.is_fine_tuning or (progress.is_pretrained and not progress.lifetime_steps)
        ):
            progress.is_fine_tuning = progress.keeps_final_exploration = True
    else:  # As under ``learn``, a longer run stretches only the learning rate's schedule: ε never rises unasked.
        progress.rate_end, progress.beta_end = n_steps, min(progress.beta_end, n_steps)
        end = progress.exploration_start + n_steps
        progress.exploration_end = end if progress.exploration_end is None else min(progress.exploration_end, end)
    progress.plan(0, n_steps, isinstance(model.learning_rate, FallingRate))
    model._total_timesteps, progress.is_live = n_steps, True
    runs.begin(model)
    runs.configure_logger(model, type(model).__name__, is_new)
    model._update_current_progress_remaining(model.num_timesteps, n_steps)
    if model.imitates and not progress.is_pretrained and is_new:
        model.pretrain(model.pretrain_steps)


def _hand_over(
    model: Any, background: Background, n_lanes: int, log_interval: int | None, folder: Folder | None
) -> None:
    """Start the background learner, and make ready what storing needs in this process."""
    buffer, empty = model.replay_buffer, building.replay_buffer(model)
    if type(empty) is not type(buffer) or not isinstance(empty, AxiomReplayBuffer):
        raise ValueError(
            f"a background learner builds its own replay buffer; give replay_buffer_class={type(buffer).__name__} to the "
            "model, or background=False"
        )
    copy, n_threads = pickled(model, empty), max(th.get_num_threads() - 1, 1)
    model.save_checkpoint(file := io.BytesIO())
    saves = (folder.path, folder.save_every) if folder else (None, 0.0)
    if model.verbose >= 1:
        print("Starting the background learner, which compiles its update")
    background.start(Job(copy, file.getvalue(), model.imitates, n_lanes, log_interval, n_threads, *saves))
    empty.rules.own = []
    fill_with_blanks(empty, with_demos=True)


def _make_room(buffer: AxiomReplayBuffer, n_lanes: int) -> None:
    for sampler in [buffer.experience, *([buffer.reserve_demos(1)] if buffer.demos else [])]:
        sampler.storage.make_room(n_lanes, 2)
        with suppress(MemoryError):  # All that it may ever need, since growing later would take a while.
            sampler.storage.grow(2 * sampler.storage.capacity + n_lanes + 2)


def _prepare_acting(model: Any) -> Streams | None:
    stages, observation = model.policy.shared.stages, blank_observation(model.policy.shared.env_codec)
    streams = stages and Streams(stages, 1, model.engine, model.verbose)
    building.behaviour(model).prepare(streams.prepare(observation) if streams else observation)
    return streams


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """So that a service which is stopped leaves its block, and saves. A handler of the user's stays."""

    def leave(number: int, _: Any) -> None:
        sys.exit(128 + number)

    def replace(old: Any, new: Any) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is old:
            signal.signal(signal.SIGTERM, new)

    replace(signal.SIG_DFL, leave)
    try:
        yield
    finally:
        replace(leave, signal.SIG_DFL)


def _finish(learner: Learner, background: Background | None, folder: Folder | None, journal: Journal | None) -> None:
    model = learner.model
    if journal:
        journal.close()
    if background is None:
        learner.finish()
    elif result := background.finish():
        model._axiom.is_live = False
        saving.load_into(model, io.BytesIO(result[0]), with_buffer=result[1])
    learner.cut()
    if folder:
        folder.save(model, is_journalling=False)
        folder.export(model)
        model._axiom.left = folder.stamp()


def _release(model: Any, background: Background | None) -> None:
    parts = model._axiom
    parts.is_learning = parts.is_live = parts.learns_elsewhere = model.policy._is_contested = False
    if background:
        background.close()
