"""Several choices, biases, echoes, suffixes, budgets, traces and tokens, on the wire."""

import json

import pytest
import tokenizers

from forerun.server.apis.responses import store
from tests.server.test_apis import HI, each_way, message, respond
from tests.support.chats import chat_folder, chat_model
from tests.support.scripted import Scripted
from tests.support.serving import events, served_here

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUIET = {"messages": HI, "reasoning_effort": "none"}


def completed(client, stream=False, **fields):
    """The choices in order, with those of a stream put together, and the usage."""
    body = {"max_tokens": 12, "stream": stream, "stream_options": {"include_usage": True}, **fields}
    reply = client.post(TEXT, json=body)
    assert reply.status_code == 200, reply.text
    chunks, choices = list(events(reply)) if stream else [reply.json()], {}
    for piece in (each for chunk in chunks for each in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {"text": ""})
        choice["text"] += piece["text"]
        choice["finish_reason"] = piece["finish_reason"]
        for name, column in (piece["logprobs"] or {}).items():
            choice.setdefault(name, []).extend(column)
    return [choices[index] for index in range(len(choices))], chunks[-1]["usage"]


@each_way
def test_each_choice_is_what_its_prompt_and_seed_would_get_alone(server, stream):
    prompts, shared = ["One", "Two two", "Three", "Four"], {"logprobs": 1}
    choices, usage = completed(
        server.http, stream, prompt=prompts, n=3, seed=4, **shared
    )  # more than fit a step
    alone = [
        completed(server.http, prompt=prompt, seed=seed, **shared) for prompt in prompts for seed in (4, 5, 6)
    ]
    assert choices == [choice for [choice], _ in alone]
    assert len({choice["text"] for choice in choices}) == 12
    assert usage["prompt_tokens"] == sum(each["prompt_tokens"] for _, each in alone[::3])
    assert usage["completion_tokens"] == sum(each["completion_tokens"] for _, each in alone)


def test_a_chat_has_several_choices_and_one_seed_that_replays_them(server):
    def said(reply):
        return [choice.message.content for choice in reply.choices]

    fields = {"model": "any", "n": 2, "max_tokens": 8, "logit_bias": {"2": -100}, **QUIET}
    first = server.openai.chat.completions.create(**fields)
    with server.openai.chat.completions.stream(seed=first.speculation["seed"], **fields) as chunks:
        assert said(chunks.until_done().current_completion_snapshot) == said(first)
    assert said(first)[0] != said(first)[1]


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_a_bias_forces_and_forbids(server, draft):
    [x] = server.model.tokenizer.encode("x", bos=False)
    fields = {"prompt": "x" * 20, "seed": 1, "speculation": {"draft": draft}, "logprobs": 0}
    assert completed(server.http, logit_bias={x: 100}, **fields)[0][0]["text"] == "x" * 12
    fields["temperature"] = 0
    others = {token: -100 for token in range(288) if token != x}
    assert completed(server.http, logit_bias=list(others.items()), **fields)[0][0]["text"] == "x" * 12


@each_way
def test_an_echo_scores_the_prompt_as_it_was_scored_when_it_was_drawn(server, stream):
    letters = dict.fromkeys(server.model.tokenizer.encode("abcdfgjk", bos=False), 100)
    [drawn], _ = completed(server.http, prompt="Say", seed=1, logprobs=2, logit_bias=letters)
    text = "Say" + drawn["text"]
    for prompt in (text, server.model.tokenizer.encode(text)):
        [echo], usage = completed(server.http, stream, prompt=prompt, echo=True, logprobs=2, max_tokens=0)
        assert (echo["text"], usage["completion_tokens"]) == (text, 0)
        assert (echo["tokens"], echo["text_offset"]) == (list(text), list(range(len(text))))
        assert echo["token_logprobs"][0] is echo["top_logprobs"][0] is None
        assert echo["token_logprobs"][3:] == pytest.approx(drawn["token_logprobs"], abs=1e-5)
    [longer], _ = completed(
        server.http, stream, prompt="Say", echo=True, seed=1, logprobs=2, logit_bias=letters
    )
    assert (longer["text"], longer["tokens"]) == (text, list(text))


