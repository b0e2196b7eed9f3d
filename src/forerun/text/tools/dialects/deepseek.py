"""DeepSeek: JSON between special tokens up to V3.1, and DSML elements from V3.2 on."""

from dataclasses import replace

from forerun.text.tools.dialect import Dialect, Elements, Start

DSML = "\uff5cDSML\uff5c"

_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
# The models distilled from R1 have no token for the opener, and misspell it.
_OPENERS = ("~" + _CALLS, _CALLS.replace("▁", "_"), _CALLS.replace("▁", "\\_"), _CALLS.replace("▁", " "))
_FUNCTION = f"{_CALL}function{_SEPARATOR}"

DEEPSEEK_R1 = Dialect(
    name="deepseek-r1",
    marks=(_CALLS, "```json"),
    starts=tuple(Start(opener, "~" + _FUNCTION) for opener in _OPENERS),
    heads=("\n```json\n",),
    between=(f"\n```~{_END_CALL}\n{_FUNCTION}",),
    ends=(f"\n```~{_END_CALL}~{_END_CALLS}",),
    spells_calls=True,
)
DEEPSEEK31 = Dialect(
    name="deepseek3.1",
    marks=(_CALLS,),
    starts=(Start(_CALLS, "~" + _CALL),),
    heads=(_SEPARATOR + "~",),
    between=(f"~{_END_CALL}~{_CALL}",),
    ends=(f"~{_END_CALL}~{_END_CALLS}",),
    spells_calls=True,
)

_INVOKE = f'\n<{DSML}invoke name="'

DEEPSEEK4 = Dialect(
    name="deepseek4",
    marks=(DSML,),
    starts=(Start(f"<{DSML}tool_calls>", _INVOKE),),
    heads=('">',),
    arguments=Elements(
        key_open=f'<{DSML}parameter name="',
        key_close='" string="true">',
        json_key_close='" string="false">',
        value_close=f"</{DSML}parameter>",
        end=f"</{DSML}invoke>",
    ),
    between=(_INVOKE,),
    ends=(f"\n</{DSML}tool_calls>",),
)
DEEPSEEK32 = replace(
    DEEPSEEK4,
    name="deepseek3.2",
    marks=(DSML, "function_calls"),
    starts=(Start(f"<{DSML}function_calls>", _INVOKE),),
    ends=(f"\n</{DSML}function_calls>",),
)
