"""``train``, ended with no warning at a moment that is counted and not timed.

The arguments are a file's name, ``n``, ``m`` and then the flags: it ends ``m`` calls and returns after it has begun to
write that file for the ``n``-th time.
"""

import itertools
import os
import sys

from sb3_axiom.cli import main


def end_after(name, n_writes, n_events):
    writes, events = itertools.count(1), itertools.count(1)

    def on_event(*_):
        if next(events) == n_events:
            os._exit(9)  # As kill -9: nothing is flushed or cleaned up.

    def on_audit(event, args):
        if event == "open" and f".{name}." in str(args[0]) and next(writes) == n_writes:
            sys.setprofile(on_event)

    sys.addaudithook(on_audit)


if __name__ == "__main__":
    end_after(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    main(["train", *sys.argv[4:]])
