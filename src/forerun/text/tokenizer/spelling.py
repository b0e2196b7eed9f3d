"""The three ways in which a vocabulary's tokens spell bytes."""

import re
from enum import StrEnum

SPACE = "▁"
"""Stands for a space in SentencePiece's tokens."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[int, str]:
    """GPT-2 spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(0x100 + i) for i, byte in enumerate(others)}


_CHARACTER_OF = _byte_alphabet()
_BYTE_OF = {character: byte for byte, character in _CHARACTER_OF.items()}


def byte_level_token(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


class Spelling(StrEnum):
    BYTE_LEVEL = "byte-level BPE"
    SENTENCEPIECE = "SentencePiece"
    WORDPIECE = "WordPiece"

    def to_bytes(self, token: str, *, added: bool, control: bool) -> bytes:
        """`added` is for a token that is matched in the text as a whole, and is not made by merges."""
        if self is Spelling.WORDPIECE:
            return (token[2:] if token.startswith("##") else f" {token}").encode()
        if self is Spelling.SENTENCEPIECE:
            if byte := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte[1])
            return (token if control else token.replace(SPACE, " ")).encode()
        if added or not all(character in _BYTE_OF for character in token):
            return token.encode()
        return bytes(_BYTE_OF[character] for character in token)
