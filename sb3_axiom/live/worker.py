"""The start of the learner's process. It is no child of ``multiprocessing``, and so never imports the user's script.

It reads pickled messages from its standard input, and answers on its standard output.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Queue
from typing import Any

import psutil


def _exit_after(wait: Callable[[], Any]) -> None:
    def run() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError, psutil.Error):
            wait()
        os._exit(0)

    threading.Thread(target=run, daemon=True).start()


def main(caller: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller answers Ctrl-C by leaving its block.
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the user's code prints must stay out of the messages.
    inbox: Queue[Any] = Queue(maxsize=500)

    def receive() -> None:
        while True:
            inbox.put(pickle.load(source))

    def send(*message: Any) -> None:
        sink.write(pickle.dumps(message, protocol=5))
        sink.flush()

    _exit_after(receive)
    _exit_after(lambda: psutil.Process(caller).wait())  # A child that the caller has forked may keep the pipe open.
    try:
        from sb3_axiom.live.serving import serve  # It takes seconds, in which the caller may die.

        serve(inbox, send)
    except Exception:
        with suppress(OSError):
            send("failed", traceback.format_exc())
    sys.stdout.flush()
    os._exit(0)
