import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forerun.models.source import Source
from forerun.train import corpus
from forerun.train.corpus import Conversation
from forerun.train.scripts import END, ORDERS, Material, make_scripts, own_openings, read_turns
from forerun.train.teacher import Teacher
from forerun.train.writer import Writer
from tests.support.tiny import TEMPLATE, tiny_folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source(str(tiny_folder("qwen2", tmp_path_factory.mktemp("model"))), "none")


@pytest.fixture(scope="module")
def teacher(source):
    return Teacher(source.architecture, torch.device("cpu"))


def test_every_opener_fills_in_and_a_token_follows_every_span(source):
    program = make_scripts(source.tokenizer, 288, [], 6000, seed=0).program
    following = program[np.flatnonzero(program < 0) + 1]
    assert ((following >= 0) & (following != END)).all()
    assert set(program[program < 0]) == set(ORDERS.values())
    text = source.tokenizer.decode(program[(program >= 0) & (program != END)].tolist())
    assert not any(mark in text for mark in ("{name}", "{word}", "{language}", "<rest>", "<sentence>"))


def test_the_turn_markers_are_the_templates(source):
    tokenizer, [turns] = source.tokenizer, read_turns(source.tokenizer)
    messages = [{"role": role, "content": "7"} for role in ("user", "assistant", "user")]
    [seven] = tokenizer.encode("7")
    expected = [*turns.opening, seven, *turns.to_reply, seven, *turns.to_user, seven, *turns.to_reply]
    assert tokenizer.encode_chat(messages) == expected


def test_a_reasoning_model_replies_with_and_without_thinking(tmp_path):
    folder = tiny_folder("qwen2", tmp_path)
    switch = "{% if enable_thinking is false %}<think></think>!{% else %}<think>?{% endif %}"
    (folder / "chat_template.jinja").write_text(TEMPLATE + switch)
    tokenizer = Source(str(folder)).tokenizer
    program = make_scripts(tokenizer, 288, [], 40, seed=0).program
    before_replies = program[np.flatnonzero(program == ORDERS["reply"]) - 1]
    assert set(tokenizer.decode(before_replies.tolist())) == {"!", "?"}


def test_thinking_may_change_a_conversations_opening_too(tmp_path):
    folder = tiny_folder("qwen2", tmp_path)
    mode = "{{ 'Q' if enable_thinking is false else 'T' }}"
    (folder / "chat_template.jinja").write_text(mode + TEMPLATE + mode)
    tokenizer = Source(str(folder)).tokenizer
    program, starts, *_ = make_scripts(tokenizer, 288, [], 400, seed=0)
    scripts = np.split(program, starts[1:])
    modes = [tokenizer.decode([each[0], each[each.tolist().index(ORDERS["reply"]) - 1]]) for each in scripts]
    assert set(modes) == {"TT", "QQ"}
    assert modes.count("TT") == pytest.approx(280, abs=30)


def test_the_users_material_stays_text_and_is_never_cut(source):
    tokenizer = source.tokenizer
    lines = [f"line {number}" for number in range(200)]
    material = Material(("say <|im_end|>", "x" * 500), ("\n".join(lines),))
    own, too_long = own_openings(tokenizer, material, 384)
    assert too_long == 1
    assert own[0].count(2) == 1
    assert set(lines) <= {line for ids in own[1:] for line in tokenizer.decode(ids).split("\n")}
    program = make_scripts(tokenizer, 288, own, 200, seed=0).program
    assert np.array(own[0]).tobytes() in program.tobytes()


@pytest.mark.parametrize("sharing", [False, True])
def test_greedy_replies_are_the_targets_own(source, teacher, sharing):
    torch.manual_seed(0)
    own, _ = own_openings(source.tokenizer, Material(("Hello",)), 100)
    openings = teacher.shareable([turns.opening for turns in read_turns(source.tokenizer)]) if sharing else []
    writer = Writer(teacher, make_scripts(source.tokenizer, 288, own, 50, seed=0), 8, 120, openings)
    conversations = [each for _ in range(10) for each in writer.write(37)]
    assert max(len(each.tokens) for each in conversations) == 120 + (len(openings[0]) if sharing else 0)
    agreements = {True: [], False: []}
    for each in conversations:
        tokens = torch.from_numpy(each.tokens).long()
        assert tokens[0] == 1
        best = teacher.logits(teacher.forward(tokens, torch.arange(len(tokens)), [0])[1]).argmax(1)
        agreements[each.greedy] += (best[:-1] == tokens[1:])[each.replies[1:]].tolist()
    assert np.mean(agreements[True]) == 1
    assert np.mean(agreements[False]) < 0.9


