"""A model's vocabulary, in the form that llguidance asks for."""

from collections.abc import Collection
from functools import lru_cache

from forerun.text import Tokenizer


class Vocabulary:
    """The control tokens in `markup` count as text. No grammar can produce any other but a stop token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, markup: Collection[str]) -> None:
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        hidden = (tokenizer.control_ids - tokenizer.named_controls(markup)) | tokenizer.stop_ids
        self.special_token_ids = [i for i, piece in enumerate(self.tokens) if i in hidden or not piece]
        self._tokenizer = tokenizer
        self._ids = {piece: i for i, piece in enumerate(self.tokens) if piece and i not in hidden}
        self._longest = max(map(len, self._ids))
        self._encode = lru_cache(4096)(self.spell)

    def __call__(self, text: bytes) -> list[int]:
        """Called for text that the grammar forces, so that the model sees it as it was trained to."""
        return self._encode(text)

    def spell(self, text: bytes) -> list[int]:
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
