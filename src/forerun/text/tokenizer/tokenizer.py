"""A model's tokenizer, with its chat template and the tokens that end a turn."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.contracts.errors import ContextError, PromptError
from forerun.text.stream import Detokenizer
from forerun.text.template import ChatTemplate, Message
from forerun.text.template.files import with_built_in
from forerun.text.tokenizer import markers
from forerun.text.tokenizer.builders import padding_token
from forerun.text.tokenizer.encoder import Encoder, may_overflow
from forerun.text.tokenizer.escaping import ControlFinder, Escaper, strings_in
from forerun.text.tokenizer.folder_vocabulary import read_folder_vocabulary
from forerun.text.tokenizer.gguf_vocabulary import read_gguf_vocabulary
from forerun.text.tokenizer.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

MAX_UNSHARED = 1024
"""How many ids may have a token in only one of two vocabularies that count as the same."""


class Tokenizer:
    """Safe to use from several threads.

    Where a method takes a `context`, text far beyond it raises ContextError before most of it is encoded.
    """

    def __init__(self, vocabulary: Vocabulary, name: str, chat_template: str | None = None) -> None:
        """`chat_template` is the source of a template to use in place of the model's own."""
        self.name = name
        self.kind = vocabulary.kind
        self.add_bos = vocabulary.add_bos
        self.sampling_defaults = vocabulary.sampling_defaults
        """What the model's files recommend, by the names of the settings."""
        self.suppressed_ids = vocabulary.suppressed_ids
        self._vocabulary = vocabulary
        self._codec = codec = vocabulary.codec
        self._pieces: dict[int, bytes] = {}

        sources, self._chat_notice = (
            ({"default": chat_template}, "")
            if chat_template
            else with_built_in(vocabulary.templates, self._has)
        )
        self._templates = {key: ChatTemplate(text, name, vocabulary.named) for key, text in sources.items()}
        self.chat_template = self._templates.get("default") or self._templates.get("tool_use")

        markers.mark_controls(codec, sources.values(), vocabulary.named)
        added = codec.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self._controls: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        self.control_ids = frozenset(self._controls.values())
        self.size: int = max(codec.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        """One more than the largest id. A model's embedding table may be longer."""
        self.bos_id: int | None = codec.token_to_id(vocabulary.named.get("bos_token", ""))
        self._infill = markers.find_infill(self._controls)
        self.can_infill = self._infill is not None
        self._encoder = Encoder(codec, {i: text for text, i in self._controls.items()}, name)

    @classmethod
    def from_gguf(
        cls, metadata: Mapping[str, Any], name: str, chat_template: str | None = None
    ) -> "Tokenizer":
        """From a GGUF file's keys. `name` is for error messages."""
        return cls(read_gguf_vocabulary(metadata, name), name, chat_template)

    @classmethod
    def from_folder(
        cls, path: str | Path, name: str | None = None, chat_template: str | None = None
    ) -> "Tokenizer":
        return cls(read_folder_vocabulary(Path(path)), name or str(path), chat_template)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a reply. A template that closes one with no known stop token adds its own."""
        known = markers.stop_ids(self._controls, self._vocabulary.end_ids)
        ending = self._encoder.encode(self.chat_template.reply_ending() if self.chat_template else "")
        closers = [token for token in ending if token in self.control_ids]
        return known.union(closers[:1]) if known.isdisjoint(ending) else known

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The ids that mark where a message of any role ends."""
        return self.stop_ids | markers.boundary_ids(self._controls)

    @cached_property
    def infill_stop_ids(self) -> frozenset[int]:
        return self.stop_ids | self.named_controls(markers.INFILL_STOPS)

    def encode(self, text: str, *, bos: bool = True, context: int | None = None) -> list[int]:
        """A raw prompt, in which control tokens count. With `bos`, it starts with one if the model wants."""
        self.refuse_overlong(text, context)
        ids = self._encoder.encode(text)
        return self._with_bos(ids) if bos else ids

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

        `prefill` is the start of the reply.
        """
        template = self.template(bool(tools))
        if template is None:
            raise PromptError(
                f"{self.name} has no chat template; use --raw-prompt to have it continue plain text, "
                "or give one with --chat-template"
            )
        if notice := self._chat_notice:
            self._chat_notice = ""
            _log.warning("%s %s", self.name, notice)

        def render(messages: Any, tools: Any, prefill: str, variables: Any) -> str:
            options = {"add_generation_prompt": add_generation_prompt, "tools": tools}
            return template.render(messages, **options, **variables) + prefill

        inputs = (list(messages), tools, prefill, variables)
        given = "".join(strings_in(inputs))
        if context and may_overflow(len(given), context):  # before the slower work of escaping it all
            self.refuse_overlong(render(*inputs), context)
        escaper = Escaper(self._control_finder, given + template.source)
        text = render(*escaper.escape(inputs))
        self.refuse_overlong(text, context)
        return self._encoder.encode_escaped(text, escaper)

    def encode_infill(self, prefix: str, suffix: str, context: int | None = None) -> list[int]:
        """A prompt for the text between two plain texts. Its reply ends at `infill_stop_ids`."""
        if self._infill is None:
            raise PromptError(
                f"{self.name} has no tokens for filling in the middle, so it cannot take a suffix"
            )
        self.refuse_overlong(prefix + suffix, context)
        before, after, middle = self._infill
        if middle is None:
            texts, names = ["", suffix, prefix], [after, before]
        else:
            texts, names = ["", prefix, suffix, ""], [before, after, middle]
        return self._with_bos(self._encoder.interleave(texts, [self._controls[name] for name in names]))

    def encode_for_embedding(self, text: str, context: int, truncate: bool = False) -> list[int]:
        """With the tokens that the model's files put around a text, such as [CLS] and [SEP].

        More than `context` ids in all raise ContextError, unless `truncate` lets the end of the text go.
        """
        before, after = self._vocabulary.frame
        if truncate:
            ids = self._encoder.encode_start(text, max(0, context - len(before) - len(after)))
        else:
            ids = self.encode(text, bos=False, context=context)
        ids = [*before, *ids, *after]
        if len(ids) > context:
            raise ContextError(len(ids), context)
        return ids

    def refuse_overlong(self, text: str, context: int | None) -> None:
        """Raise ContextError, with an estimated count, for text far beyond the context."""
        if context:
            self._encoder.refuse_overlong(text, context)

    def template(self, with_tools: bool) -> ChatTemplate | None:
        """Some models have a second template, for conversations with tools."""
        return (self._templates.get("tool_use") if with_tools else None) or self.chat_template

    def template_source(self, with_tools: bool) -> str:
        template = self.template(with_tools)
        return template.source if template else ""

    def named_controls(self, names: Collection[str]) -> frozenset[int]:
        """The ids of those of the names that are control tokens."""
        return frozenset(self._controls[name] for name in names if name in self._controls)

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
        if not 0 <= token < self.size:
            return b""
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def token_text(self, token: int) -> str:
        """One token for people to read. Bytes that are only part of a character appear as `\\xNN`."""
        return self.piece(token).decode(errors="backslashreplace")

    def difference(self, other: "Tokenizer") -> str | None:
        """Why the two tokenizers' ids do not mean the same, or None if they do.

        One may have padding, or nothing, where the other has a few more tokens.
        """
        spelled_alike = self._vocabulary.spelling is other._vocabulary.spelling
        unshared = 0
        for token in range(max(self.size, other.size)):
            if spelled_alike and self._codec.id_to_token(token) == other._codec.id_to_token(token):
                continue
            ours, theirs = self.piece(token), other.piece(token)
            if ours and theirs and ours != theirs:
                first, second = self.token_text(token), other.token_text(token)
                return f"id {token} is {first!r} in {self.name} but {second!r} in {other.name}"
            unshared += ours != theirs
        if unshared > MAX_UNSHARED:
            return f"{self.name} has {self.size} tokens but {other.name} has {other.size}"
        return None

    def _has(self, token: str) -> bool:
        return self._codec.token_to_id(token) is not None

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def _spell(self, token: int) -> bytes:
        text: str | None = self._codec.id_to_token(token)
        if text is None or text == padding_token(token):
            return b""
        added, control = token in self._added_ids, token in self.control_ids
        return self._vocabulary.spelling.to_bytes(text, added=added, control=control)

    @cached_property
    def _control_finder(self) -> ControlFinder:
        return ControlFinder(self._controls)
