import pytest

import forerun
from tests.support.tiny import tiny_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("cli") / "tiny", max_position_embeddings=32768)


@pytest.fixture(scope="session")
def model(folder):
    """The flags for the tiny model, on the backend that starts soonest."""
    return "-m", folder, "--backend", "reference"


@pytest.fixture(scope="module")
def llm(folder):
    """The same model in this process, to say what the command should print."""
    with forerun.load(folder, backend="reference") as llm:
        yield llm
