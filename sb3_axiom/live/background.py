"""The caller's end of the learner's process. Threads send the steps there, and put the weights that come into the model."""

import io
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_axiom.live.notices import Tell
from sb3_axiom.live.serving import Job, weights_of
from sb3_axiom.live.spool import Spool
from sb3_axiom.replay.hindsight import HindsightBuffer

#: The seconds between two batches of steps, and those for which ``finish`` waits.
INTERVAL, PATIENCE = 0.05, 120
#: A learner hangs if so many bytes of steps wait for it.
LONGEST_QUEUE = 500_000_000
#: One that has died is started again, unless that has happened so often within so many seconds.
MOST_RESTARTS, RESTART_SPAN = 3, 600
_FINISH = b""
_START = "import sys; sys.path[:] = sys.argv[2:]; from sb3_axiom.live.worker import main; main(int(sys.argv[1]))"


def pickled(model: Any, empty_buffer: Any) -> bytes:
    """The model, with its classes and functions even if they are a script's own. Only hindsight needs the env."""
    left_out = [model._logger, *([] if isinstance(empty_buffer, HindsightBuffer) else [model.env])]

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if value is model.replay_buffer:
                return empty_buffer.__reduce_ex__(5)
            return (type(None), ()) if any(value is x for x in left_out) else super().reducer_override(value)

    try:
        Pickler(file := io.BytesIO(), protocol=5).dump(model)
    except Exception as error:
        raise ValueError(
            f"the model cannot be copied to a background process ({error}); keep open files, ports and locks out of its "
            "attributes, schedules and rules, or give background=False"
        ) from error
    return file.getvalue()


def _send(pipe: Any, message: Any) -> None:
    with suppress(OSError, ValueError):  # The listener tells of the process's death.
        pickle.dump(message, pipe, protocol=5)
        pipe.flush()


class Background:
    """The process starts at once, and imports while the caller prepares its job."""

    def __init__(self, model: Any, tell: Tell) -> None:
        self._model, self._tell, self._process = model, tell, self._spawn()
        #: Set while the process takes steps, and for good once there is none any more.
        self._is_open, self._is_ready = threading.Event(), threading.Event()
        self._is_finishing, self._failure, self._restarts = False, "", list[float]()
        self._result: tuple[bytes, bool] | None = None
        self._listener = threading.Thread(target=self._listen, name="sb3-axiom live", daemon=True)
        self._spool = Spool(self._send_steps, INTERVAL)

    @staticmethod
    def _spawn() -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", _START, str(os.getpid()), *map(str, sys.path)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @property
    def is_alive(self) -> bool:
        return self._listener.is_alive()

    def start(self, job: Job) -> None:
        self._job, self._tensors = job, weights_of(self._model.policy)
        self._listener.start()

    def wait(self) -> None:
        """Until it has compiled its update."""
        while not self._is_ready.wait(0.1):  # Windows hears Ctrl-C only between waits.
            if not self.is_alive:
                raise RuntimeError(
                    f"the background learner could not start; background=False needs none. {self._failure}"
                )

    def append(self, step: bytes) -> None:
        self._spool.items.append(step)
        if len(self._spool.items) * len(step) > LONGEST_QUEUE:
            self._failure = "It had stopped taking steps."
            self._process.kill()

    def finish(self) -> tuple[bytes, bool] | None:
        """Its checkpoint, and whether that has every step. None if it has died."""
        self._is_finishing = True
        self._spool.items.append(_FINISH)
        self._listener.join(PATIENCE)
        self.close()
        return self._result

    def close(self) -> None:
        self._is_finishing = True
        while self.is_alive:  # It may be starting another.
            self._process.kill()
            self._listener.join(0.1)
        self._is_open.set()
        self._spool.close()
        self._reap()

    def _reap(self) -> None:
        process: Any = self._process
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):
                pipe.close()

    def _send_steps(self, steps: list[bytes]) -> None:
        """With the state of the reward terms, which are measured and priced here."""
        self._is_open.wait()
        terms, state = self._model.replay_buffer.terms, {}
        if terms.by_name:
            with self._model.policy.shared.lock:
                state = terms.state_dict()
        _send(self._pipe, (b"".join(steps), state, steps[-1] == _FINISH))

    # In the listener's thread

    def _listen(self) -> None:
        try:
            while True:
                _send(self._process.stdin, self._job)
                self._job, self._pipe = replace(self._job, checkpoint=None), self._process.stdin
                self._is_open.set()
                try:
                    self._hear()
                except Exception as error:
                    self._failure = f"A message of its could not be taken in: {error!r}"
                self._is_open.clear()
                self._reap()
                if self._result or not self._is_ready.is_set() or not self._restart():
                    return
        finally:
            self._is_open.set()

    def _hear(self) -> None:
        while True:
            try:
                kind, *content = pickle.load(self._process.stdout)  # type: ignore[arg-type]
            except (EOFError, pickle.UnpicklingError):
                return
            if kind == "weights":
                self._put_weights(*content)
            elif kind == "log":
                self._log(*content)
            elif kind == "problem":
                self._tell(*content)
            elif kind == "ready":
                self._is_ready.set()
            elif kind == "failed":
                self._failure = content[0]
            else:
                self._result = content[0], content[1]

    def _restart(self) -> bool:
        """Tell of its death. Returns whether another has taken its place."""
        self._restarts = [x for x in self._restarts if time.monotonic() - x < RESTART_SPAN] + [time.monotonic()]
        restarts = bool(self._job.folder) and not self._is_finishing and len(self._restarts) <= MOST_RESTARTS
        if restarts:
            sequel = "a new one takes up the last checkpoint and the journal"
        else:
            sequel = "the model keeps every step, but learns nothing more until the next live()"
        cause, self._failure = self._failure or f"Its exit code was {self._process.returncode}.", ""
        message = f"the background learner has died. Acting goes on with its last good weights, and {sequel}. {cause}"
        self._tell(f"death {len(self._restarts)}", message)
        if restarts:
            self._process = self._spawn()
        return restarts

    def _put_weights(self, arrays: list[np.ndarray], reward_scale: np.ndarray, n_updates: int) -> None:
        model, tensors = self._model, list(map(th.from_numpy, arrays))
        with model.policy.shared.lock:
            th._foreach_copy_(self._tensors, tensors)
            model.policy.reward_scale.set_extra_state(th.from_numpy(reward_scale))
            vars(model)["_n_updates"] = n_updates

    def _log(self, values: dict[str, Any], excluded: dict[str, Any], step: int) -> None:
        """Through a logger of its own, since the caller may be recording in the model's."""
        logger = self._model._logger
        with self._model.policy.shared.lock:
            priced = self._model.replay_buffer.terms.logged()
        own = Logger(logger.dir, logger.output_formats)
        own.level = logger.level
        for key in list(logger.name_to_value):
            own.record(key, logger.name_to_value.pop(key), logger.name_to_excluded.get(key))
        own.name_to_value.update(values)
        own.name_to_excluded.update(excluded)
        for key, value in priced.items():
            own.record(f"replay/{key}", value)
        try:
            own.dump(step)
        except Exception as error:
            self._tell("log", f"the log cannot be written ({error}); acting and learning go on")
