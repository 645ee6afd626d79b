"""Jobs for worker processes, in a module that is quick to import."""

import signal
import sys
import time
from functools import partial
from pathlib import Path

from sb3_axiom.zoo.search.workers import run_jobs


def save_when_stopped(folder, role):
    """The saver runs until SIGTERM, and then saves. The watcher ends once the saver is ready for that."""
    stopped = []
    if role == "saver":
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        (folder / "ready").touch()
    while not (stopped if role == "saver" else (folder / "ready").exists()):
        time.sleep(0.01)
    if stopped:
        (folder / "saved").touch()


if __name__ == "__main__":
    for role, _ in run_jobs(partial(save_when_stopped, Path(sys.argv[1])), ["watcher", "saver"], n_jobs=2):
        print(role, flush=True)
