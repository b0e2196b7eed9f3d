"""What control tokens mean, by their text. Files often leave this out, or get it wrong."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken

_BAR = "\uff5c"
"""The full-width bar in DeepSeek's markers."""

_BARRED = rf"<[|{_BAR}][^<>\s]{{1,64}}>|<[^<>\s]{{1,64}}\|>"
_LOOKS_LIKE_CONTROL = re.compile(rf"{_BARRED}|<[|{_BAR}].+[|{_BAR}]>")
_TEMPLATE_MARKER = re.compile(rf"{_BARRED}|<(?:start|end)_of_\w{{1,32}}>|</?s>|\[/?[A-Z_]{{4,32}}\]")
_BRACKETED = re.compile(r"<.+>|\[.+\]")

_STOPS = {
    "</s>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|observation|>",
    "<|return|>",
    "<|tool_response>",
    f"<{_BAR}end▁of▁sentence{_BAR}>",
}

_BOUNDARIES = {
    "<|end|>",
    "<|eom|>",
    "[/SYSTEM_PROMPT]",
    f"<{_BAR}Assistant{_BAR}>",
    f"<{_BAR}User{_BAR}>",
}
"""Where one message ends or the next begins, in chats that do not end each one with a stop token."""


class Infill(NamedTuple):
    """The markers of a prompt that asks for the text between a prefix and a suffix."""

    prefix: str
    suffix: str
    middle: str | None
    """None where the suffix comes first, and the model goes on from the prefix."""


_INFILLS = (
    Infill("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    Infill("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    Infill("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    Infill("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    Infill(f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),
    Infill("[PREFIX]", "[SUFFIX]", None),
)

INFILL_STOPS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>", "<|repo_name|>", "<reponame>")
"""A model that fills in the middle may go on to the next file instead of ending the text."""


def mark_controls(codec: tokenizers.Tokenizer, templates: Iterable[str], named: Mapping[str, str]) -> None:
    """Make control tokens of the markers that a file types as text.

    Those are added tokens that look like markers, and any token that a template uses as one.
    """
    added = {token.content: token for token in codec.get_added_tokens_decoder().values()}
    markers = {text for text in added if _LOOKS_LIKE_CONTROL.fullmatch(text)}
    markers.update(marker for source in templates for marker in _TEMPLATE_MARKER.findall(source))
    markers.update(filter(_BRACKETED.fullmatch, (named.get("bos_token", ""), named.get("eos_token", ""))))
    tokens = [
        added.get(text) or AddedToken(text, normalized=False)
        for text in sorted(markers)
        if codec.token_to_id(text) is not None
    ]
    if mistyped := [token for token in tokens if not token.special]:
        for token in mistyped:
            token.special = True
        codec.add_special_tokens(mistyped)


def stop_ids(controls: Mapping[str, int], stated: Collection[int]) -> frozenset[int]:
    """The ids that end a reply: those that the files state, and the usual ones by name."""
    stops = {*stated, *(controls[name] for name in _STOPS & controls.keys())}
    if (
        "<|observation|>" in controls and "<|user|>" in controls
    ):  # the model ends its turn by opening the next
        stops.add(controls["<|user|>"])
    if "<|return|>" in controls and "<|end|>" in controls:  # Harmony's <|end|> only closes a channel
        stops.remove(controls["<|end|>"])
    return frozenset(stops)


def boundary_ids(controls: Mapping[str, int]) -> frozenset[int]:
    return frozenset(controls[name] for name in _BOUNDARIES & controls.keys())


def find_infill(controls: Collection[str]) -> Infill | None:
    return next((each for each in _INFILLS if all(name in controls for name in each if name)), None)
