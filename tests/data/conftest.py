import pytest

from sb3_axiom.data import Transitions


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Transitions.load({"path": str(tmp_path / "log.csv"), **options})

    return load
