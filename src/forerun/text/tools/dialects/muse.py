"""Muse-Glimmer: each thought, text and call is a message to a recipient, and a call is in ATEM elements."""

from forerun.text.tools.dialect import Answer, Dialect, Elements, Start, Thinking

_RESTART = "<|start|>assistant"
_END = "\n</atem:function_calls>"

MUSE = Dialect(
    name="muse",
    marks=("<atem:function_calls>",),
    starts=(Start("", " to="),),
    heads=('<|message|><atem:function_calls>\n<atem:invoke name="$name">',),
    arguments=Elements(
        key_open='<atem:parameter name="',
        key_close='">',
        value_close="</atem:parameter>",
        end="</atem:invoke>",
    ),
    between=(f"{_END}<|eom|>{_RESTART} to=",),
    ends=(_END,),
    thinking=Thinking(opens=(" to=self<|message|>",), close="<|eom|>"),
    answer=Answer(opens=(" to=user<|message|>", "<|message|>"), close="<|eom|>", restart=_RESTART),
)
