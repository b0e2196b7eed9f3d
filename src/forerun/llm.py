"""The Python interface: a loaded model, and the ways to get replies from it."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.config.settings import Settings
from forerun.contracts.errors import CapacityError, ContextError, ModelError, PromptError
from forerun.contracts.policy import Policy
from forerun.contracts.progress import Progress
from forerun.generation.answer import Answer
from forerun.generation.arguments import query_from, with_prompt
from forerun.generation.chat import ChatModel
from forerun.generation.completion import Completion, Piece
from forerun.generation.embedding import EXAMPLE, EmbeddingModel, Input
from forerun.generation.query import Prompt
from forerun.loading.embedding import EmbeddingPlan
from forerun.loading.opening import open_plan
from forerun.loading.plan import LoadPlan
from forerun.models.source import embedding_only
from forerun.text import Tokenizer

__all__ = ["LLM", "Completion", "Stream", "load"]


def load(model: str | Path | None = None, *, progress: Progress | None = None, **settings: Any) -> "LLM":
    """Load a GGUF file, a safetensors folder or `owner/repo[:QUANT]`; by default, a small chat model.

    `settings` are the fields of `Settings`. Those not given come from `FORERUN_*` variables, `forerun.toml`
    and the defaults. `progress(label, done, total)` is called while downloading, compiling and repacking.
    """
    return LLM(open_plan(Settings.resolve({"model": model, **settings}), progress), progress)


class LLM:
    """Made by `load`. Its methods may be called from several threads, whose requests then share steps.

    `options` are the settings that may differ between requests, such as `temperature` and `max_tokens`, and
    `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`, `thinking_budget`, `logit_bias`,
    `suffix`, `prompt_logprobs` and `speculate`.
    """

    def __init__(self, plan: LoadPlan | EmbeddingPlan, progress: Progress | None = None) -> None:
        self._loaded = (
            ChatModel(plan, progress, shared=False)
            if isinstance(plan, LoadPlan)
            else EmbeddingModel(plan, progress)
        )
        self.name = self._loaded.name
        self.context = self._loaded.context
        """The most tokens that a prompt and its reply can have together, or that one input to `embed` can."""
        self.drafters = self._loaded.drafters if isinstance(self._loaded, ChatModel) else ()
        """The names of those that are loaded."""

    @property
    def _model(self) -> ChatModel:
        if not isinstance(self._loaded, ChatModel):
            raise embedding_only(self.name)
        return self._loaded

    @property
    def settings(self) -> Settings:
        return self._loaded.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._loaded.settings = settings

    @property
    def has_tokenizer(self) -> bool:
        """Without one, prompts must be token ids."""
        return self._loaded.has_tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """The reply to a user's message, a conversation or token ids."""
        answer = self._prepare(prompt, options)
        try:
            return answer.wait(options.get("response_format"))
        finally:
            answer.cancel()

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate`, without blocking the event loop. Cancelling the task cancels the request."""
        answer = await asyncio.to_thread(self._prepare, prompt, options)
        try:
            answer.start()
            await answer.await_chunk()
            return answer.wait(options.get("response_format"))
        finally:
            answer.cancel()

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """Replies to several prompts at once, in order. Each is what it would have been alone."""
        if isinstance(prompts, str):
            raise PromptError("generate_many takes a list of prompts; for just one, use generate")
        query, answers, completions = query_from(**options), [], []
        for number, prompt in enumerate(prompts):
            with _naming(number):
                answers.append(self._model.prepare(with_prompt(query, prompt)))
        try:
            for answer in answers:
                answer.start()
            for number, answer in enumerate(answers):
                with _naming(number):
                    completions.append(answer.wait(options.get("response_format")))
            return completions
        finally:
            for answer in reversed(answers):  # so that none starts in place of one that was cancelled
                answer.cancel()

    def stream(self, prompt: Prompt, **options: Any) -> "Stream":
        """Start a reply, and return its text in pieces as they come."""
        return Stream(self, self._prepare(prompt, options), options.get("response_format"))

    def embed(
        self, texts: str | Iterable[Input], *, truncate: bool = False, dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """With an embedding model, a row for each text or list of token ids; for one string, just its vector.

        An input that is longer than `context` raises ContextError, unless `truncate` keeps only its start.
        `dimensions` shortens the vectors.
        """
        if not isinstance(self._loaded, EmbeddingModel):
            raise ModelError(f"{self.name} writes text; to embed, load a model such as {EXAMPLE}")
        inputs = [texts] if isinstance(texts, str) else texts
        vectors = self._loaded.embed(inputs, truncate=truncate, dimensions=dimensions).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        """The `prompt_tokens` that `generate` would report. Far beyond the context, an estimate."""
        if isinstance(self._loaded, EmbeddingModel):
            return self._loaded.count(prompt)
        return self._model.count(with_prompt(query_from(**options), prompt))

    def configure(self, **options: Any) -> None:
        """Change the defaults for the requests that start from now on."""
        self._model.configure(**options)

    def policy(self, settings: Settings | None = None) -> Policy:
        """How a request with these settings speculates, with the backend's defaults filled in."""
        return self._model.policy(settings)

    def close(self) -> None:
        """Cancel the running requests, stop the threads and free the weights."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        return self._model.prepare(with_prompt(query_from(**options), prompt))


class Stream:
    """An iterator over a reply's text. Leaving a loop over it, closing it or dropping it cancels the rest."""

    def __init__(self, llm: LLM, answer: Answer, response_format: Any = None) -> None:
        self._llm = llm  # keeps the model open
        self._answer, self._response_format = answer, response_format
        self._read = 0
        self._completion: Completion | None = None
        self._cancel = weakref.finalize(self, answer.cancel)
        answer.start()

    def __next__(self) -> str:
        while True:
            self._answer.wait_for_chunk(self._read)
            if (piece := self._take()) is None:
                raise StopIteration
            if piece:
                return piece

    def __iter__(self) -> Iterator[str]:
        try:
            while (piece := next(self, None)) is not None:
                yield piece
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            while True:
                await self._answer.await_chunk(self._read)
                if (piece := self._take()) is None:
                    return
                if piece:
                    yield piece
        finally:
            self.close()

    def parts(self) -> Iterator[tuple[str, str]]:
        """The reply as `("reasoning", piece)` and `("text", piece)` pairs, without markup or tool calls."""
        for update in self._answer.updates():
            for delta in update.deltas:
                if delta.text and delta.part.kind != "call":
                    yield delta.part.kind, delta.text

    def result(self) -> Completion:
        """Wait for the end of the reply, and return all of it. After a cancellation, what there was."""
        if self._completion is None:
            self._completion = self._answer.wait(self._response_format)
        return self._completion

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> str | None:
        """The chunk that was waited for. None at the end, unless an error ended the reply."""
        if self._read == len(self._answer.chunks):
            self.result()
            return None
        text, _, source = self._answer.chunks[self._read]
        self._read += 1
        return Piece.of(text, source) if self._answer.job.policy.trace else text


class _PlacedContextError(ContextError):
    place = ""

    def __str__(self) -> str:
        return self.place + super().__str__()


@contextmanager
def _naming(number: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    place = f"prompts[{number}]: "
    try:
        yield
    except ContextError as error:
        placed = _PlacedContextError(error.tokens, error.context)
        placed.place = place
        raise placed from None
    except (PromptError, CapacityError) as error:
        error.args = (place + str(error),)
        raise
