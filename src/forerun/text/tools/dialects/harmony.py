"""gpt-oss's Harmony: each thought, text and call is a message, whose header has a channel and a recipient."""

from typing import Any

from forerun.text.tools.dialect import Answer, Dialect, Start, Thinking

_RESTART = "<|start|>assistant"
_ANALYSIS, _COMMENTARY, _FINAL = (f"<|channel|>{name}" for name in ("analysis", "commentary", "final"))
_STRAYS = ("", _COMMENTARY, _COMMENTARY + " to=assistant")  # the 20b sometimes begins a header twice
_BODIES = (" <|constrain|>json<|message|>", " json<|message|>", "<|message|>", " code<|message|>")


def _rename_thoughts(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message.pop("reasoning_content")


# The recipient comes after the channel, as the models write it, or before it, as the template does.
HARMONY = Dialect(
    name="harmony",
    marks=("<|channel|>", "<|message|>"),
    starts=tuple(Start("", channel + " to=functions.") for channel in (_COMMENTARY, _ANALYSIS, "")),
    heads=tuple(f"{channel}{body}~" for channel in ("", _COMMENTARY, _ANALYSIS) for body in _BODIES),
    between=(),
    ends=("",),
    thinking=Thinking(
        opens=tuple(f"{stray}{_ANALYSIS}<|message|>" for stray in _STRAYS),
        close="<|end|>",
    ),
    answer=Answer(
        opens=(
            *(f"{stray}{_FINAL}<|message|>" for stray in _STRAYS),
            *(_FINAL + body for body in _BODIES[:2]),
            _COMMENTARY + "<|message|>",
        ),
        close="<|end|>",
        restart=_RESTART,
    ),
    preamble_is_thought=True,
    adapt=_rename_thoughts,
)
