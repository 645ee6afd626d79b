"""Running jobs side by side, in local processes or on Ray. A job whose worker is lost starts again."""

import multiprocessing
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

from sb3_axiom.zoo.search.guard import import_ray

RETRIES = 3
Job = TypeVar("Job")


class JobError(RuntimeError):
    """A job failed. It holds only text, since the error itself may not survive the way from the worker."""


def run_jobs(
    function: Callable[[Job], Any],
    jobs: Sequence[Job],
    n_jobs: int | None = None,
    on_ray: bool = False,
    reserve: Callable[[Job], Mapping[str, float]] = lambda job: {},
) -> Generator[tuple[Job, Any], None, None]:
    """Yield each job as it ends, with its result or a ``JobError``. Closing the iterator lets the workers save and stop.

    :param function: Takes one job. It must be importable, and safe to call again for a job that was cut short.
    :param n_jobs: How many run at once. By default that is one, in this process, or all that Ray has room for.
    :param on_ray: Use the Ray cluster that this process is connected to.
    :param reserve: Gives a job's ``num_cpus`` and ``num_gpus`` on Ray (default: one CPU).
    """
    if on_ray:
        yield from _on_ray(function, jobs, n_jobs or len(jobs), reserve)
    elif n_jobs and n_jobs > 1:
        yield from _in_processes(function, jobs, n_jobs)
    else:
        for job in jobs:
            yield job, _attempt(function, job)


def _attempt(function: Callable[[Job], Any], job: Job) -> Any:
    try:
        return function(job)
    except Exception as error:
        return JobError(" ".join(f"{type(error).__name__}: {error}".split()))


def _work(function: Callable[[Job], Any], job: Job, sender: Any, lifeline: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C by stopping each worker, once.
    threading.Thread(target=_stop_with, args=[lifeline], daemon=True).start()
    outcome = _attempt(function, job)
    with suppress(OSError):  # The parent is gone.
        sender.send(outcome)


def _stop_with(lifeline: Any) -> None:
    """Raise SIGTERM when the parent lets go, or dies. Sent from outside, it would run no handler on Windows."""
    with suppress(EOFError, OSError):
        lifeline.recv()
    signal.raise_signal(signal.SIGTERM)


def _in_processes(function: Callable[[Job], Any], jobs: Sequence[Job], n_jobs: int) -> Iterator[tuple[Job, Any]]:
    context = multiprocessing.get_context("spawn")
    waiting = deque((job, 0) for job in jobs)
    running: dict[Any, tuple[Any, Job, int]] = {}
    lifeline, held_end = context.Pipe(duplex=False)
    try:
        while waiting or running:
            while waiting and len(running) < n_jobs:
                job, losses = waiting.popleft()
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(function, job, sender, lifeline))
                process.start()
                running[receiver] = process, job, losses
                sender.close()
            receiver = wait(list(running))[0]  # type: ignore[assignment]
            process, job, losses = running.pop(receiver)
            with receiver:
                try:
                    outcome = receiver.recv()
                except EOFError:
                    outcome = JobError(f"its process died {losses + 1} times")
                    if losses < RETRIES:
                        waiting.appendleft((job, losses + 1))
                        continue
                finally:
                    process.join()
            yield job, outcome
    finally:
        held_end.close()
        lifeline.close()
        try:
            for receiver, (process, _, _) in running.items():
                receiver.close()  # Or a worker that has just finished could wait to be read.
                process.join()
        finally:
            for process, _, _ in running.values():  # Any that is left, after a second Ctrl-C.
                process.kill()


def _on_ray(
    function: Callable[[Job], Any], jobs: Sequence[Job], n_jobs: int, reserve: Callable[[Job], Mapping[str, float]]
) -> Iterator[tuple[Job, Any]]:
    ray = import_ray()
    waiting = deque(jobs)
    running: dict[Any, Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < n_jobs:
                job = waiting.popleft()
                # Not in options(): only here does Ray give a task with a GPU a new process, which frees its memory.
                task = ray.remote(max_retries=RETRIES, **reserve(job))(_attempt)
                running[task.remote(function, job)] = job
            (reference,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(reference)
            except ray.exceptions.RayError as error:
                outcome = JobError(" ".join(str(error).split()))
            yield running.pop(reference), outcome
    finally:
        for reference in running:
            ray.cancel(reference, recursive=False)  # As Ctrl-C, so a run writes its checkpoint.
        if running:
            ray.wait(list(running), num_returns=len(running))
