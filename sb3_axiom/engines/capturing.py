"""What the engines that replay a recording share: when a recording may stand for the function, and when it may not."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.eager import Executable, Function, Run, TorchEngine, map_arrays, to_arrays
from sb3_axiom.engines.guards import Guards
from sb3_axiom.engines.record import Call, Recording, tensors_in
from sb3_axiom.engines.safety import HiddenReads, location, obstacle_in
from sb3_axiom.engines.snapshot import Snapshot
from sb3_axiom.engines.tracer import Tracer
from sb3_axiom.spaces import Arrays

MAX_PROGRAMS = 8
# A recording takes as long as many runs, so it has to be paid for: the credit grows by one with each run.
MAX_CREDIT, COST_OF_NEW_SHAPES, COST_OF_A_CHANGE = 1200, 100, 300
#: How many runs go through torch before the next try, unless a hook, a method or a layer changes first.
PAUSE = 10_000
#: Every program is checked against torch in its first two runs. One with outside code in it is checked again after each of
#: these numbers of runs, and the last repeats.
CHECK_INTERVALS = (16, 64, 256, 1024, 4096, 16_384)


class Binding:
    """A function's arguments as tensors at fixed addresses. On a CPU they are the caller's own arrays."""

    def __init__(self, arrays: tuple[Any, ...], device: th.device) -> None:
        self.arrays = arrays
        #: For a GPU: each array, its copy in pinned memory so that no transfer stalls, and its tensor.
        self.transfers: list[tuple[th.Tensor, th.Tensor, th.Tensor]] = []

        def place(array: np.ndarray) -> th.Tensor:
            if device.type == "cpu":
                return th.from_numpy(array)
            host = th.from_numpy(array)
            self.transfers.append((host, host.pin_memory(), th.empty_like(host, device=device)))
            return self.transfers[-1][2]

        self.arguments = map_arrays(place, arrays)


@dataclass
class _Program:
    recording: Recording
    guards: Guards
    has_outside_code: bool
    replay: Any = None
    n_checks: int = 0
    runs_until_check: float = 0

    def schedule_check(self) -> None:
        if self.n_checks:
            interval = CHECK_INTERVALS[min(self.n_checks, len(CHECK_INTERVALS)) - 1]
            self.runs_until_check = interval if self.has_outside_code else math.inf
        self.n_checks += 1


class CapturingEngine(TorchEngine):
    """Records the function for each binding, and replays that for as long as it is true to it.

    A recording is a real run through torch. It is undone and replayed, so that no result depends on when it was made.

    :param on_obstacle: Told why the engine steps aside. It may raise, and the run is then undone.
    :param insists: Record again however often something changes.
    """

    def __init__(
        self, function: Function, device: th.device, on_obstacle: Callable[[str], None], insists: bool = False
    ) -> None:
        super().__init__(function, device)
        self._on_obstacle, self._insists = on_obstacle, insists
        self._programs: dict[Binding, _Program] = {}
        self._credit = MAX_CREDIT
        #: After a failed check: how many the next program must pass before another failure is forgiven.
        self._probation = 0
        self._pause: float = 0
        self._circumstances: Guards | None = None

    @property
    def replays(self) -> bool:
        return not self._pause and self.device.type == "cpu"

    def compile(self, recording: Recording) -> Run:
        raise NotImplementedError

    def bind(self, *arguments: Any) -> Run:
        return partial(self._run, Binding(arguments, self.device))

    def replay_of(self, run: Any, n_runs: int = 1) -> Executable | None:
        program = self._programs.get(run.args[0])
        if program is None or program.runs_until_check <= 0 or program.guards.change():
            return None
        if type(replay := program.replay) is not Executable:
            return None
        if replay.prepare:
            replay.prepare()
        self._credit += n_runs
        program.runs_until_check -= n_runs
        return replay

    def _run(self, binding: Binding) -> Arrays:
        if self._pause:
            self._pause -= 1
            return self(*binding.arrays)
        for host, pinned, tensor in binding.transfers:  # The last ones are over, since each run waits for the device.
            tensor.copy_(pinned.copy_(host), non_blocking=True)
        self._credit += 1
        program = self._programs.get(binding)
        change = program and program.guards.change()
        if program and not change:
            program.runs_until_check -= 1
            return program.replay() if program.runs_until_check >= 0 else self._check(binding, program)
        self._credit = min(self._credit, MAX_CREDIT) - (COST_OF_A_CHANGE if change else COST_OF_NEW_SHAPES)
        if self._credit < 0 and not self._insists:
            self._step_aside(f"{change or 'the shape of the batch'} keeps changing", program)
            return self(*binding.arrays)
        return self._check(binding, None)

    def _check(self, binding: Binding, old: _Program | None) -> Arrays:
        """Run through torch, and hold a program to that: the old one, or else a new one."""
        self._programs.pop(binding, None)
        with Snapshot(self.device) as before:
            recording, program, results, fault = self._record(binding, old, before)
            expected = {name: values.copy() for name, values in to_arrays(results).items()}
            obstacle, pause = recording.obstacle, float(PAUSE)
            if not fault and (change := program.guards.change()):
                fault = f"it changes {change}, which a replay would not"
            elif not fault and old and not (obstacle is None and old.recording.is_like(recording)):
                fault = "it does something else each time"
                if old.n_checks > 1:
                    obstacle, pause = "it reads state that the engine cannot watch", math.inf
                    warnings.warn(_STALE, RuntimeWarning, stacklevel=2)
            if not (obstacle or fault):
                try:
                    program.replay = program.replay or self.compile(recording)
                    if (replayed := self._replayed(program, before, expected)) is not None:
                        self._keep(binding, program)
                        return replayed
                    fault = "its replay does not agree with torch"
                except Exception as error:  # Whatever went wrong, torch has made this run and can make the next.
                    obstacle = f"it could not be compiled ({type(error).__name__}: {error})"
            # Once may be an import, a cache that was filled, or a near tie that fell the other way.
            if obstacle or self._probation:
                try:
                    self._step_aside(str(obstacle or fault), program, pause)
                except Exception:
                    before.restore()
                    raise
        self._probation = 2 if old else 1
        return expected

    def _record(
        self, binding: Binding, program: _Program | None, before: Snapshot
    ) -> tuple[Recording, _Program, dict[str, th.Tensor], str | None]:
        """Also gives what speaks against a new program, and may not do so in the next run."""
        reads = HiddenReads()

        def on_call(call: Call) -> str | None:
            reads.note(call)
            for tensor in call.written if not recording.obstacle or self._insists else ():
                if (buffer := recording.ref(tensor).buffer).storage is not None:
                    before.add(buffer)
            return obstacle + location() if not recording.obstacle and (obstacle := obstacle_in(call)) else None

        def observed(*arguments: Any) -> Any:
            with tracer or nullcontext(), reads if tracer else nullcontext():
                return self.function(*arguments)

        recording, tracer = Recording(on_call), None if program else Tracer(self.function, reads)
        results = recording.run(observed, binding.arguments)
        if program or not tracer:
            return recording, program, results, None  # type: ignore[return-value]
        fault = tracer.obstacle or reads.obstacle or _unguarded(recording, tracer.guards)
        _drop_idle_guards(tracer.guards, recording, reads)
        return recording, _Program(recording, tracer.guards, tracer.has_outside_code), results, fault

    def _replayed(self, program: _Program, before: Snapshot, expected: Arrays) -> Arrays | None:
        """Replay in place of the run that torch has made. Unless the two agree, torch's stands."""
        with Snapshot(self.device) as after:
            for buffer in before.buffers:
                after.add(buffer)
            if not any(th.Tag.nondeterministic_seeded in call.op.tags for call in program.recording.calls):
                before.forget_generators()
                after.forget_generators()
            agrees = False
            try:
                before.restore()
                replayed = program.replay()
                agrees = _agree(replayed, expected) and after.has_same_draws()
            finally:
                if not agrees:
                    after.restore()
        return replayed if agrees else None

    def _keep(self, binding: Binding, program: _Program) -> None:
        self._programs[binding] = program
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        program.schedule_check()
        if program.n_checks >= self._probation:
            self._probation = 0
        if program.n_checks > 1:
            self.obstacle = None

    def _step_aside(self, reason: str, program: _Program | None, pause: float = PAUSE) -> None:
        if reason != self.obstacle:
            self._on_obstacle(reason)
        self.obstacle, self._pause, self._credit = reason, pause, MAX_CREDIT
        self._programs.clear()
        self._circumstances = program.guards if program else None
        if program:
            program.guards.keep(lambda guard: callable(guard.value) or "hooks" in guard.label)

    def review(self) -> None:
        if self._pause and self._circumstances and self._circumstances.change():
            self._pause, self.obstacle = 0, None


