"""Gemma 4: `call:name{key:value}` with a token for quotes, and thoughts in a channel."""

from forerun.text.tools.dialect import Dialect, Notation, Start, Thinking

# The template would put the text that led to calls after their results, and end the turn there.
GEMMA4 = Dialect(
    name="gemma4",
    marks=("<|tool_call>call:",),
    starts=(Start("<|tool_call>", "call:"),),
    heads=("",),
    arguments=Notation(quote='<|"|>', comma=",~", colon=":~"),
    between=("<tool_call|>~<|tool_call>call:",),
    ends=("<tool_call|>",),
    thinking=Thinking(
        opens=("~<|channel>thought", "~<|channel>"), close="<channel|>", gap="\n", anywhere=True
    ),
    preamble_is_thought=True,
)
