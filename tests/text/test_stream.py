from hypothesis import given
from hypothesis import strategies as st

from forerun.text import StopStrings, Tokenizer
from tests.support.tiny import tiny_tokenizer
from tests.support.vocabularies import sentencepiece_keys

CODEC = tiny_tokenizer()


@given(ids=st.lists(st.integers(0, 300)))
def test_any_ids_stream_to_what_the_library_decodes(tiny, ids):
    """Ids from 267 on are in the embedding table's padding."""
    detokenizer = tiny.detokenizer()
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == CODEC.decode(ids)


def test_a_character_is_held_until_it_is_whole(tiny):
    detokenizer = tiny.detokenizer()
    assert [detokenizer.push(token) for token in tiny.encode("a🦙")] == ["a", "", "", "", "🦙"]


def test_padding_has_no_text(smollm):
    assert smollm.decode([49152, 49200, 10**6, -1], controls=True) == ""


def test_a_continuation_keeps_its_first_space():
    tokenizer = Tokenizer.from_gguf(sentencepiece_keys(), "spm.gguf")
    ids = tokenizer.encode("the dog")
    assert tokenizer.decode(ids) == "the dog"
    assert "".join(map(tokenizer.detokenizer(continuing=True).push, ids)) == " the dog"


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_cut_does_not_depend_on_the_pieces(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if met := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, met))]
            break
    cutter = StopStrings(stops)
    assert "".join(map(cutter.push, pieces)) + cutter.flush() == expected
    assert (cutter.met is not None) == (expected != text)


def test_only_what_may_become_a_stop_string_is_held():
    cutter = StopStrings(["END"])
    pieces = [cutter.push(piece) for piece in ("an E", "N", "TRY E", "ND.", "more")]
    assert pieces == ["an ", "", "ENTRY ", "", ""]