_STALE = (
    "The loss or the network reads Python state that the engine cannot watch, and that state has changed: since the last "
    "check against torch, some steps may have used its old value. Training goes on through torch. To avoid this, keep the "
    "value in an attribute or a tensor, or pass engine='torch'."
)


def _unguarded(recording: Recording, guards: Guards) -> str | None:
    """A tensor that was there before must have been found by the tracer, or nothing would notice its replacement."""
    known = {recording.buffers.get(tensor.untyped_storage()) for tensor in guards.tensors()}
    if set(recording.outer) - known - (recording.constants - recording.written):
        return "it uses a tensor that is kept where the engine cannot watch it"
    return None


def _drop_idle_guards(guards: Guards, recording: Recording, reads: HiddenReads) -> None:
    """The tracer finds more tensors than are used, and each guard costs time in every run."""
    buffers = {id(tensor): recording.buffers.get(tensor.untyped_storage()) for tensor in guards.tensors()}
    used = {key for key, buffer in buffers.items() if buffer or key in reads.given}
    # Nobody reshapes Adam's gradients and moments where they lie, and they are two thirds of an update's tensors.
    steps = [list(call.arguments.values()) for call in recording.calls if call.name.startswith("_fused_adam")]
    adams = {ref.buffer for ref in tensors_in([arguments[1:6] for arguments in steps])}
    guards.keep_tensors(used, {key for key in used if buffers[key] not in adams}, used if reads.has_backward else ())


def _agree(replayed: Arrays, expected: Arrays) -> bool:
    """Loosely: rounding can move a ReLU over its corner, and Adam makes whole steps of rounding."""
    for name, values in expected.items():
        scale = np.abs(values[np.isfinite(values)].astype(float)).max(initial=0.1)
        if not np.allclose(replayed[name], values, rtol=0, atol=0.01 * scale, equal_nan=True):
            return False
    return True
