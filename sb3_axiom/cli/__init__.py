"""The ``sb3-axiom`` command.

Each command is a module here, with ``add_arguments(parser)`` and ``run(args)``, which returns an exit code or None.
The first line of its docstring is its help. It imports torch only inside ``run``, so that ``--help`` is quick.
"""

import argparse
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

from sb3_axiom import __version__

COMMANDS = [
    *("train", "evaluate", "export", "plot", "tune", "sweep", "record"),
    *("fit", "estimate", "compare", "info", "plugins"),
]
_ALIASES = {"evaluate": ["enjoy"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-axiom", description="Train, evaluate, tune and export Stable-Baselines3 agents.")
    parser.add_argument("--version", action="version", version=f"sb3-axiom {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, aliases=_ALIASES.get(name, []), help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
        command.set_defaults(command=module.run)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """argparse closes a list that may be empty at the first flag, so the logs that follow one are left over."""
    parser = build_parser()
    args, others = parser.parse_known_args(argv)
    if others and ("logs" not in args or any(word.startswith("-") for word in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if others:
        args.logs = [*args.logs, *others]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0, 1 after an error, 2 after a wrong flag, or 128 plus a signal."""
    try:
        args = _parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with _command_context():
            return args.command(args) or 0
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except Exception as error:
        if args.debug:
            raise
        print(f"sb3-axiom: error: {one_line(error)}", file=sys.stderr)
        return 1


def one_line(error: BaseException) -> str:
    """An error's message, with its type where it may be a fault in code and not a mistake in the input."""
    message = " ".join(str(error).split())
    if message and (isinstance(error, ValueError | OSError | ImportError) or type(error) is LookupError):
        return message
    return f"{type(error).__name__}: {message} (--debug shows where)"


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that files and workers are cleaned up as after Ctrl-C."""


def _terminate(*_: Any) -> NoReturn:
    raise Terminated


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    text = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # Gymnasium colours its warnings.
    print(f"sb3-axiom: warning: {text}", file=sys.stderr)


@contextmanager
def _command_context() -> Iterator[None]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or importing ONNX Runtime reports to its makers.
    # A config may name a class in the working folder, as it can under "python -m".
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