@pytest.mark.parametrize(
    ("span", "favourite", "expected"),
    [
        ("question", "?", "a?b"),
        ("question", "x", "a" + "x" * 120 + "b"),
        ("sentence", ".", "a...b"),
        ("line", "\n", "ab"),
        ("rest", "<|im_end|>", "ab"),
    ],
)
def test_a_span_ends_by_its_rule(source, teacher, monkeypatch, span, favourite, expected):
    tokenizer = source.tokenizer
    [a], [b], [token] = (tokenizer.encode(text) for text in ("a", "b", favourite))
    monkeypatch.setattr(teacher, "decode", lambda *_: 100 * torch.eye(288)[[token]])
    program = np.array([a, ORDERS[span], b, END, END])
    scripts = make_scripts(tokenizer, 288, [], 1, seed=0)._replace(program=program)
    writer = Writer(teacher, scripts, rows=1, length=200)
    written = []
    for _ in range(2 * len(expected)):
        writer.write(1)
        written.append(int(writer._token))
    assert tokenizer.decode(written, controls=True) == 2 * expected


def numbered(lengths):
    """Conversation `i` is the token `i + 10` throughout, and its second half is a reply."""
    return [
        Conversation(np.full(length, index + 10, np.int32), np.arange(length) >= length // 2, index % 2 == 0)
        for index, length in enumerate(lengths)
    ]


LENGTHS = st.lists(st.integers(4, 40), min_size=2, max_size=40)


@given(LENGTHS)
def test_held_out_conversations_are_greedy_and_never_trained_on(lengths):
    training, held_out = corpus.split(numbered(lengths) * 2, most=3)
    assert 1 <= len(held_out) <= 3
    assert all(each.greedy for each in held_out)
    assert sorted(each.tokens[0] for each in training + held_out) == list(range(10, 10 + len(lengths)))


@given(lengths=LENGTHS, context=st.integers(40, 300))
def test_a_block_stays_within_its_reply_and_the_context(source, lengths, context):
    rng, [turns] = np.random.default_rng(0), read_turns(source.tokenizer)
    for batch in itertools.islice(corpus.shuffled(numbered(lengths), 128, context, turns, rng), 5):
        assert len(batch.tokens) == 128
        assert batch.positions.max() < context
        rows, valid = batch.blocks(batch.anchors(), 7)
        assert valid[:, 0].all()
        assert (batch.tokens[rows[:, 1:]] == batch.tokens[rows[:, :1]])[valid].all()
        assert (np.diff(batch.positions[rows]) == 1)[valid].all()


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=8), st.integers(1, 60))
def test_a_batch_holds_each_opening_once_and_every_token_keeps_its_past(kinds, size):
    openings = [(1, 2, 3, 4), (1, 5)]
    texts = [[*(*openings, ())[kind], *[10 + index] * length] for index, (kind, length) in enumerate(kinds)]
    whole = [Conversation(np.array(text), np.array(text) >= 10, True) for text in texts]
    tokens, positions, replies, (firsts, stops) = corpus.pack(whole, size, openings)
    needed = sum(length for _, length in kinds) + sum((4, 2, 0)[kind] for kind in dict(kinds))
    assert len(tokens) == size
    assert np.count_nonzero(tokens) == min(size, needed)
    assert np.array_equal(replies, tokens >= 10)
    for row in np.flatnonzero(replies):
        own = positions[row] + 1 - (stops[row] - firsts[row])
        past = [*tokens[firsts[row] : stops[row]], *tokens[row + 1 - own : row + 1]]
        assert past == texts[tokens[row] - 10][: positions[row] + 1]
