"""Scripts for conversations: tokens that are given, and spans that the target fills in."""

import random
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError, PromptError
from forerun.text import Tokenizer


class Span(NamedTuple):
    """Ends with the turn, at `most` tokens, or from `least` on at a token that matches `until`."""

    least: int
    most: int
    until: bytes


SPANS = {
    "reply": Span(0, 400, rb"(?!)"),
    "rest": Span(70, 140, rb"[.?!]$"),
    "question": Span(0, 120, rb"\?"),
    "sentence": Span(3, 50, rb"[.?!]$|\n"),
    "line": Span(0, 40, rb"\n"),
    "passage": Span(110, 260, rb"[.?!]$"),
    "code": Span(0, 280, rb"``"),
    "docstring": Span(0, 160, rb'"""'),
}

# In a program, an entry from 0 up is a token, and span `i` is `-1 - i`. A token follows every span.
ORDERS = {name: -1 - index for index, name in enumerate(SPANS)}
REPLY, END = ORDERS["reply"], np.iinfo(np.int64).max

OWN_SHARE = 0.4  # of the scripts start from the user's material, if there is any
RECORDED_SHARE = 0.8  # likewise, with recorded conversations; the rest keep what the drafter knew
USUAL_MODE_SHARE = 0.7  # of the scripts think or not as the template does by default
SYSTEM_SHARE = 0.08
FOLLOW_UP_SHARE = 0.2
EXCERPT_CHARACTERS = 1200

_SPAN = re.compile(f"<({'|'.join(SPANS)})>")
_BLANK = re.compile(r"\{([a-z]+)\}")


class Material(NamedTuple):
    """What the user adds: prompts to use as they are, and texts to take excerpts from."""

    prompts: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()


class Turns(NamedTuple):
    """What the chat template puts around the messages, with thinking either on or off."""

    opening: tuple[int, ...]
    """Up to the user's first words, with the default system prompt."""
    to_reply: tuple[int, ...]
    """From the user's last words to a reply's first."""
    to_user: tuple[int, ...]
    """Starts with the token that closes a reply."""
    around_system: tuple[tuple[int, ...], ...]
    """Before a system prompt, and from there to the user's first words. Empty if the template takes none."""


class Scripts(NamedTuple):
    program: NDArray[np.int64]
    """The scripts, each ending with END. One more END follows the last."""
    starts: NDArray[np.int64]
    breaks: NDArray[np.bool_]
    """`[spans, vocabulary]`: whether a token matches the span's `until`."""
    stops: NDArray[np.bool_]
    """`[vocabulary]`: whether a token ends the turn."""
    newlines: NDArray[np.bool_]
    """`[vocabulary]`: whether a token starts with a line break."""


def read_turns(tokenizer: Tokenizer) -> list[Turns]:
    """As the template has them by default; and then the other way, if it can turn thinking on or off."""
    template, mark = tokenizer.chat_template, "\u2063message\u2063"
    if template is None:
        raise ModelError(f"{tokenizer.name} has no chat template, so it cannot write its own conversations")

    def around(*roles: str, **variables: bool) -> list[tuple[int, ...]]:
        messages = [{"role": role, "content": mark} for role in roles]
        parts = template.render(messages, add_generation_prompt=True, tools=None, **variables).split(mark)
        if len(parts) != len(roles) + 1 or not all(parts):
            raise PromptError(
                f"{tokenizer.name}: the chat template does not set each message between markers"
            )
        return [tuple(tokenizer.encode(part, bos=False)) for part in parts]

    def turns(**variables: bool) -> Turns:
        try:
            around_system = tuple(around("system", "user", **variables)[:2])
        except PromptError:
            around_system = ()
        opening, to_reply = around("user", **variables)
        return Turns(opening, to_reply, around("user", "assistant", "user", **variables)[2], around_system)

    return [*dict.fromkeys([turns(), turns(enable_thinking=True), turns(enable_thinking=False)])]


