import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.contracts.errors import PromptError
from forerun.generation.recording import Recorder
from forerun.models.source import Source
from forerun.train import recorded
from forerun.train.corpus import Conversation
from forerun.train.scripts import ORDERS, read_turns
from tests.support.tiny import tiny_folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Source(str(tiny_folder("qwen2", tmp_path_factory.mktemp("model"))), "none").tokenizer


def answered(tokenizer, message):
    prompt = tokenizer.encode_chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": message}]
    )
    return Conversation(
        np.array([*prompt, 50, 51], np.int32), np.arange(len(prompt) + 2) >= len(prompt), False
    )


def test_what_cannot_be_used_is_counted_and_named(tokenizer, tmp_path):
    with pytest.raises(PromptError, match="holds no recorded conversations"):
        recorded.read_conversations([tmp_path], tokenizer, 288, print)
    (tmp_path / "broken.conversation.json").write_text("{")
    with pytest.raises(PromptError, match=r"nothing is left.* 1 recorded conversations that cannot be read"):
        recorded.read_conversations([tmp_path], tokenizer, 288, print)

    recorder, notices = Recorder(tmp_path, 1 << 20, "model", tokenizer), []
    recorder.add([40, 41], [42, 43])
    recorder.add([44], [45])
    recorder.close()
    edited = {"version": 1, "text": "[removed]", "replies": [[1, 3]], "tokens": [50, 51, 52]}
    (tmp_path / "edited.conversation.json").write_text(json.dumps(edited))
    [only] = recorded.read_conversations([tmp_path], tokenizer, 288, notices.append)
    assert (only.tokens.tolist(), only.replies.tolist()) == ([40, 41, 42, 43], [False, False, True, True])
    for notice, words in zip(notices, ("edited text", "broken.conversation", "two tokens"), strict=True):
        assert notice.startswith("Leaving out 1 ")
        assert words in notice


def test_no_prompt_is_both_trained_on_and_held_out(tokenizer):
    training, held_out = recorded.split([answered(tokenizer, str(number % 30)) for number in range(90)])
    assert (len(training), len(held_out)) == (81, 9)
    assert not {each.tokens.tobytes() for each in training} & {each.tokens.tobytes() for each in held_out}


def test_variants_mix_the_messages_and_keep_the_rest(tokenizer):
    conversations = [
        answered(tokenizer, each) for each in ("Ann has a cat. Why?", "Bob has a dog. How?", "x" * 99)
    ]
    variants = recorded.variants(conversations, tokenizer, read_turns(tokenizer), 90, 200, seed=0)
    texts = {
        tokenizer.decode(
            [tokenizer.encode("*")[0] if id == ORDERS["sentence"] else id for id in each], controls=True
        )
        for each in variants
    }
    before, after = tokenizer.decode(answered(tokenizer, "@").tokens[:-2].tolist(), controls=True).split("@")
    assert all(text.startswith(before) and text.endswith(after) for text in texts)
    messages = {text.removeprefix(before).removesuffix(after) for text in texts}
    assert {"Ann has a cat. Why?", "Ann has a dog. How?", "Bob has a cat. Why?"} <= messages
    assert any(each.endswith("* Why?") for each in messages)
    assert not any("xx" in each for each in messages)
    assert not recorded.variants(conversations, tokenizer, read_turns(tokenizer), 10, 200, seed=0)


@given(size=st.integers(20, 300), length=st.integers(16, 100), first=st.integers(1, 17))
def test_a_long_conversation_is_cut_into_parts_that_teach_its_reply_once(size, length, first):
    whole = Conversation(np.arange(size, dtype=np.int32), np.arange(size) >= first, False)
    parts = recorded.cut_to(whole, length)
    assert all(len(each.tokens) <= length and each.tokens[0] == 0 for each in parts)
    taught = sorted(token for each in parts for token in each.tokens[each.replies])
    assert len(set(taught)) == len(taught) >= size - first - 1
    for each in parts:
        assert (np.diff(each.tokens)[each.replies[:-1] & each.replies[1:]] == 1).all()
