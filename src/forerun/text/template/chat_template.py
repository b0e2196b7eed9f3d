"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn, TypeAlias

from jinja2 import Template, TemplateSyntaxError

from forerun.contracts.errors import ModelError, PromptError
from forerun.text.template.fallbacks import other_forms
from forerun.text.template.sandbox import LimitError, Sandbox
from forerun.text.template.variables import TemplateVariables

Message: TypeAlias = Mapping[str, Any]
"""A `role` and its `content`, and whatever else the model's template reads, such as `tool_calls`."""

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_REPLY_ENDING = 1024


class _RefusalError(Exception):
    """The template itself objects to the conversation."""


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the keys' order and escapes no HTML."""
    if isinstance(value, Iterator):  # what filters such as `map` give
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _sandbox() -> Sandbox:
    return Sandbox({"tojson": _tojson}, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _one_line(problem: BaseException) -> str:
    return " ".join(str(problem).split())[:300] or type(problem).__name__


class ChatTemplate:
    """Turns messages into a prompt's text. `Tokenizer.encode_chat` also keeps their content from acting as
    control tokens, so use that for anything a model will read."""

    def __init__(self, source: str, name: str = "the model", tokens: Mapping[str, str] | None = None) -> None:
        """`tokens` has the text of `bos_token`, `eos_token` and the like."""
        self.source = source
        self.name = name
        self.tokens = dict(tokens or {})
        self._variables = TemplateVariables(source, self._render_sample)

    @property
    def shows_tools(self) -> bool:
        """Whether tools that are given reach the prompt."""
        return self._variables.tools_name is not None

    @property
    def has_thinking_switch(self) -> bool:
        """Whether `enable_thinking` changes the prompt."""
        return self._variables.switch_name is not None

    def reply_ending(self) -> str:
        """What the template writes after the text of a reply that ends the conversation."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "sample_reply"}]
        text = self._render_sample({"messages": chat, "add_generation_prompt": False}) or ""
        return text.partition("sample_reply")[2][:MAX_REPLY_ENDING]

    @cached_property
    def _compiled(self) -> Template:
        if len(self.source) > MAX_TEMPLATE_CHARACTERS:
            problem = f"it is longer than {MAX_TEMPLATE_CHARACTERS} characters"
        else:
            try:
                return _sandbox().build(self.source)
            except TemplateSyntaxError as error:
                problem = f"line {error.lineno}: {_one_line(error)}"
            except (RecursionError, SyntaxError, MemoryError):
                problem = "it is nested too deeply"
            except ValueError as error:
                problem = _one_line(error)
        raise ModelError(
            f"{self.name}: the chat template is not valid ({problem}); --raw-prompt works without it"
        )

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> str:
        """`variables` reach the template as they are, but `reasoning_effort` becomes a level that it takes.

        That, `enable_thinking` and `tools` also reach it under its own names for them.
        """
        template = self._compiled
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return self._run_in_some_form(template, variables)
        except _RefusalError as refusal:
            problem = f"refuses this conversation: {_one_line(refusal)}"
        except LimitError as limit:
            problem = f"was stopped: {limit}"
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"fails on this conversation: {_one_line(error)}"
        raise PromptError(f"{self.name}: the chat template {problem}")

    def _run_in_some_form(self, template: Template, variables: dict[str, Any]) -> str:
        """If no form of the conversation renders, the error is that of the one given."""
        try:
            return self._run(template, self._variables.translate(variables))
        except LimitError:
            raise
        except Exception:
            for messages, tools in other_forms(variables["messages"], variables["tools"]):
                try:
                    form = variables | {"messages": messages, "tools": tools}
                    return self._run(template, self._variables.translate(form))
                except LimitError:
                    raise
                except Exception:
                    continue
            raise

    def _run(self, template: Template, variables: Mapping[str, Any]) -> str:
        return _sandbox().run(template, {"documents": None, "tools": None, **self.tokens, **variables})

    def _render_sample(self, variables: Mapping[str, Any]) -> str | None:
        sample = {
            "messages": [{"role": "user", "content": "Hello"}],
            "add_generation_prompt": True,
            "strftime_now": datetime(2025, 1, 1).strftime,  # so that only the variables make a difference
        }
        try:
            return self._run(self._compiled, {**sample, **variables})
        except Exception:  # a template is a program, and can fail in any way
            return None
