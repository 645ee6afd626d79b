import pytest

from sb3_axiom.cli import main


@pytest.fixture
def succeed(capsys):
    """Runs the command, and returns what it printed."""

    def run(*argv):
        capsys.readouterr()
        assert main([*map(str, argv), "--debug"]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refuse(capsys):
    """Runs a command that must fail with one line, and returns that."""

    def run(*argv):
        capsys.readouterr()
        assert main(list(map(str, argv))) in (1, 2)
        (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("sb3-axiom: warning"))
        return line

    return run
