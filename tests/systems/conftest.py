import pytest

from tests.support import CHECKOUT
from tests.systems.file_systems import forget_mounts


@pytest.fixture(autouse=True)
def _models_for_child_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))


@pytest.fixture
def share(tmp_path):
    """The folder "share", for a model to be mounted at."""
    yield str(tmp_path / "share")
    forget_mounts()
