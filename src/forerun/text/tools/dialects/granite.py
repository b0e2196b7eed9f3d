"""Granite 3: a JSON list of calls after `<|tool_call|>`, and an answer in `<response>` after a thought."""

from forerun.text.tools.dialect import THINK, Answer, Dialect, Start, Thinking
from forerun.text.tools.dialects.json_calls import HEADS, LIST_BETWEEN, LIST_END, LIST_LEAD

GRANITE = Dialect(
    name="granite3",
    marks=("<|tool_call|>", "<|start_of_role|>"),
    starts=tuple(Start(opener, LIST_LEAD) for opener in ("<|tool_call|>", "<tool_call>", "")),
    heads=HEADS,
    between=(LIST_BETWEEN,),
    ends=(LIST_END,),
    thinking=Thinking(opens=THINK.opens, close=THINK.close),
    answer=Answer(opens=("~<response>~",), close="</response>"),
    spells_calls=True,
)
