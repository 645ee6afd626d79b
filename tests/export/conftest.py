from tests.cli.conftest import refuse, succeed  # noqa: F401
