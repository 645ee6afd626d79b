"""The folder of a run that survives: a checkpoint, the journal of the steps since, and the policy for serving."""

import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_axiom import registry
from sb3_axiom.files.folders import lock
from sb3_axiom.learner import files, saving
from sb3_axiom.learner.trial import fingerprint
from sb3_axiom.live import journal
from sb3_axiom.live.learner import Learner
from sb3_axiom.live.notices import Tell

#: However short ``save_every`` is, saving takes no more than this share of the learner's time.
MOST_SAVING = 0.5
#: The seconds that a resumed run has at the least for the journal's updates, which may have to be compiled.
LEAST_CATCHING_UP = 30


class Folder:
    """:param save_every: In seconds."""

    def __init__(self, path: Path, save_every: float, tell: Tell) -> None:
        self.path, self.save_every, self.tell = path, save_every, tell
        self.checkpoint, self.policy = path / "checkpoint.zip", path / "policy.onnx"
        self._due, self._saved = time.monotonic() + save_every, -1

    def lock(self) -> Any:
        """A context that holds it against a second run."""
        self.path.mkdir(parents=True, exist_ok=True)
        return lock(self.path, f"another agent is live in {self.path}; close it, or give this one its own folder")

    def stamp(self) -> Any:
        """It changes with each checkpoint."""
        return self.path, self.checkpoint.exists() and self.checkpoint.stat().st_mtime_ns

    def check(self, model: Any) -> None:
        """Refuse to replace what is no part of this run: another's files, or what the model has learned since."""
        header, own = files.read_header(self.checkpoint) if self.checkpoint.exists() else None, model._axiom.progress
        saved = (header or {}).get("state", {}).get("progress", {})
        if not saved.get("is_live"):
            if self.checkpoint.exists() or (self.policy.exists() and not journal.files_in(self.path)):
                raise ValueError(
                    f"{self.path} has a {self.checkpoint.name} or a {self.policy.name} that live() did not write, and would "
                    "replace; give it a folder of its own"
                )
        elif own.lifetime_steps > saved["lifetime_steps"] or model._n_updates > header["info"]["updates"]:  # type: ignore[index]
            raise ValueError(
                f"this model has learned more than the run in {self.path}, which would take its place. To go on with the "
                "model, give a new folder; to go on with the run, build the model as you did for that"
            )
        elif model._n_updates and (own.origin if own.is_live else fingerprint(model.policy)) != saved["origin"]:
            warnings.warn(
                f"the run in {self.path} began from other weights than this model's, and takes their place; to go on from "
                "this model, give a new folder",
                stacklevel=5,
            )

    def load(self, model: Any) -> None:
        if self.checkpoint.exists():
            try:
                saving.load_into(model, self.checkpoint, grows=False)
            except ValueError as error:
                raise ValueError(
                    f"the run in {self.path} cannot be resumed: {error}; build the model as it was, or give a new folder"
                ) from error

    def replay(self, learner: Learner) -> None:
        """Store the journal's steps that the checkpoint lacks. A learner that has started makes their updates again.

        Those took it no longer than the time between two checkpoints, and get no more now.
        """
        own_lanes, deadline = learner.n_lanes, time.monotonic() + max(self.save_every, LEAST_CATCHING_UP)
        for _, path in journal.files_in(self.path):
            for n_lanes, data in journal.read(path, learner.record, self.tell):
                learner.n_lanes = n_lanes
                learner.take(data)
                if learner.owed and time.monotonic() < deadline:
                    learner.update(learner.owed)
        learner.n_lanes, learner.owed = own_lanes, 0
        learner.cut()

    def save_if_due(self, model: Any) -> None:
        if (start := time.monotonic()) >= self._due and self._saved != model._axiom.progress.lifetime_steps:
            self.save(model)
            self.export(model)
            self._due = start + max(self.save_every, (time.monotonic() - start) / MOST_SAVING)

    def save(self, model: Any, is_journalling: bool = True) -> None:
        """Write the checkpoint, and remove the files of the journal that it replaces."""
        try:
            model.save_checkpoint(self.checkpoint)
        except OSError as error:
            return self.tell("checkpoint", f"{self.checkpoint} cannot be written ({error}), so the earlier one stays")
        self._saved, found = model._axiom.progress.lifetime_steps, journal.files_in(self.path)
        following = [first for first, _ in found[1:]] + [0] * (not is_journalling)
        for (_, path), first in zip(found, following, strict=False):
            if first <= self._saved + 1:
                with suppress(OSError):  # A later checkpoint tries again.
                    path.unlink()

    def export(self, model: Any) -> None:
        try:
            registry.exporter(self.policy)(model, self.policy)
        except Exception as error:  # A network that ONNX cannot hold may still learn.
            self.tell("policy", f"{self.policy} cannot be written ({error}), so any earlier one stays")
