"""The fields that the APIs' requests share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from forerun.config.settings import ROWS, is_fixed_at_load, setting_named
from forerun.generation.chat import Query
from forerun.server.errors import RefusalError

T = TypeVar("T")
ListOf: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
"""An error for each of a million wrong items would take gigabytes."""

LEFT_OUT = "[left out: this model reads only text]"
UNREADABLE_SUMMARY = "[left out: an encrypted summary of earlier turns]"


class Fields(BaseModel):
    """Unknown fields are ignored, and null is the same as absent."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the answer, each with the values that would not."""

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise RefusalError(f"{name} is not supported: leave it out", code="unsupported_parameter")
        return {name: value for name, value in fields.items() if value is not None}


class Spoken(Fields):
    """A message. A user's that has no `content` key is a misspelling, not an empty question."""

    @model_validator(mode="wrap")
    @classmethod
    def _has_content(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        message = validate(fields)
        users = getattr(message, "type", "message") == "message" and getattr(message, "role", "") == "user"
        if users and isinstance(fields, dict) and "content" not in fields:
            keys = ", ".join(fields) or "none"
            raise RefusalError(f"a user's message has no content (its keys: {keys:.200})")
        return message


class Content(Fields):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _unwrapped(cls, fields: Any) -> Any:
        """Anthropic's documents and search results hold their text further down."""
        if isinstance(fields, dict) and fields.get("type") == "tool_reference":
            return {"text": f"The tool {fields.get('tool_name')} is available."}
        if not isinstance(fields, dict) or fields.get("type") not in ("document", "search_result"):
            return fields
        source = fields.get("source")
        holder = source if isinstance(source, dict) else fields
        inner = holder.get("data") if holder.get("type") == "text" else holder.get("content")
        if not isinstance(inner, str | list):  # a PDF
            return fields
        body = text_of(inner if isinstance(inner, str) else [*map(Content.model_validate, inner)])
        parts = fields.get("title"), source, fields.get("context"), body
        return {**fields, "text": "\n\n".join(part for part in parts if part and isinstance(part, str))}


def text_of(content: str | Sequence[Content], from_tool: bool = False) -> str:
    """A picture from a tool becomes a note, since a refusal would end the conversation for good."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        text = part.text if part.text is not None else part.refusal
        if text is None and not from_tool:
            raise RefusalError(
                f"content of type {part.type!r:.60} has no text, and this model reads only text"
            )
        texts.append(LEFT_OUT if text is None else text)
    return "\n\n".join(filter(None, texts))


class Format(Fields):
    """A request for JSON, in any of the APIs."""

    type: str = ""
    json_schema: dict[str, Any] | None = None
    stated: Any = None

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, fields: Any) -> Any:
        return {**fields, "stated": fields.get("schema")} if isinstance(fields, dict) else fields

    def wanted(self) -> Any:
        schema = (self.json_schema or {}).get("schema", self.stated)
        if self.type == "text" or (not self.type and self.json_schema is None and schema is None):
            return None
        if self.type == "json_object":
            return {"type": "object"} if schema is None else schema
        if self.type not in ("json_schema", ""):
            raise RefusalError(f"the format must be text, json_object or json_schema, not {self.type!r:.60}")
        if not isinstance(schema, dict):
            raise RefusalError("the format json_schema needs a schema, as an object")
        return schema


class Sampled(Fields):
    """The fields that every API takes, whether or not its own definition has them."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    speculation: dict[str, Any] = {}
    logit_bias: ListOf[tuple[int, float]] = []
    thinking_budget: NonNegativeInt | None = Field(
        default=None,
        validation_alias=AliasChoices("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
    )
    """The other two are llama.cpp's and vLLM's spellings."""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_pairs(cls, biases: Any) -> Any:
        return list(biases.items()) if isinstance(biases, dict) else biases

    @field_validator("thinking_budget", mode="before")
    @classmethod
    def _unlimited(cls, budget: Any) -> Any:
        return None if budget == -1 else budget

    def query(self, effort: str | None = None, **fields: Any) -> Query:
        """A query with these `fields`, and with what every API says alike."""
        variables = {"reasoning_effort": effort} if effort else {}
        shared: dict[str, Any] = {
            "variables": variables | self.chat_template_kwargs,
            "logit_bias": dict(self.logit_bias),
            "thinking_budget": self.thinking_budget,
        }
        return Query(**shared | fields)

    def options(
        self, limit: int | None, stop: str | Sequence[str] | None = None, **more: Any
    ) -> dict[str, Any]:
        """As settings. -1 is how clients of other servers say "no limit", "no top-k" and "any seed"."""
        for key in self.speculation:
            name = setting_named(key)
            if name is None or ROWS[name].group != "Speculation":
                raise RefusalError(f"speculation.{key:.60} is not a setting of speculation")
            if is_fixed_at_load(name) and self.speculation[key] is not None:
                raise RefusalError(f"speculation.{key:.60} cannot change while the server runs")
        same = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "ignore_eos")
        return {
            **{name: getattr(self, name) for name in same},
            "repeat_penalty": self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "max_tokens": None if limit is None or limit == -1 else min(limit, 2**31 - 1),
            "stop": [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each] or None,
            **more,
            **self.speculation,
        }


def thinks(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")
