"""A JSON object in `<tool_call>` tags for each call: Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3."""

from dataclasses import replace

from forerun.text.tools.dialect import Dialect, Start
from forerun.text.tools.dialects.json_calls import HEADS, NAMED

QWEN3 = Dialect(
    name="qwen3",
    marks=("<tool_call>", "tool_calls"),
    starts=(Start("<tool_call>", "\n" + NAMED),),
    heads=HEADS,
    between=("~}\n</tool_call>\n<tool_call>\n" + NAMED,),
    ends=("~}\n</tool_call>",),
)
SMOLLM3 = replace(QWEN3, name="smollm3", marks=("/no_think", "Reasoning Mode: "), spells_calls=True)
