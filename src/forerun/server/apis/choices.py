"""What OpenAI's `/v1/completions` and `/v1/chat/completions` share: a reply is a list of choices."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from forerun.engine import Logprob
from forerun.generation.chat import ChatModel, Query, Update
from forerun.server.apis.adapter import Adapter, event, new_id
from forerun.server.apis.fields import Fields, Format, ListOf, Sampled
from forerun.server.errors import RefusalError
from forerun.text.tools import Delta

MAX_CHOICES = 512
"""Prompts times `n`."""


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(Sampled):
    unsupported = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": ([], ["text"]),
        "audio": (),
        "web_search_options": (),
        # Other servers' ways to constrain a reply:
        "grammar": ("",),
        "json_schema": (),
        "structured_outputs": ({},),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    }

    n: int = Field(1, ge=1)
    best_of: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | ListOf[str] | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Choices(Adapter):
    """Choice `index` answers prompt `index // n`, with the request's seed plus `index % n`."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """Of a whole reply, and of a chunk."""

    def __init__(self, body: ChoicesBody, prompts: int = 1) -> None:
        super().__init__(body.model, body.stream)
        if body.best_of not in (1, body.n):
            raise RefusalError("best_of is not supported: leave it out", code="unsupported_parameter")
        if prompts * body.n > MAX_CHOICES:
            raise RefusalError(
                f"the prompts times n come to {prompts * body.n}, but the limit is {MAX_CHOICES}"
            )
        self._n = body.n
        self._id = new_id(self.prefix)
        self._with_usage = body.stream_options.include_usage

    def _for_each_prompt(self) -> list[Query]:
        return [self.query]

    def queries(self, model: ChatModel) -> list[Query]:
        seeds = self.query.options["seed"], model.settings.seed, secrets.randbits(32)
        seed = next(each for each in seeds if each is not None)
        return [
            replace(query, options={**query.options, "seed": (seed + copy) % 2**64})
            for query in self._for_each_prompt()
            for copy in range(self._n)
        ]

    @abstractmethod
    def _whole_choice(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, index: int, delta: Delta | None) -> dict[str, Any]: ...

    @abstractmethod
    def _describe(self, index: int, logprobs: Sequence[Logprob]) -> dict[str, Any]: ...

    def _choice(
        self, index: int, fields: dict[str, Any], logprobs: Sequence[Logprob] = (), ending: str | None = None
    ) -> dict[str, Any]:
        described = self._describe(index, logprobs) if logprobs else None
        return {"index": index, "logprobs": described, "finish_reason": ending, **fields}

    def _wrap(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": self.objects[self.streamed],
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _chunk(
        self, index: int, fields: dict[str, Any] | None = None, logprobs: Sequence[Logprob] = (), **more: Any
    ) -> dict[str, Any]:
        return self._wrap(self._choice(index, fields or self._delta(index, None), logprobs, **more))

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        done = [answer.result() for answer in self.answers]
        prompt, generated = (
            sum(each.prompt_tokens for each in done[:: self._n]),
            sum(len(each.tokens) for each in done),
        )
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.stats.cached_tokens for each in done[:: self._n])
            },
        }
        return {"usage": usage}

    def whole(self) -> dict[str, Any]:
        return self._wrap(*map(self._whole_choice, range(len(self.answers)))) | self._usage() | self.report()

    def _chunks(self, update: Update, index: int) -> Iterator[dict[str, Any]]:
        logprobs = update.logprobs
        for delta in update.deltas:
            yield self._chunk(index, self._delta(index, delta), logprobs)
            logprobs = []
        if logprobs:
            yield self._chunk(index, logprobs=logprobs)

    def progress(self, update: Update, index: int) -> Iterator[str]:
        yield from map(event, self._chunks(update, index))
        if self.answers[index].completion:
            last = all(answer.completion for answer in self.answers)
            yield event(
                self._chunk(index, ending=self.answers[index].ending) | (self.report() if last else {})
            )

    def closing(self) -> Iterator[str]:
        if self._with_usage:
            yield event(self._wrap() | self._usage())
        yield "data: [DONE]\n\n"

    def heartbeat(self) -> str:
        running = next(index for index, answer in enumerate(self.answers) if not answer.completion)
        return event(self._chunk(running))
