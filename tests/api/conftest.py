import pytest

import forerun
from tests.support.tiny import tiny_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("api") / "tiny")


@pytest.fixture(scope="module")
def llm(folder):
    with forerun.load(folder, max_tokens=24, ignore_eos=True, seed=1) as llm:
        yield llm
