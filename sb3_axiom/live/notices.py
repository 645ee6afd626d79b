"""What goes wrong beside the loop. It must not stop that, so the user hears of it as a warning."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable

#: ``f(kind, message)``.
Tell = Callable[[str, str], None]
#: A problem that lasts is told again after so many seconds.
REMINDER = 600


class Notices:
    """Any thread may ``tell``. The warning comes from the user's own thread, at its next call."""

    def __init__(self) -> None:
        self.told: deque[str] = deque(maxlen=100)
        self._new: deque[str] = deque(maxlen=100)
        self._times: dict[str, float] = {}

    def tell(self, kind: str, message: str) -> None:
        if (now := time.monotonic()) - self._times.get(kind, -math.inf) > REMINDER:
            self._times[kind] = now
            self.told.append(message)
            self._new.append(message)

    def warn(self, stacklevel: int = 3) -> None:
        while self._new:
            warnings.warn(self._new.popleft(), RuntimeWarning, stacklevel=stacklevel)
