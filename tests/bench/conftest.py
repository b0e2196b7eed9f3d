import json

import pytest

from forerun.cli import _execute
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


@pytest.fixture
def bench(capsys):
    """Runs `forerun bench` in this process, which is quicker, and lets a test stand in for a part of it."""

    def run(*arguments, status=0):
        assert _execute(["bench", *map(str, arguments)]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if status == 1:
            return err.splitlines()[-1]
        return [*map(json.loads, out.splitlines())] if "--json" in arguments else out

    return run
