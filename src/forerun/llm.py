"""A loaded model, and the ways to get replies from it."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from queue import Empty
from typing import Any, Self

from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError
from forerun.contracts.policy import Policy
from forerun.contracts.progress import Progress
from forerun.generation.prompts import Prompt, Tools, encode_prompt
from forerun.generation.reply import WAKE_SECONDS, Completion, Reply
from forerun.generation.worker import Worker
from forerun.loading.drafting import choose_drafters
from forerun.loading.plan import LoadPlan
from forerun.text import Tokenizer

__all__ = ["LLM", "Completion", "Stream", "load"]


def load(model: str | Path | None = None, *, progress: Progress | None = None, **settings: Any) -> "LLM":
    """Load a GGUF file, a safetensors folder or `owner/repo[:QUANT]`; by default, a small chat model.

    `settings` are the fields of `Settings`. Those not given come from `FORERUN_*` variables, `forerun.toml`
    and the defaults. `progress(label, done, total)` is called while downloading, compiling and repacking.
    """
    return LLM(LoadPlan(Settings.resolve({"model": model, **settings}), progress), progress)


class LLM:
    """Made by `load`. Its methods may be called from several threads, whose requests then share steps.

    `options` are the settings that may differ between requests, such as `temperature` and `max_tokens`.
    `tools` are JSON schemas for the chat template, and `speculate=False` turns drafting off for a request.
    """

    def __init__(self, plan: LoadPlan, progress: Progress | None = None) -> None:
        self.name: str = plan.source.name
        self.settings = plan.settings
        self.context = plan.context
        """The most tokens that a prompt and its reply can have together."""
        self._source = plan.source
        self._tokenizer = plan.source.tokenizer if plan.source.has_tokenizer else None
        self.drafters = plan.drafters
        """The names of those that are loaded."""
        loaded = plan.load(progress)
        self._backend_name = loaded.backend.name
        self._pool = loaded.engine.runner.pool
        self._worker = Worker(loaded)
        self._close = weakref.finalize(self, self._worker.close)

    @property
    def has_tokenizer(self) -> bool:
        """Without one, prompts must be token ids."""
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer

    def generate(
        self, prompt: Prompt, *, tools: Tools | None = None, speculate: bool = True, **options: Any
    ) -> Completion:
        """The reply to a user's message, a conversation or token ids."""
        return self.generate_many([prompt], tools=tools, speculate=speculate, **options)[0]

    def generate_many(
        self, prompts: Iterable[Prompt], *, tools: Tools | None = None, speculate: bool = True, **options: Any
    ) -> list[Completion]:
        """Replies to several prompts at once, in order. Each is what it would have been alone."""
        if isinstance(prompts, str):
            raise PromptError("generate_many takes a list of prompts; for just one, use generate")
        settings = self.settings.for_request(options)
        replies = [self._prepare(prompt, settings, tools, speculate) for prompt in prompts]
        try:
            for reply in replies:
                self._worker.start(reply)
            return [reply.result() for reply in replies]
        except BaseException:
            for reply in replies:
                self._worker.cancel(reply)
            raise

    def stream(
        self, prompt: Prompt, *, tools: Tools | None = None, speculate: bool = True, **options: Any
    ) -> "Stream":
        """Start a reply, and return its text in pieces as they come."""
        return Stream(self, self._prepare(prompt, self.settings.for_request(options), tools, speculate))

    def configure(self, **options: Any) -> None:
        """Change the defaults for the requests that start from now on."""
        settings = self.settings.for_request(options)
        self.policy(settings)
        self.settings = settings

    def policy(self, settings: Settings | None = None) -> Policy:
        """How a request with these settings speculates, with the backend's defaults filled in."""
        settings = settings or self.settings
        return settings.policy(self._backend_name, choose_drafters(settings, self.drafters))

    def close(self) -> None:
        """Cancel the running requests, stop the threads and free the weights."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, settings: Settings, tools: Tools | None, speculate: bool) -> Reply:
        ids = encode_prompt(self._source, prompt, settings, self.context, tools)
        policy = self.policy(settings if speculate else replace(settings, draft=("none",)))
        return Reply(ids, settings, self._tokenizer, settings.raw_prompt, policy)


class Stream:
    """An iterator over a reply's text. Leaving a loop over it, closing it or dropping it cancels the rest."""

    def __init__(self, llm: LLM, reply: Reply) -> None:
        self._llm = llm  # keeps the model open
        self._reply = reply
        self._ended = False
        self._cancel = weakref.finalize(self, llm._worker.cancel, reply)
        llm._worker.start(reply)

    def __next__(self) -> str:
        while not self._ended:
            try:
                piece = self._reply.pieces.get(timeout=WAKE_SECONDS)
            except Empty:
                continue
            if piece is not None:
                return piece
            self._ended = True
        self._reply.result()  # raises the engine's error, if that is what ended the reply
        raise StopIteration

    def __iter__(self) -> Iterator[str]:
        try:
            while (piece := next(self, None)) is not None:
                yield piece
        finally:
            self.close()

    def result(self) -> Completion:
        """Wait for the end of the reply, and return all of it. After a cancellation, what there was."""
        return self._reply.result()

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
