import pytest

from tests.support.hybrid import hybrid_folder
from tests.support.tiny import tiny_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its window is 24 tokens."""
    return tiny_folder("mistral", tmp_path_factory.mktemp("bench") / "tiny")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return hybrid_folder(tmp_path_factory.mktemp("bench") / "hybrid", mtp=True)


@pytest.fixture(scope="session")
def model(folder):
    return "-m", folder, "--backend", "reference"
