import socket
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.chats import chat_folder, chat_model
from tests.support.scripted import Scripted
from tests.support.serving import served_here
from tests.support.system import WINDOWS


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return chat_folder("qwen3", tmp_path_factory.mktemp("server") / "tiny", max_position_embeddings=65536)


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """A server for each dialect, started on first use, with the official clients and a script."""
    with ExitStack() as stack:
        if WINDOWS:  # Anthropic's client sets these options if they exist, and Wine 8 refuses them
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for option in "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_KEEPIDLE":
                patch.delattr(socket, option, raising=False)

        @cache
        def start(dialect):
            model = stack.enter_context(chat_model(chat_folder(dialect, tmp_path_factory.mktemp("tiny"))))
            http = stack.enter_context(served_here(model))
            url, options = str(http.base_url), {"api_key": "any", "max_retries": 0}
            return SimpleNamespace(
                model=model,
                script=Scripted(model),
                http=http,
                openai=stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options)),
                anthropic=stack.enter_context(anthropic.Anthropic(base_url=url, **options)),
            )

        def clean(dialect):
            start(dialect).script.lines.clear()
            return start(dialect)

        yield clean


@pytest.fixture
def server(serving):
    return serving("qwen3")
