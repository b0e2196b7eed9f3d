"""What the Python interface shares with the server: thoughts, tools, schemas, logprobs and infill."""

import asyncio
import json
import pickle
from dataclasses import replace
from itertools import takewhile
from typing import Literal

import pytest
from pydantic import BaseModel, Field, ValidationError, field_validator

import forerun
from forerun.generation.arguments import query_from
from forerun.generation.chat import Query
from forerun.text.tools import Call, Turn
from tests.support.chats import CLOCK, WEATHER, chat_folder, chat_model, spelled
from tests.support.scripted import Scripted

TOOLS = [WEATHER.described(), CLOCK.described()["function"]]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens a thought."""
    folder = chat_folder("qwen3.5", tmp_path_factory.mktemp("thinker") / "tiny")
    with forerun.load(folder, threads=1, seed=1, max_tokens=400) as llm:
        llm.script = Scripted(llm._model)
        yield llm


def saying(llm, text):
    llm.script.lines[:] = [text]
    return llm


def test_a_thought_is_told_from_the_answer_and_the_text_keeps_both(thinker):
    text = "Let me see.\n</think>\n\nIt is blue."
    reply = saying(thinker, text).generate("Why?")
    assert (reply.text, reply.reasoning, reply.content) == (text, "Let me see.", "It is blue.")
    assert "".join(saying(thinker, text).stream("Why?")) == text
    parts = list(saying(thinker, text).stream("Why?", verbose=True).parts())
    for kind, whole in ("reasoning", reply.reasoning), ("text", reply.content):
        assert "".join(piece for own, piece in parts if own == kind) == whole
    assert "grammar" in {piece.source for _, piece in parts}  # the script drafts what it forces


@pytest.mark.parametrize("stop", ["Question:", "\n\n", "\n", "k>"])
def test_stop_strings_spare_the_thought(thinker, stop):
    thought = f"First{stop.replace('k>', ' k>')}second"
    reply = saying(thinker, f"{thought}\n</think>\n\nYes.{stop}No.").generate("Why?", stop=stop)
    assert (reply.reasoning, reply.content, reply.finish_reason) == (thought, "Yes.", "stop")
    assert reply.text.endswith("Yes.")


@pytest.mark.parametrize(
    "constrained", [{}, {"response_format": {"enum": ["yes", "no"]}}], ids=["free", "schema"]
)
@pytest.mark.parametrize("budget", [0, 9, 40])
def test_a_thinking_budget_ends_the_thought_with_or_without_drafts(thinker, budget, constrained):
    options = {"max_tokens": 70, "temperature": 0.1, "ignore_eos": True, **constrained}
    free = thinker.generate("Why?", **options)
    assert "</think>" not in free.text
    plain = thinker.generate("Why?", thinking_budget=budget, speculate=False, **options)
    drafted = thinker.generate("Why?", thinking_budget=budget, dspark_confidence=0, pauses=False, **options)
    assert drafted.tokens == plain.tokens and plain.tokens[:budget] == free.tokens[:budget]
    assert "</think>" in thinker.tokenizer.decode(plain.tokens[: budget + 14], controls=True)
    assert plain.content and (not constrained or plain.parsed in ("yes", "no"))


def test_tools_give_the_servers_prompt_even_where_the_template_has_none(llm, folder):
    call = Call("7", "weather", {"zip": "10115", "days": 2})
    turns = [Turn("user", "Rain?"), Turn("assistant", calls=[call]), Turn("tool", "No.", call_id="7")]
    with chat_model(folder) as served:
        expected = served.prepare(Query(turns=turns, tools=[WEATHER, CLOCK])).prompt_ids
    as_openai = {"id": "7", "function": {"name": "weather", "arguments": json.dumps(call.arguments)}}
    for form in call, as_openai:
        messages = [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "tool_calls": [form]},
            {"role": "tool", "content": "No.", "tool_call_id": "7"},
        ]
        reply = llm.generate(messages, tools=TOOLS, max_tokens=0, prompt_logprobs=True)
        assert [each.token for each in reply.prompt_logprobs] == expected[1:]
        assert llm.count_tokens(messages, tools=TOOLS) == reply.prompt_tokens == len(expected)
    assert "The forecast." in llm.tokenizer.decode(expected)


def test_calls_are_read_and_one_that_is_cut_short_is_left_out(thinker):
    calls = ("weather", {"zip": "02134", "days": 3}), ("clock", {})
    text = "Hm.\n</think>\n\nI will look.\n" + spelled("qwen3.5", *calls)
    reply = saying(thinker, text).generate("Rain?", tools=TOOLS)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == list(calls)
    assert len({call.id for call in reply.tool_calls}) == 2
    assert (reply.content, reply.finish_reason) == ("I will look.", "stop")
    assert saying(thinker, text).generate("Rain?", tools=TOOLS, stop="02134").tool_calls == []


@pytest.mark.parametrize("choice", ["clock", {"type": "function", "function": {"name": "clock"}}])
def test_tool_choice_forces_the_named_call(llm, choice):
    reply = llm.generate("Time?", tools=TOOLS, tool_choice=choice, max_tokens=200)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("clock", {})]


def test_tool_choice_none_bars_a_call_that_the_model_would_make(thinker):
    text = "Hm.\n</think>\n\n" + spelled("qwen3.5", ("clock", {}))
    assert saying(thinker, text).generate("Time?", tools=TOOLS, tool_choice="auto").tool_calls
    ids = thinker.tokenizer.encode(text, bos=False)
    asked = [Turn("user", "Time?")]
    earlier = [*asked, Turn("assistant", calls=[Call("1", "clock", {})]), Turn("tool", "Noon.", call_id="1")]
    for query in query_from(tools=TOOLS, tool_choice="none"), Query(allowed=()):
        constraint = thinker._model.prepare(
            replace(query, turns=asked if query.tools else earlier)
        ).constraint
        kept = thinker.tokenizer.decode([*takewhile(constraint.advance, ids)], controls=True)
        assert kept == "Hm.\n</think>\n\n<tool_call"
    assert thinker._model.prepare(Query(turns=asked, allowed=())).constraint is None
    assert thinker.generate("Time?", tools=TOOLS, tool_choice="none", max_tokens=20).tokens


class Colour(BaseModel):
    name: Literal["red", "blue"]
    shade: int = Field(ge=1, le=9)


def test_a_response_format_is_followed_and_parsed(llm):
    as_class = llm.generate("A colour?", response_format=Colour, max_tokens=80)
    assert as_class.parsed == Colour.model_validate_json(as_class.text)
    schema = Colour.model_json_schema()
    for form in schema, {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}:
        stream = llm.stream("A colour?", response_format=form, max_tokens=80)
        assert json.loads("".join(stream)) == stream.result().parsed == as_class.parsed.model_dump()
    assert llm.generate("A colour?", response_format=Colour, max_tokens=3).parsed is None


def test_a_reply_that_a_validator_refuses_is_not_lost(llm):
    class Picky(Colour):
        @field_validator("shade")
        @classmethod
        def _never(cls, shade):
            raise ValueError("too dark")

    reply = llm.generate("A colour?", response_format=Picky, max_tokens=80)
    assert "shade" in json.loads(reply.text)
    with pytest.raises(ValidationError, match="too dark"):
        _ = reply.parsed


def test_logprobs_have_their_text_and_still_unpack(llm):
    reply = llm.generate("Hello", temperature=0, logprobs=2)
    for entry in pickle.loads(pickle.dumps(reply.logprobs)):
        token, _, top = entry
        assert entry.text == llm.tokenizer.piece(token).decode(errors="backslashreplace")
        assert entry.top_texts[0] == entry.text and len(entry.top_texts) == len(top) == 2


def test_logit_bias_bans_and_forces_tokens_and_leaves_logprobs_alone(llm):
    free = llm.generate("Hello", temperature=0, logprobs=2)
    banned = llm.generate("Hello", temperature=0, logprobs=2, logit_bias={free.tokens[0]: -100})
    assert free.tokens[0] not in banned.tokens
    assert banned.logprobs[0][:2] == free.logprobs[0].top[1]
    assert llm.generate("Hello", logit_bias={77: 100}).tokens == [77] * 24


@pytest.mark.parametrize("history", [0, 1000])
def test_lookup_draws_on_earlier_replies_unless_told_not_to(folder, history):
    options = {"seed": 1, "max_tokens": 60, "ignore_eos": True, "dspark_confidence": 0, "pauses": False}
    with forerun.load(folder, threads=1, lookup_history=history, **options) as llm:
        first, second = llm.generate("Hello"), llm.generate("Hello")
    assert first.tokens == second.tokens
    assert (second.stats.accepted_draft > first.stats.accepted_draft + 30) == bool(history)


def test_a_prompts_logprobs_match_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM

    ids = list(range(10, 150))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)
    with forerun.load(folder, backend="reference", quant="none") as llm:
        reply = llm.generate(ids, prompt_logprobs=True, logprobs=1, max_tokens=0)
        assert llm.generate([5], prompt_logprobs=True, max_tokens=0).prompt_logprobs == []
    scores = [each.logprob for each in reply.prompt_logprobs]
    assert scores == pytest.approx(expected[range(139), ids[1:]].tolist(), abs=5e-3)
    best = [each.top[0][1] for each in reply.prompt_logprobs]
    assert best == pytest.approx(expected[:139].max(-1).values.tolist(), abs=5e-3)
    assert (reply.tokens, reply.finish_reason) == ([], "length")


def test_a_suffix_fills_in_the_middle(tmp_path):
    folder = chat_folder("smollm2", tmp_path / "coder")
    codec = json.loads((folder / "tokenizer.json").read_text())
    first = 1 + max(*codec["model"]["vocab"].values(), *(each["id"] for each in codec["added_tokens"]))
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    codec["added_tokens"] += [
        codec["added_tokens"][0] | {"id": first + n, "content": name} for n, name in enumerate(names)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(codec))
    with forerun.load(folder, threads=1, seed=1, max_tokens=30, ignore_eos=True) as llm:
        by_hand = "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"
        expected = llm.generate(by_hand, raw_prompt=True, speculate=False)
        assert llm.generate("def f(", suffix="): pass").tokens == expected.tokens


def test_async_calls_share_steps_and_give_the_same_replies(llm):
    async def streamed(prompt):
        return "".join([piece async for piece in llm.stream(prompt)])

    async def together():
        return await asyncio.gather(llm.agenerate("one"), streamed("two"), llm.agenerate("three"))

    one, two, three = asyncio.run(together())
    assert [one.text, two, three.text] == [each.text for each in llm.generate_many(["one", "two", "three"])]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tools": TOOLS[0]}, forerun.PromptError, "must be a list"),
        ({"tools": [len]}, forerun.PromptError, "tool 1 must be"),
        ({"tools": TOOLS, "tool_choice": "radio"}, forerun.PromptError, "radio"),
        ({"tool_choice": "required"}, forerun.PromptError, "no tool to call"),
        ({"tool_choice": 3}, forerun.SettingsError, "tool_choice must be"),
        ({"response_format": "json"}, forerun.SettingsError, "response_format must be"),
        ({"thinking_budget": -1}, forerun.SettingsError, "thinking_budget"),
        ({"logit_bias": {288: 1}}, forerun.SettingsError, "0 to 287"),
        ({"logit_bias": {"5": 1}}, forerun.SettingsError, "'5'"),
        ({"logit_bias": {5: "much"}}, forerun.SettingsError, "a number"),
        ({"suffix": "end"}, forerun.PromptError, "filling in the middle"),
    ],
    ids=range(11),
)
def test_bad_options_are_refused_by_name(llm, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate("Hello", **options)


def test_the_models_own_sampling_defaults_lie_below_the_users(tmp_path):
    folder = chat_folder("smollm2", tmp_path / "tiny")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.3, "top_k": 20}')
    with forerun.load(folder, threads=1, top_k=5) as llm:
        assert (llm.settings.temperature, llm.settings.top_k) == (0.3, 5)


def test_tokens_that_the_models_files_suppress_are_never_drawn(tmp_path):
    folder = chat_folder("smollm2", tmp_path / "tiny")
    options = {"threads": 1, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    with forerun.load(folder, **options) as llm:
        usual = llm.generate("Hello").tokens
        expected = llm.generate("Hello", logit_bias=dict.fromkeys(usual, -1000)).tokens
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*usual, 10**9]}))
    with forerun.load(folder, **options) as llm:
        assert llm.generate("Hello").tokens == expected != usual
        assert llm.generate("Hello", logit_bias={usual[0]: 0}).tokens[0] == usual[0]
