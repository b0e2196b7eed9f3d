"""How each family of models spells tool calls. The reader and the grammar both follow these rows."""

from dataclasses import dataclass
from typing import Literal

DSML = "\uff5cDSML\uff5c"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Calls are `opener lead call (between call)* closer`, and a call is `head arguments tail`."""

    name: str
    opener: str
    """Empty if a call is a whole reply, known only by its head."""
    lead: str = ""
    heads: tuple[str, ...]
    """The usual one first. NAME stands for the tool's name."""
    arguments: Literal["json", "tagged", "dsml"] = "json"
    """One JSON object; or an element for each, with a bare value; or one that also says if it is a string."""
    tail: str
    between: str | None
    """None if a reply has at most one call."""
    closer: str = ""
    templated: bool = True
    """The model's chat template writes tools, calls and results. Otherwise `conversation.py` does."""

    def heads_of(self, tool: str) -> list[str]:
        return [head.replace("NAME", tool) for head in self.heads]


QWEN3 = Dialect(
    name="qwen3",
    opener="<tool_call>",
    heads=('\n{"name": "NAME", "arguments": ',),
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
QWEN35 = Dialect(
    name="qwen3.5",
    opener="<tool_call>",
    heads=("\n<function=NAME>\n",),
    arguments="tagged",
    tail="</function>\n</tool_call>",
    between="\n<tool_call>",
)
LLAMA3 = Dialect(
    name="llama3",
    opener="",
    heads=(
        '{"name": "NAME", "parameters": ',
        '{"type": "function", "name": "NAME", "parameters": ',
        '{"name":"NAME","parameters":',
    ),
    tail="}",
    between=None,
)
DEEPSEEK4 = Dialect(
    name="deepseek4",
    opener=f"<{DSML}tool_calls>",
    heads=(f'\n<{DSML}invoke name="NAME">\n',),
    arguments="dsml",
    tail=f"</{DSML}invoke>",
    between="",
    closer=f"\n</{DSML}tool_calls>",
)
SMOLLM2 = Dialect(
    name="smollm2",
    opener="<tool_call>",
    lead="[",
    heads=('{"name": "NAME", "arguments": ',),
    tail="}",
    between=", ",
    closer="]</tool_call>",
    templated=False,
)

PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
DSML_PARAMETER = f'<{DSML}parameter name="'
DSML_STRING, DSML_JSON = '" string="true">', '" string="false">'
DSML_END_PARAMETER = f"</{DSML}parameter>"
THINK = "<think>"
END_THINK = "</think>"

MARKUP = (THINK, END_THINK, "<tool_call>", "</tool_call>", DSML)
"""A reader must see these even where a vocabulary makes control tokens of them."""

PYTHON_TAG = "<|python_tag|>"
"""A control token that Llama 3 may put before a call."""


def detect_dialect(template: str) -> Dialect:
    """SmolLM2's is also for every model whose template knows no tools, or spells them in another way."""
    if DSML in template and "function_calls" not in template:  # the latter is V3.2's
        return DEEPSEEK4
    if "<function=" in template and PARAMETER in template and "<tool_call>" in template:
        return QWEN35
    if "<tool_call>" in template and "tool_calls" in template:
        return QWEN3
    if "<|start_header_id|>ipython" in template:
        return LLAMA3
    return SMOLLM2
