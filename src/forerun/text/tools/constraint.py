"""Holds a reply to its format, with one token mask for each row of a draft."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from forerun.contracts.errors import ModelError, PromptError
from forerun.text import Tokenizer
from forerun.text.tools.dialects import detect_dialect
from forerun.text.tools.grammar import write_grammar
from forerun.text.tools.matcher import Mask, Matcher, allows
from forerun.text.tools.reply_format import ReplyFormat, markup_of
from forerun.text.tools.thought import Thought
from forerun.text.tools.vocabulary import Vocabulary


class Grammars:
    """Makes constraints for one model. `size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._stop_ids = frozenset(token for token in tokenizer.stop_ids if token < size)
        self._words = -(-size // 32)
        if self._stop_ids:
            markup = markup_of(detect_dialect(tokenizer.template_source(with_tools=True)))
            self._vocabulary = Vocabulary(tokenizer, size, markup)
            self._trie = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=sorted(self._stop_ids))

    def constrain(self, shape: ReplyFormat) -> "Constraint | None":
        """None if any reply will do."""
        grammar = write_grammar(shape)
        if grammar is None and (shape.thinking_budget is None or shape.thinking == "no"):
            return None
        if not self._stop_ids:
            raise ModelError("the model has no token that ends a turn, so it cannot follow a grammar")
        matcher, guide = Matcher(self._trie, grammar) if grammar else None, None
        with suppress(PromptError):  # it may pass a limit that the grammar itself does not
            if shape.tools and (usual := write_grammar(shape, flexible=False)):
                guide = Matcher(self._trie, usual)
        thought = Thought(shape, self._vocabulary, matcher)
        constraint = Constraint(matcher, guide, thought, self._words, self._stop_ids)
        constraint.masks(())
        constraint.check()
        return constraint


class Constraint:
    """One reply's place in its format. Not thread-safe.

    `guide` follows the grammar of the usual spelling, for as long as the reply does, and only gives drafts.
    """

    def __init__(
        self,
        matcher: Matcher | None,
        guide: Matcher | None,
        thought: Thought,
        words: int,
        stop_ids: frozenset[int],
    ) -> None:
        self._matcher, self._guide, self._thought = matcher, guide, thought
        self._words, self._stop_ids = words, stop_ids

    def masks(self, draft: Sequence[int]) -> list[Mask]:
        """The tokens allowed next, and after each token of the draft for as long as it is allowed itself.

        An empty mask allows every token. Nothing is advanced.
        """
        rows = self._matcher.masks(draft) if self._matcher else [np.zeros(0, np.int32)] * (1 + len(draft))
        if not rows:
            return [self._only(self._stop_ids)]
        thought, state = self._thought, self._thought.state
        for count, row in enumerate(rows):
            if state.thinking == "no":
                break
            if (closing := thought.closing(state)) and (not len(row) or allows(row, closing[0])):
                rows[count] = self._only(closing[:1])
                if closing[0] not in draft[count : count + 1]:
                    return rows[: count + 1]
            elif thought.may_end(state, draft[:count]):
                rows[count] = row | self._only(self._stop_ids)
            if count < len(draft):
                state = thought.after(state, draft[count])
        return rows

    def forced(self) -> list[int]:
        """A draft: the tokens that must come next, or that do in the usual spelling of a call."""
        drafts = (each.forced() for each in (self._guide, self._matcher) if each)
        return self._thought.closing(self._thought.state) or next(filter(None, drafts), [])

    def advance(self, token: int) -> bool:
        """False if the reply can go no further: see `check`."""
        if token in self._stop_ids and self._thought.may_end(self._thought.state, ()):
            return True
        self._thought.advance(token)
        if self._guide and not self._guide.advance(token):
            self._guide = None
        return self._matcher is None or self._matcher.advance(token)

    def check(self) -> None:
        if self._matcher and self._matcher.problem:
            raise PromptError(f"the schema cannot be enforced: {self._matcher.problem}")

    def _only(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)
