"""A model's tokenizer, with its chat template and the tokens that end a turn."""

import re
import secrets
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from forerun.contracts.errors import ContextError, ModelError, PromptError
from forerun.text.dialects import DSML
from forerun.text.disguise import ControlText, Disguise
from forerun.text.folder_vocabulary import read_folder_vocabulary
from forerun.text.gguf_vocabulary import read_gguf_vocabulary
from forerun.text.stream import Detokenizer
from forerun.text.template import ChatTemplate, Message
from forerun.text.vocabulary import Vocabulary

END_NAMES = (
    "<|endoftext|>",
    "<|im_end|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "</s>",
)
"""Control tokens that end a turn even if the model's files list only one of them."""

DEEPSEEK_ROLES = ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>")
"""In DeepSeek's chats only a reply has an end token. Other turns end where one of these begins the next."""

MAX_UNSHARED = 1024
"""How many ids may have a token in only one of two vocabularies that count as the same."""

SLICE = 1 << 15
"""Characters of a very long text that are counted at a time."""

LONG_TEXT = 4096
"""Characters that take a few milliseconds to encode."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """GPT-2 spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def _with_deepseeks(templates: Mapping[str, str]) -> Mapping[str, str]:
    """DeepSeek-V4's releases have no template. Ours also stands in for one that knows nothing of tools."""
    if any(DSML in source for source in templates.values()):
        return templates
    ours = Path(__file__).with_name("deepseek4.jinja").read_text(encoding="utf-8")
    return {"default": ours, "tool_use": ours, **templates}


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.name = name
        self.kind = vocabulary.kind
        self.add_bos = vocabulary.add_bos
        self._vocabulary = vocabulary
        self._codec = codec = vocabulary.codec
        self._lock = threading.Lock()
        self._pieces: dict[int, bytes] = {}
        added = codec.get_added_tokens_decoder()
        self._added: dict[int, str] = {i: token.content for i, token in added.items()}

        self.size: int = max(codec.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        """One more than the largest id. A model's embedding table may be longer."""
        self.control_ids = frozenset(i for i, token in added.items() if token.special)
        self.bos_id: int | None = codec.token_to_id(vocabulary.named.get("bos_token", ""))
        self.stop_ids = vocabulary.end_ids | {i for i in self.control_ids if self._added[i] in END_NAMES}
        self.turn_ends = self.stop_ids | self.named_controls(DEEPSEEK_ROLES)
        sources = (
            _with_deepseeks(vocabulary.templates) if DSML in self._added.values() else vocabulary.templates
        )
        self._templates = {
            key: ChatTemplate(source, name, vocabulary.named) for key, source in sources.items()
        }
        self.chat_template = self._templates.get("default")

        # Stands in for the template's control tokens while the text between them is encoded as plain text.
        self._seam = f"<{secrets.token_hex(16)}>"
        codec.add_tokens([tokenizers.AddedToken(self._seam, normalized=False)])

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], name: str) -> "Tokenizer":
        """From a GGUF file's keys. `name` is for error messages."""
        return cls(read_gguf_vocabulary(metadata, name), name)

    @classmethod
    def from_folder(cls, path: str | Path, name: str | None = None) -> "Tokenizer":
        return cls(read_folder_vocabulary(Path(path)), name or str(path))

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """A raw prompt, in which control tokens count. With `bos`, it starts with one if the model wants."""
        ids: list[int] = self._encode(text, controls=True).ids
        if bos and self.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        prefill: str = "",
        context: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """A conversation, through the chat template. Only the template can make control tokens, BOS too.

        `prefill` is the start of the reply. With a `context`, the text goes through `refuse_overlong`.
        """
        template = self._template(bool(tools))
        if template is None:
            raise PromptError(
                f"{self.name} has no chat template; use --raw-prompt to have it continue plain text"
            )
        disguise = Disguise(self._control_text, (list(messages), tools, prefill, variables), template.source)
        messages, tools, prefill, variables = disguise.hidden
        text = template.render(
            messages, add_generation_prompt=add_generation_prompt, tools=tools, **variables
        )
        text += prefill
        if context:
            self.refuse_overlong(text, context)
        encoding = self._encode(text, controls=True)
        return self._encode_revealed(text, encoding, disguise) if disguise else encoding.ids

    def refuse_overlong(self, text: str, context: int) -> None:
        """Raise ContextError, with an estimated count, for text far beyond the context. Encoding all of it
        could take seconds and gigabytes."""
        if len(text) < 8 * context + SLICE:
            return
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self._encode(text[start : start + SLICE], controls=True))
            if count > context * 1.05 + 64:  # each cut may have added a token or two
                raise ContextError(max(count, count * len(text) // (start + SLICE)), context)

    def template_source(self, with_tools: bool) -> str:
        template = self._template(with_tools)
        return template.source if template else ""

    def named_controls(self, names: Collection[str]) -> frozenset[int]:
        return frozenset(token for token in self.control_ids if self._added[token] in names)

    def decode(self, ids: Iterable[int], *, controls: bool = False) -> str:
        """The text of `ids`; of the control tokens among them only if asked."""
        detokenizer = self.detokenizer(controls=controls)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def detokenizer(
        self, *, controls: bool = False, continuing: bool = False, shown: Collection[str] = ()
    ) -> Detokenizer:
        """`continuing` is for tokens that follow other text, where a leading space is a real one.

        `shown` names control tokens to spell out even without `controls`.
        """
        hidden = frozenset() if controls else self.control_ids - self.named_controls(shown)
        return Detokenizer(
            lambda token: b"" if token in hidden else self.piece(token),
            strip_space=self._vocabulary.space_prefix and not continuing,
        )

    def piece(self, token: int) -> bytes:
        """The bytes that an id stands for: none for padding, or beyond the vocabulary."""
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def _spell(self, token: int) -> bytes:
        text: str | None = self._codec.id_to_token(token) if 0 <= token < self.size else None
        if text is None or text == f"[PAD{token}]":
            return b""
        if not self._vocabulary.byte_level:
            byte = _BYTE_TOKEN.fullmatch(text)
            literal = token in self.control_ids
            return bytes.fromhex(byte[1]) if byte else (text if literal else text.replace("▁", " ")).encode()
        if token in self._added or not all(each in _BYTE_OF for each in text):
            return text.encode()
        return bytes(_BYTE_OF[each] for each in text)

    def difference(self, other: "Tokenizer") -> str | None:
        """Why the two tokenizers' ids do not mean the same, or None if they do.

        One may have padding, or nothing, where the other has a few more tokens.
        """
        unshared = 0
        for token in range(max(self.size, other.size)):
            spellings = self._codec.id_to_token(token), other._codec.id_to_token(token)
            if spellings[0] == spellings[1] and self._vocabulary.byte_level == other._vocabulary.byte_level:
                continue
            ours, theirs = self.piece(token), other.piece(token)
            if ours and theirs and ours != theirs:
                first, second = (piece.decode(errors="backslashreplace") for piece in (ours, theirs))
                return f"id {token} is {first!r} in {self.name} but {second!r} in {other.name}"
            unshared += ours != theirs
        if unshared > MAX_UNSHARED:
            return f"{self.name} has {self.size} tokens but {other.name} has {other.size}"
        return None

    def _template(self, with_tools: bool) -> ChatTemplate | None:
        return (self._templates.get("tool_use") if with_tools else None) or self.chat_template

    @cached_property
    def _control_text(self) -> ControlText:
        return ControlText([self._added[token] for token in self.control_ids])

    def _encode(self, text: str, controls: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as problem:
            raise PromptError(
                f"the prompt is not valid Unicode: it holds the lone surrogate {text[problem.start]!a}"
            ) from None
        with self._lock:
            self._codec.encode_special_tokens = not controls
            try:
                if len(text) > LONG_TEXT:  # unlike `encode`, this lets other threads run meanwhile
                    return self._codec.encode_batch([text], add_special_tokens=False)[0]
                return self._codec.encode(text, add_special_tokens=False)
            except Exception as problem:  # the library raises nothing more specific
                raise ModelError(f"{self.name}: the tokenizer fails on this text: {problem}") from None

    def _encode_revealed(self, text: str, encoding: tokenizers.Encoding, disguise: Disguise) -> list[int]:
        """Keep the control tokens of `encoding`, and encode the true text between them as plain text.

        It is encoded in one piece, since a tokenizer may treat the very start of a text differently.
        """
        controls, between, position = [], [], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.control_ids and self._added[token] in text[start:end]:
                controls.append(token)
                between.append(text[position:start])
                position = end
        text = disguise.reveal(self._seam.join([*between, text[position:]]))
        plain = self._encode(text, controls=False)

        seam, pending = self._codec.token_to_id(self._seam), iter(controls)
        ids = []
        for token, (start, end) in zip(plain.ids, plain.offsets, strict=True):
            if token == seam:
                ids.append(next(pending))
            elif token in self.control_ids and self._added[token] in text[start:end]:
                # The merges themselves can arrive at a control token. Spell it out instead.
                ids += [part.id for each in self._added[token] for part in self._codec.model.tokenize(each)]
            else:
                ids.append(token)
        return ids
