"""The learner's process: it stores the steps that come, updates as far as its time allows, and sends its weights back."""

import io
import pickle
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, Queue
from typing import Any

import torch as th
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_axiom.learner import own_state, saving
from sb3_axiom.live.folder import Folder
from sb3_axiom.live.learner import Learner
from sb3_axiom.live.record import Record
from sb3_axiom.replay import AxiomReplayBuffer

Send = Callable[..., None]

#: The seconds for which it updates before it looks for new steps, and the least between two sets of weights.
ROUND, NEWS_INTERVAL = 0.02, 0.1
#: The most bytes of weights that it sends in a second.
MOST_TRAFFIC = 20e6
#: The engine checks each kind of update twice, and an actor's comes only every second or so.
N_REHEARSALS = 12


@dataclass
class Job:
    #: Its pickle, with an empty replay buffer.
    model: bytes
    #: All that it has learned and stored. With None it takes up the folder's checkpoint. Then comes the journal.
    checkpoint: bytes | None
    imitates: bool
    n_lanes: int
    log_interval: int | None
    n_threads: int
    folder: Path | None
    save_every: float


class _Forward(KVWriter):
    def __init__(self, send: Send) -> None:
        self.send = send

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self.send("log", dict(key_values), dict(key_excluded), step)


def weights_of(policy: th.nn.Module) -> list[th.Tensor]:
    """Its parameters and statistics. Buffers that are not saved are settings, or the noise that it explores with."""
    saved = {id(x) for x in policy.state_dict(keep_vars=True).values()}
    return [x.detach() for x in (*policy.parameters(), *policy.buffers()) if id(x) in saved]


def fill_with_blanks(buffer: AxiomReplayBuffer, with_demos: bool) -> None:
    """Store a few steps that mean nothing, which loads every kernel that storing needs."""
    record, buffer.terms.listeners = Record(buffer), []
    for is_demo in (False, with_demos):
        for record.arrival.steps.rewards[0] in (1, -1):
            buffer.put(record.arrival, 1, is_demo)
    buffer.cut(0)


def _prepared(job: Job, send: Send) -> tuple[Learner, Folder | None]:
    """It makes some updates on blank steps first, so that they are compiled, and then takes up the real state."""
    th.set_num_threads(job.n_threads)
    model = pickle.loads(job.model)
    model.set_logger(Logger(None, [_Forward(send)]))
    model._axiom.metrics.is_lazy, attributes = True, own_state.plain_attributes(model)
    model.replay_buffer.demos = None
    fill_with_blanks(model.replay_buffer, job.imitates)  # The terms hear of each step in the caller's process alone.
    with suppress(FloatingPointError), warnings.catch_warnings(), model._axiom.metrics.set_aside():
        warnings.simplefilter("ignore")
        for _ in range(N_REHEARSALS if model.gradient_steps else 0):
            model.train(batch_size=model.batch_size, gradient_steps=1)
        for _ in range(2):
            model.move_targets()
    vars(model).update(attributes)

    def tell(kind: str, message: str) -> None:
        send("problem", kind, message)

    warnings.showwarning = lambda message, *_, **__: tell(str(message)[:40], str(message))
    learner, folder = (
        Learner(model, job.n_lanes, tell),
        Folder(job.folder, job.save_every, tell) if job.folder else None,
    )
    saving.load_into(model, io.BytesIO(job.checkpoint) if job.checkpoint else folder.checkpoint)  # type: ignore[union-attr]
    generator = model._axiom.rng.bit_generator
    generator.state = generator.jumped().state  # The caller explores with the draws that would have come next.
    learner.start()
    if folder:
        folder.replay(learner)
        learner.is_whole |= job.checkpoint is not None  # The caller has just read the same journal.
    learner.start_log(job.log_interval)
    return learner, folder


def _take(learner: Learner, steps: bytes, terms: dict[str, dict[str, Any]]) -> None:
    own = learner.model.replay_buffer.terms
    own.load_state_dict(terms)
    for name, term in own.by_name.items():
        term.price = terms[name]["price"]
    for start in range(0, len(steps), learner.record.size):
        learner.take(steps[start : start + learner.record.size])


def serve(inbox: Queue[Any], send: Send) -> None:
    learner, folder = _prepared(inbox.get(), send)
    model, stride, has_news, news_due = learner.model, 1, False, 0.0
    weights = weights_of(model.policy)
    pause = max(NEWS_INTERVAL, sum(x.nbytes for x in weights) / MOST_TRAFFIC)

    def send_weights() -> None:
        scale = model.policy.reward_scale.get_extra_state().numpy()
        send("weights", [x.cpu().numpy() for x in weights], scale, model._n_updates)

    send_weights()
    send("ready")
    while True:
        with suppress(Empty):
            first = inbox.get(block=not learner.owed, timeout=NEWS_INTERVAL)
            for steps, terms, is_last in [first, *(inbox.get() for _ in range(inbox.qsize()))]:
                _take(learner, steps, terms)
                if is_last:
                    learner.finish()
                    model.save_checkpoint(file := io.BytesIO())
                    return send("finished", file.getvalue(), learner.is_whole)
        if count := min(learner.owed, stride):
            start = time.perf_counter()
            learner.update(count)
            stride, has_news = max(1, int(ROUND * count / (time.perf_counter() - start))), True
        if has_news and time.monotonic() >= news_due:
            send_weights()
            has_news, news_due = False, time.monotonic() + pause
        if folder:
            folder.save_if_due(model)