def own_openings(tokenizer: Tokenizer, material: Material, room: int) -> tuple[list[list[int]], int]:
    """The user's material as whole prompts, and how many were left out for being over `room` tokens."""
    tasks = ["Explain this.", "Summarize this.", "Improve this, and show all of it.", "Continue this."]
    prompts = list(material.prompts)
    for text in material.texts:
        size = min(EXCERPT_CHARACTERS, room * 3 // 4)  # fits even at a token a character
        for excerpt in re.findall(rf"(?s).{{1,{size}}}(?:\n|\Z)|.{{{size}}}", text):
            if excerpt.strip():
                prompts.append(f"{excerpt.strip(chr(10))}\n\n{tasks[len(prompts) % len(tasks)]}")
    encoded = (tokenizer.encode_chat([{"role": "user", "content": prompt}]) for prompt in prompts)
    kept = [ids for ids in encoded if len(ids) <= room]
    return kept, len(prompts) - len(kept)


def make_scripts(
    tokenizer: Tokenizer,
    vocab_size: int,
    own: Sequence[list[int]],
    count: int,
    seed: int,
    recorded: Sequence[list[int]] = (),
) -> Scripts:
    """`own` and `recorded` are whole prompts, which may have spans."""
    rng, modes = random.Random(seed), read_turns(tokenizer)
    openers = tomllib.loads(files("forerun.train").joinpath("openers.toml").read_text("utf-8"))
    families = list(openers["families"].values())
    pieces = [tokenizer.piece(token) for token in range(vocab_size)]
    lists = openers["lists"] | {
        "word": [piece[1:].decode() for piece in pieces if re.fullmatch(rb" [A-Za-z]{4,}", piece)]
        or ["word"],
        "number": [str(number) for number in (*range(2, 13), *range(2, 51), *range(10, 301, 10))],
    }

    def fill(text: str) -> str:
        return _BLANK.sub(lambda blank: fill(rng.choice(lists[blank[1]])), text)

    @cache
    def encode(text: str) -> list[int]:
        """As in the middle of a text, where SentencePiece adds no space."""
        lead, ids = tokenizer.encode("0", bos=False), tokenizer.encode("0" + text, bos=False)
        return ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode(text, bos=False)

    def message(choices: list[str]) -> list[int]:
        parts = enumerate(_SPAN.split(fill(rng.choice(choices))))
        return [entry for index, part in parts for entry in ([ORDERS[part]] if index % 2 else encode(part))]

    def opening(turns: Turns) -> Sequence[int]:
        """Mostly the template's own, however long: without its system prompt, SmolLM3 does not think."""
        if turns.around_system and rng.random() < SYSTEM_SHARE:
            return [*turns.around_system[0], *message(openers["systems"]), *turns.around_system[1]]
        return turns.opening

    program: list[int] = []
    starts = []
    for family in rng.choices(families, [family["weight"] for family in families], k=count):
        starts.append(len(program))
        turns = modes[0] if rng.random() < USUAL_MODE_SHARE else rng.choice(modes[1:] or modes)
        if recorded and rng.random() < RECORDED_SHARE:
            program += [*rng.choice(recorded), REPLY, turns.to_user[0], END]
            continue
        if own and rng.random() < OWN_SHARE:
            program += rng.choice(own)
        else:
            program += [*opening(turns), *message(family["openers"]), *turns.to_reply]
        while rng.random() < FOLLOW_UP_SHARE:
            program += [REPLY, *turns.to_user, *message(openers["follow_ups"]), *turns.to_reply]
        program += [REPLY, turns.to_user[0], END]

    patterns = [re.compile(span.until) for span in SPANS.values()]
    return Scripts(
        np.array([*program, END]),
        np.array(starts),
        np.array([[pattern.search(piece) is not None for piece in pieces] for pattern in patterns]),
        np.isin(np.arange(vocab_size), list(tokenizer.stop_ids)),
        np.array([piece.startswith(b"\n") for piece in pieces]),
    )
