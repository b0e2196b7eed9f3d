"""OpenAI's `/v1/completions`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pydantic import StrictInt

from forerun.engine import Logprob
from forerun.generation.chat import Query, Update
from forerun.server.apis.adapter import describe_logprob
from forerun.server.apis.choices import Choices, ChoicesBody
from forerun.server.apis.fields import ListOf
from forerun.text.tools import Delta

Texts: TypeAlias = str | ListOf[StrictInt] | ListOf[str] | ListOf[ListOf[StrictInt]]
"""One text or several, each as a string or as token ids."""


def listed(texts: Texts) -> list[Any]:
    several = isinstance(texts, list) and texts and not isinstance(texts[0], int)
    return list(texts) if several else [texts]


class Body(ChoicesBody):
    prompt: Texts
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None


class Completions(Choices):
    prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def __init__(self, fields: dict[str, Any]) -> None:
        body = Body.model_validate(fields)
        self._prompts, self._echo = listed(body.prompt), body.echo
        super().__init__(body, len(self._prompts))
        self.query = body.query(
            prompt=self._prompts[0],
            suffix=body.suffix or None,
            prompt_logprobs=body.echo and body.logprobs is not None,
            schema=body.response_format.wanted(),
            options=body.options(body.limit, body.stop, logprobs=body.logprobs),
        )
        self._described: Counter[int] = Counter()  # by choice, the characters that have had logprobs
        self._echoed: set[int] = set()

    def _for_each_prompt(self) -> list[Query]:
        return [replace(self.query, prompt=prompt) for prompt in self._prompts]

    def _echoed_text(self, index: int) -> str:
        prompt = self._prompts[index // self._n]
        return prompt if isinstance(prompt, str) else self.answers[index].tokenizer.decode(prompt)

    def _prompt_logprobs(self, index: int) -> list[Logprob]:
        """Nothing predicts the first token: `_describe` gives it null."""
        answer = self.answers[index]
        first = Logprob(answer.prompt_ids[0], 0.0, ())
        return [first, *answer.prompt_logprobs] if self.query.prompt_logprobs else []

    def _whole_choice(self, index: int) -> dict[str, Any]:
        answer = self.answers[index]
        text = (self._echoed_text(index) if self._echo else "") + answer.text()
        logprobs = [*self._prompt_logprobs(index), *(answer.result().logprobs or ())]
        return self._choice(index, {"text": text}, logprobs, answer.ending)

    def _chunks(self, update: Update, index: int) -> Iterator[dict[str, Any]]:
        begun = update.deltas or update.logprobs or self.answers[index].completion
        if self._echo and begun and index not in self._echoed:
            self._echoed.add(index)
            yield self._chunk(index, {"text": self._echoed_text(index)}, self._prompt_logprobs(index))
        yield from super()._chunks(update, index)

    def _delta(self, index: int, delta: Delta | None) -> dict[str, Any]:
        return {"text": delta.text if delta else ""}

    def _describe(self, index: int, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        prompt = self._prompts[index // self._n]
        start = len(prompt) if isinstance(prompt, str) and not self._echo else 0
        from_first = self._echo and index not in self._described
        entries = [describe_logprob(self.answer.tokenizer, each) for each in logprobs]
        offsets = []
        for entry in entries:
            offsets.append(start + self._described[index])
            self._described[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # first bytes
        columns = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_by_spelling(entry["top_logprobs"]) for entry in entries],
            "text_offset": offsets,
        }
        if from_first:
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        return columns


def _by_spelling(top: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Of tokens that are spelled alike, the likeliest."""
    logprobs: dict[str, float] = {}
    for each in top:
        logprobs.setdefault(each["token"], each["logprob"])
    return logprobs
