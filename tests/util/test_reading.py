"""Text files as people save them."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.contracts.errors import PromptError
from forerun.util.reading import read_stream

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])


def read(data):
    return read_stream(io.BytesIO(data), "the file", 1 << 20, PromptError)


@given(TEXT, ENDINGS, st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
def test_any_text_with_a_mark_and_any_utf8(text, ending, encoding):
    saved = text.replace("\n", ending)
    assert read(f"\ufeff{saved}".encode(encoding)) == read(saved.encode()) == text


@given(st.characters(min_codepoint=32, max_codepoint=255), TEXT, st.sampled_from(["utf-16-le", "utf-16-be"]))
def test_utf16_without_a_mark(first, rest, encoding):
    assert read((first + rest).encode(encoding)) == first + rest


@pytest.mark.parametrize(
    "data", [b"caf\xe9", b"ab\0d", b"\x89PNG\r\n\x1a\n\0\0", "\u201cHi".encode("utf-16-le")]
)
def test_what_is_not_known_to_be_text_is_refused(data):
    with pytest.raises(PromptError, match=r"the file.*save (it|the text) as UTF-8"):
        read(data)
