import pytest

from tests.support.hub import imitation_hub
from tests.support.tiny import tiny_folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "ours"))
    with imitation_hub(tmp_path, monkeypatch) as server:
        server.publish(tiny_folder("llama", tmp_path / "published"))
        yield server
