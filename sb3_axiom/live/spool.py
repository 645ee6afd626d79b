"""Writing from a thread, so that neither a disk nor a pipe holds the caller up."""

import threading
from collections import deque
from collections.abc import Callable


class Spool:
    """Hands what has been appended to ``write``, every so many seconds.

    Waking the thread for each item would have it compete with the caller for the GIL, just while that is acting.
    """

    def __init__(self, write: Callable[[list[bytes]], None], seconds: float) -> None:
        self._write, self._seconds, self._is_closed = write, seconds, threading.Event()
        self.items: deque[bytes] = deque()
        self._thread = threading.Thread(target=self._run, name="sb3-axiom live", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_closed.wait(self._seconds)
            if items := [self.items.popleft() for _ in range(len(self.items))]:
                self._write(items)

    def close(self) -> None:
        """Write what is left."""
        self._is_closed.set()
        self._thread.join()