def test_a_suffix_needs_a_model_that_fills_in_the_middle(server, tmp_path):
    assert "cannot take a suffix" in server.http.post(TEXT, json={"prompt": "a", "suffix": "b"}).text
    file = chat_folder("qwen3", tmp_path) / "tokenizer.json"
    vocabulary = tokenizers.Tokenizer.from_file(str(file))
    vocabulary.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    vocabulary.save(str(file))
    with chat_model(tmp_path, backend="reference", context=64) as model, served_here(model) as client:
        script = Scripted(model)
        completed(client, prompt="a", suffix="b", max_tokens=1)
        client.post(
            "/api/generate", json={"model": "m", "prompt": "a", "suffix": "b", "options": {"num_predict": 1}}
        )
        assert "insert" in client.post("/api/show", json={"model": "m"}).json()["capabilities"]
    assert script.prompts == ["<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"] * 2


def test_a_budget_closes_the_thought(serving):
    """This template opens a thought, and random weights would never close it."""
    server = serving("qwen3.5")
    letters = dict.fromkeys(server.model.tokenizer.encode("abc", bos=False), 100)
    fields = {"logit_bias": letters, "seed": 1}
    assert [block.type for block in message(server, False, max_tokens=40, extra_body=fields).content] == [
        "thinking"
    ]
    budget = {"type": "enabled", "budget_tokens": 5}
    thought, text = message(server, True, max_tokens=40, thinking=budget, extra_body=fields).content
    assert (len(thought.thinking), bool(text.text)) == (5, True)
    body = {"messages": HI, "max_tokens": 40, "thinking_budget_tokens": 5, **fields}
    assert (
        server.http.post(CHAT, json=body).json()["choices"][0]["message"]["reasoning_content"]
        == thought.thinking
    )
    assert respond(server, False, max_output_tokens=40, thinking_budget=5, **fields).output_text == text.text


def test_a_trace_names_the_drafter_of_each_piece_and_changes_no_token(server):
    letters = dict.fromkeys(server.model.tokenizer.encode("a", bos=False), 100)
    body = QUIET | {
        "max_tokens": 60,
        "seed": 3,
        "logit_bias": letters,
        "speculation": {"dspark_confidence": 0},
    }
    chunks = list(events(server.http.post(CHAT, json=body | {"stream": True, "trace": True})))
    traces = [chunk["trace"] for chunk in chunks if "trace" in chunk]
    texts, drafters = zip(*(piece for trace in traces for piece in trace["pieces"]), strict=True)
    assert "".join(texts) == server.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]
    assert drafters.count("lookup") == chunks[-1]["speculation"]["accepted_draft"] > 0
    assert (traces[-1]["tokens"], traces[0]["seed"]) == (60, 3)


def test_tokens_both_ways(server, folder):
    def post(path, **fields):
        return server.http.post(path, json=fields).json()

    text = "the é<|im_end|>"
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert post("/tokenize", content=text)["tokens"] == post("/tokenize", prompt=text)["tokens"] == expected
    assert post("/detokenize", tokens=expected)["content"] == text
    pieces = [each["piece"] for each in post("/tokenize", content="aé", with_pieces=True)["tokens"]]
    assert pieces == ["a", [0xC3], [0xA9]]
    assert (
        post("/tokenize", messages=HI)["count"]
        == post(CHAT, messages=HI, max_tokens=0)["usage"]["prompt_tokens"]
    )
    for path, fields in (
        ("/detokenize", {"tokens": [-1]}),
        ("/tokenize", {"text": "a"}),
        ("/tokenize", {"content": "a" * 2**21}),
    ):
        assert server.http.post(path, json=fields).status_code == 400


def test_the_store_of_responses_drops_the_least_recently_used(server, monkeypatch):
    def ask(**fields):
        return respond(server, False, max_output_tokens=0, **fields)

    def kept(response):
        return server.http.get(f"/v1/responses/{response.id}").status_code == 200

    size = len(json.dumps(ask().to_dict()))
    monkeypatch.setattr(store, "MAX_BYTES", int(2.5 * size))
    first, second = ask(), ask()
    assert kept(first)
    assert [kept(each) for each in (ask(), second, first)] == [True, False, True]
    monkeypatch.setattr(store, "MAX_HISTORY_BYTES", size)
    assert not ask(input="x" * size).to_dict()["store"]
