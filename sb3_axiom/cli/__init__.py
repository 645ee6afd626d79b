"""The ``sb3-axiom`` command.

Each command is a module here, with ``add_arguments(parser)`` and ``run(args)``, which returns an exit code or None.
The first line of its docstring is its help. It imports torch only inside ``run``, so that ``--help`` is quick.
"""

import argparse
import errno
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any, NoReturn, TextIO

from sb3_axiom import __version__
from sb3_axiom.zoo.messages import one_line, show_warning

COMMANDS = [
    *("train", "evaluate", "diagnose", "export", "plot", "tune", "sweep", "record"),
    *("fit", "estimate", "compare", "info", "plugins"),
]
_ALIASES = {"evaluate": ["enjoy"]}
_IMPORT_NOTHING = ("fit", "info", "plot", "plugins")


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
    stdout: Any = _Output(sys.stdout)
    stderr: Any = _Output(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings(), ExitStack() as cleanup:
        warnings.showwarning = show_warning
        cleanup.callback(stdout.flush)
        if threading.current_thread() is threading.main_thread():
            cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate) or signal.SIG_DFL)
        try:
            args = _parse(argv)
        except SystemExit as stop:
            return int(stop.code or 0)
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    # A config or a flag may name a module in the working folder, as under "python -m". These commands take none.
    if args.command.__module__.rpartition(".")[2] not in _IMPORT_NOTHING and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return args.command(args) or 0
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except Exception as error:
        if args.debug:
            raise
        print(f"sb3-axiom: error: {one_line(error, '--debug shows where')}", file=sys.stderr)
        return 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that files and workers are cleaned up as after Ctrl-C."""


def _terminate(*_: Any) -> NoReturn:
    raise Terminated


class _Output:
    """A standard stream on which printing cannot fail, so that a command keeps its work and its exit code.

    What its encoding lacks is escaped. Once its reader has gone, as ``head`` does, the rest is dropped.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._try(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., Any], *text: str) -> None:
        try:
            method(*text)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # The latter is Windows' word for it.
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
