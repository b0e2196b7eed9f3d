import os
from pathlib import Path

import pytest

from forerun.text import Tokenizer
from tests.support.tiny import tiny_folder
from tests.support.vocabularies import gguf_keys, smollm_folder


@pytest.fixture(scope="session")
def peer_models():
    folder = Path(os.environ.get("FORERUN_PEER", "")).expanduser() / "src" / "models"
    if not os.environ.get("FORERUN_PEER") or not folder.is_dir():
        pytest.skip("FORERUN_PEER does not name a folder with llama.cpp's source in src/")
    return folder


@pytest.fixture
def folder(tmp_path):
    return tiny_folder("llama", tmp_path / "tiny")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tokenizer.from_folder(tiny_folder("llama", tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session", params=["folder", "gguf"])
def smollm(request):
    if request.param == "folder":
        return Tokenizer.from_folder(smollm_folder())
    return Tokenizer.from_gguf(gguf_keys(smollm_folder(), padding=64), "smollm.gguf")


@pytest.fixture(scope="session")
def reference():
    """transformers, running SmolLM2's tokenizer.json as it is written."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm_folder())
