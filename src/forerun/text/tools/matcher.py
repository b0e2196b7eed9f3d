"""One reply's place in a compiled grammar, with bounds on what a grammar can cost."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from forerun.contracts.errors import PromptError

Mask: TypeAlias = NDArray[np.int32]
"""Token `t` is bit `t % 32` of word `t // 32`."""

MAX_FIXED_BYTES = 1 << 13
"""Text in a row that a grammar leaves no choice in. Each mask within it takes time for all of it."""

STACK_BYTES, STACK_BYTES_A_RULE = 8 << 20, 24 << 10
"""llguidance's compiler recurses along a chain of rules, at up to 9 KiB a rule on x86-64, and running out of
stack would end the process. So it gets a thread whose stack holds all the grammar's rules in one chain."""

_LIMITS = LLParserLimits(max_items_in_row=20_000, max_lexer_states=100_000, verbose_errors=False)
_stack_size = threading.Lock()


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _compile(trie: LLTokenizer, grammar: str) -> LLMatcher:
    """Other threads run meanwhile."""
    stack = STACK_BYTES + STACK_BYTES_A_RULE * grammar.count("\nr")
    stack -= stack % (1 << 16)  # some systems take only whole pages
    with ThreadPoolExecutor(1, "forerun-grammar") as pool:
        with _stack_size:
            before = threading.stack_size(stack)
            try:
                matcher = pool.submit(LLMatcher, trie, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(before)
        try:
            return matcher.result()
        except UnicodeEncodeError:
            raise PromptError("the schema cannot be enforced: it holds a lone surrogate") from None


class Matcher:
    def __init__(self, trie: LLTokenizer, grammar: str) -> None:
        self._start = _compile(trie, grammar)
        self._matcher = self._start.deep_copy()
        self._stop_ids, self._words = frozenset(trie.eos_tokens), -(-trie.vocab_size // 32)
        self._taken: list[int] = []
        self.problem = ""
        """Why the reply can go no further."""

    def accepts(self, tokens: list[int]) -> bool:
        """Whether these tokens would be a whole reply."""
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def masks(self, draft: Sequence[int]) -> list[Mask]:
        """See `Constraint.masks`. There are none if there is a `problem`."""
        if self.problem:
            return []
        first = self._mask()
        self.problem = self._problem()
        if self.problem:
            return []
        rows, failed = [first], False
        for token in draft:
            if token in self._stop_ids or not allows(rows[-1], token):
                break
            self._matcher.consume_token(token)
            row = self._mask()
            if failed := bool(self._problem()):
                break
            rows.append(row)
        if failed or not (len(rows) == 1 or self._matcher.rollback(len(rows) - 1)):
            # Errors are final, and one on a path that is only guessed must not end the reply.
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._taken)
        return rows

    def forced(self) -> list[int]:
        self.problem = self.problem or self._problem()
        return [] if self.problem else self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> bool:
        self._taken.append(token)
        if not self.problem and not self._matcher.consume_token(token):
            self.problem = self._problem()
        return not self.problem

    def _mask(self) -> Mask:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]

    def _problem(self) -> str:
        if self._matcher.is_error():
            error = self._matcher.get_error().strip().splitlines()[0][:300]
            return "it makes too large a grammar" if "symbols.len()" in error else error
        if len(self._matcher.compute_ff_bytes()) > MAX_FIXED_BYTES:
            return f"it dictates more than {MAX_FIXED_BYTES} bytes in a row"
        return ""
