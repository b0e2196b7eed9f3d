"""Holds a reply to a grammar, with one token mask for each row of a draft."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError, PromptError
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools.dialects import MARKUP, PYTHON_TAG
from forerun.text.tools.grammar import write_grammar
from forerun.text.tools.reader import ReplyFormat


class _Spelling:
    """A vocabulary, in the form that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        hidden = (tokenizer.control_ids - tokenizer.named_controls(MARKUP)) | tokenizer.stop_ids
        self.special_token_ids = [i for i, piece in enumerate(self.tokens) if i in hidden or not piece]
        self._tokenizer = tokenizer
        self._ids = {piece: i for i, piece in enumerate(self.tokens) if piece and i not in hidden}
        self._longest = max(map(len, self._ids))
        self._encode = lru_cache(4096)(self._spell)

    def __call__(self, text: bytes) -> list[int]:
        """Called for text that the grammar forces, so that the model sees it as it was trained to."""
        return self._encode(text)

    def _spell(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode(text.decode(errors="replace"), bos=False)
        pieces = [self._tokenizer.piece(token) for token in ids]
        if b"".join(pieces) == text and all(piece in self._ids for piece in pieces):
            return ids
        # The tokenizer added a space, normalised the text, or found a control token in it.
        ids = []
        while text:
            cuts = range(min(len(text), self._longest), 0, -1)
            cut = next((cut for cut in cuts if text[:cut] in self._ids), 0)
            if not cut:
                break
            ids.append(self._ids[text[:cut]])
            text = text[cut:]
        return ids


class Grammars:
    """Makes constraints for one model. `size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._stop_ids = frozenset(token for token in tokenizer.stop_ids if token < size)
        self._python_tag = min(tokenizer.named_controls([PYTHON_TAG]), default=None)
        self._vocabulary: LLTokenizer | None = None
        if self._stop_ids:
            spelling = TokenizerWrapper(_Spelling(tokenizer, size))
            self._vocabulary = LLTokenizer(spelling, eos_token=sorted(self._stop_ids))
        self._words = -(-size // 32)

    def constrain(self, shape: ReplyFormat) -> "Constraint | None":
        grammar = write_grammar(shape, self._python_tag)
        if grammar is None:
            return None
        if self._vocabulary is None:
            raise ModelError("the model has no token that ends a turn, so it cannot follow a grammar")
        limits = LLParserLimits(verbose_errors=False)
        constraint = Constraint(
            LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits), self._words, self._stop_ids
        )
        constraint.masks(())
        constraint.check()
        return constraint


class Constraint:
    """One reply's place in its grammar. Not thread-safe."""

    def __init__(self, matcher: LLMatcher, words: int, stop_ids: frozenset[int]) -> None:
        self._start = matcher.deep_copy()
        self._matcher = matcher
        self._words, self._stop_ids = words, stop_ids
        self._taken: list[int] = []

    def masks(self, draft: Sequence[int]) -> NDArray[np.int32]:
        """The tokens allowed next, and after each token of the draft for as long as it is allowed itself.

        `[1 + those tokens, words]`: token `t` is bit `t % 32` of word `t // 32`. Nothing is advanced.
        """
        matcher = self._matcher
        rows = [self._mask()]
        if matcher.is_error():
            return rows[0][None]
        for token in draft:
            if token in self._stop_ids or not int(rows[-1][token // 32]) >> token % 32 & 1:
                break
            matcher.consume_token(token)
            row = self._mask()
            if matcher.is_error():
                break
            rows.append(row)
        if matcher.is_error() or not (len(rows) == 1 or matcher.rollback(len(rows) - 1)):
            # Errors are final, and one on a path that is only guessed must not end the reply.
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._taken)
        return np.stack(rows)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> bool:
        """False if the grammar can go no further: see `check`."""
        self._taken.append(token)
        return self._matcher.consume_token(token)

    def check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().strip().splitlines()[0][:300]
            raise PromptError(f"the schema cannot be enforced: {problem}")

    def _mask(self) -> NDArray[np.int32]:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
