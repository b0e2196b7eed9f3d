"""Each API, through its official client, with a model whose words are scripted."""

import json

import jsonschema
import openai
import pytest
from anthropic import BadRequestError
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from forerun.generation.chat import Query
from tests.support.chats import CLOCK, TEMPLATES, WEATHER, WEATHER_SCHEMA, spelled
from tests.support.serving import events

HI = [{"role": "user", "content": "Hi"}]
ARGUMENTS = {"zip": '02134 "é"\n', "days": 3}
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = spelled("qwen3", ("weather", ARGUMENTS))
FUNCTION = {"type": "function", **WEATHER.described()["function"]}
TOOL = {"name": "weather", "input_schema": WEATHER_SCHEMA}
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def chat(server, stream, **fields):
    fields = {"model": "any", "messages": HI, **fields}
    if not stream:
        return server.openai.chat.completions.create(**fields)
    with server.openai.chat.completions.stream(stream_options={"include_usage": True}, **fields) as chunks:
        return chunks.until_done().current_completion_snapshot


def message(server, stream, **fields):
    fields = {"model": "any", "messages": HI, "max_tokens": 2000, **fields}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as pieces:
        return pieces.get_final_message()


def respond(server, stream, **fields):
    """Checked against the client's own types, which it would not do itself."""
    fields = {"input": "Hi", "stream": stream, **fields}
    reply = server.http.post("/v1/responses", json=fields)
    assert reply.status_code == 200, reply.text
    if not stream:
        return Response.model_validate(reply.json())
    heard = TypeAdapter(list[ResponseStreamEvent]).validate_python(events(reply))
    assert [each.sequence_number for each in heard] == list(range(len(heard)))
    final = heard[-1].response
    for stage in ("added", "done"):
        items = [each.item for each in heard if each.type == f"response.output_item.{stage}"]
        assert [item.id for item in items] == [item.id for item in final.output]
    for item in final.output:
        if item.type.endswith("_call") and not hasattr(item, "name"):  # it has no deltas
            continue
        text = "".join(
            each.delta for each in heard if each.type.endswith(".delta") and each.item_id == item.id
        )
        said = item.model_dump()
        assert text == (
            said["content"][0]["text"] if "content" in said else said.get("arguments", said.get("input"))
        )
    return final


@each_way
@pytest.mark.parametrize("dialect", TEMPLATES)
def test_a_tool_round_trip_in_chat(serving, dialect, stream):
    server = serving(dialect)
    thought = {"qwen3": THOUGHT, "qwen3.5": "Hm.\n</think>\n\n", "deepseek4": "Hm.</think>\n\n"}.get(
        dialect, ""
    )
    calls = [("weather", ARGUMENTS), ("weather", {"zip": "2", "days": 1})][: 1 if dialect == "llama3" else 2]
    server.script.lines += [thought + spelled(dialect, *calls), thought + "Sunny."]
    [choice] = chat(server, stream, tools=[WEATHER.described()]).choices
    said = choice.message
    assert (choice.finish_reason, said.content or None) == ("tool_calls", None)
    assert [(each.function.name, json.loads(each.function.arguments)) for each in said.tool_calls] == calls
    assert len({each.id for each in said.tool_calls}) == len(calls)
    assert getattr(said, "reasoning_content", "") == "Hm." * bool(thought)

    results = [{"role": "tool", "tool_call_id": each.id, "content": "CLEAR"} for each in said.tool_calls]
    second = chat(server, stream, tools=[WEATHER.described()], messages=[*HI, said.to_dict(), *results])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Sunny.", "stop")
    assert all(word in server.script.prompts[-1] for word in ("02134", "CLEAR", "Hm." * bool(thought)))
    assert second.usage.prompt_tokens > second.usage.prompt_tokens_details.cached_tokens > 300


@each_way
def test_a_tool_round_trip_in_messages(server, stream):
    server.script.lines += [f"{THOUGHT}Looking.\n{CALL}", "Sunny. END never"]
    first = message(server, stream, tools=[TOOL])
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, call.input) == ("Hm.", "Looking.", "weather", ARGUMENTS)
    assert (first.stop_reason, bool(thought.signature)) == ("tool_use", True)

    result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True, "content": "down"}
    said = [block.to_dict() for block in first.content]
    history = [*HI, {"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    second = message(server, stream, tools=[TOOL], messages=history, stop_sequences=[" END"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (
        "Sunny.",
        "stop_sequence",
        " END",
    )
    assert all(word in server.script.prompts[-1] for word in ("Hm.", "02134", "Error: down"))
    counted = server.anthropic.messages.count_tokens(model="any", tools=[TOOL], messages=history).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > 300


@each_way
def test_what_codex_sends(server, stream):
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "G"},
        },
        {"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]},
        {"type": "web_search"},
    ]
    calls = spelled("qwen3", ("apply_patch", {"input": "*** Begin\n"}), ("sky.weather", ARGUMENTS))
    server.script.lines += [f"{THOUGHT}Looking.\n{calls}", "Done."]
    extras = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "text": None,
    }
    first = respond(
        server, stream, instructions="Be good.", tools=tools, reasoning={"effort": "low"}, **extras
    )
    thought, _, patch, weather = first.output
    assert (thought.content[0].text, first.output_text, patch.input) == ("Hm.", "Looking.", "*** Begin\n")
    assert (weather.namespace, weather.name, json.loads(weather.arguments)) == ("sky", "weather", ARGUMENTS)
    assert first.usage.total_tokens == first.usage.input_tokens + first.usage.output_tokens
    assert "web_search" not in server.script.prompts[-1]

    history = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        *(item.to_dict() for item in first.output),
        {"type": "function_call_output", "call_id": weather.call_id, "output": [{"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "PATCHED"},
        {"type": "message", "role": "developer", "content": "LATE"},
    ]
    assert respond(server, stream, input=history, tools=tools).status == "completed"
    prompt = server.script.prompts[-1].partition("Hi<|im_end|>")[2]
    places = [
        prompt.index(word)
        for word in ("Hm.", "Looking.", "Begin", "sky.weather", "PATCHED", "left out", "LATE")
    ]
    assert places == sorted(places)


def test_the_official_client_follows_a_stream_of_responses(server):
    server.script.lines.append(f"{THOUGHT}Looking.\n{CALL}")
    with server.openai.responses.stream(model="any", input="Hi", tools=[FUNCTION]) as stream:
        assert stream.get_final_response().output_text == "Looking."


def test_what_claude_code_sends(server):
    def send(billing):
        server.script.lines.append("Yes.")
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "claude-any",
            "max_tokens": 384000,
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version={billing};"},
                {"type": "text", "text": "You are a helper.", **cached},
            ],
            "messages": [
                *HI,
                {"role": "system", "content": [{"type": "text", "text": "LATE \ud83d", **cached}]},
            ],
            "tools": [TOOL | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
            "output_config": {"effort": "high"},
            "temperature": None,
        }
        reply = server.http.post("/v1/messages?beta=true", content=json.dumps(body))
        assert reply.json()["content"] == [{"type": "text", "text": "Yes."}]
        return reply.json()["usage"]

    send(1)
    assert send(2)["input_tokens"] == 1
    assert "user\nHi\n\nLATE \ufffd<|im_end|>" in server.script.prompts[-1]
    assert [server.http.head(path).status_code for path in ("/", "/api/hello")] == [200, 200]
    assert [each.id for each in server.anthropic.models.list(limit=1000)] == [server.model.name]
    assert [each.id for each in server.openai.models.list()] == [server.model.name]


@each_way
def test_a_call_that_is_cut_off_says_so(server, stream):
    server.script.lines += [CALL, CALL, CALL, spelled("qwen3", ("patch", {"input": "x" * 99})), CALL]
    assert (
        chat(server, stream, tools=[WEATHER.described()], max_tokens=55).choices[0].finish_reason == "length"
    )
    reply = server.http.post(
        "/v1/messages", json={"messages": HI, "tools": [TOOL], "max_tokens": 55, "stream": stream}
    )
    assert '"stop_reason":"max_tokens"' in reply.text
    assert "content_block_stop" not in reply.text if stream else reply.json()["content"] == []
    cut = respond(server, stream, tools=[FUNCTION], max_output_tokens=55)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert (
        respond(server, stream, tools=[{"type": "custom", "name": "patch"}], max_output_tokens=70).output
        == []
    )
    assert chat(server, stream, tools=[WEATHER.described()], stop="days").choices[0].finish_reason == "length"


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_are_held_to_schemas_and_forced_calls(server, seed):
    """No script here: only the grammar makes sense of this model."""
    more = {"extra_body": {"seed": seed, "chat_template_kwargs": {"enable_thinking": False}}}
    wanted = {"type": "json_schema", "name": "w", "schema": WEATHER_SCHEMA}
    named = {"type": "function", "function": {"name": "weather"}}
    texts = [
        chat(server, False, response_format={"type": "json_schema", "json_schema": wanted}, **more),
        message(server, True, output_config={"format": wanted}, **more),
        respond(server, True, text={"format": wanted}, **more["extra_body"]),
    ]
    assert texts[0].choices[0].message.content == texts[1].content[0].text == texts[2].output_text
    [call] = (
        chat(server, True, tools=[WEATHER.described()], tool_choice=named, **more)
        .choices[0]
        .message.tool_calls
    )
    [use] = message(
        server, False, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"}, **more
    ).content
    forced = respond(server, False, tools=[FUNCTION], tool_choice="required", **more["extra_body"]).output[0]
    for value in (
        *map(json.loads, (texts[2].output_text, call.function.arguments, forced.arguments)),
        use.input,
    ):
        jsonschema.validate(value, WEATHER_SCHEMA)


def test_streams_hold_back_what_is_unfinished_and_escape_line_separators(server):
    server.script.lines += ["é🦙\u2028\u2029\x85 <thi ST", "a STOP b"]
    for expected in ("é🦙\u2028\u2029\x85 <thi ST", "a "):
        body = {"messages": HI, "stream": True, "stop": "STOP", "speculation": {"draft": "none"}}
        reply = server.http.post(
            "/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}}
        )
        *chunks, usage = events(reply)
        assert reply.content.isascii()
        assert reply.text.endswith("data: [DONE]\n\n")
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected
        assert (usage["choices"], bool(usage["usage"]["completion_tokens"])) == ([], True)


@each_way
@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_logprobs_are_those_of_the_python_interface(server, stream):
    options = {"seed": 5, "max_tokens": 20}
    expected = server.model.prepare(Query(chat=HI, options={"logprobs": 2, **options})).wait().logprobs
    entries = chat(server, stream, logprobs=True, top_logprobs=2, **options).choices[0].logprobs.content
    assert [each.logprob for each in entries] == [each.logprob for each in expected]
    assert [top.logprob for top in entries[3].top_logprobs] == [logprob for _, logprob in expected[3].top]

    raw = server.model.prepare(Query(prompt="Once", options={"logprobs": 1, **options})).wait()
    reply = server.openai.completions.create(
        model="any", prompt=["Once"], logprobs=1, stream=stream, **options
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == raw.text
    found = [each for choice in choices if choice.logprobs for each in choice.logprobs.token_logprobs]
    assert found == [each.logprob for each in raw.logprobs]


def test_thinking_can_be_turned_off_and_a_reply_continued(server):
    chat(server, False, reasoning_effort="none", max_tokens=1)
    message(server, False, thinking={"type": "disabled"}, max_tokens=1)
    assert all(prompt.endswith("</think>\n\n") for prompt in server.script.prompts[-2:])
    chat(
        server, False, messages=[*HI, {"role": "assistant", "content": "Well,", "prefix": True}], max_tokens=1
    )
    assert server.script.prompts[-1].endswith("</think>\n\nWell,")


@pytest.mark.parametrize("length", [5000, 3_000_000])
def test_overflow_is_reported_as_each_client_expects(server, length):
    long = [{"role": "user", "content": "x" * length}]
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, True, messages=long)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        message(server, True, messages=long)
    counted = server.anthropic.messages.count_tokens(model="any", messages=long).input_tokens
    assert counted == pytest.approx(length, rel=0.01)
    *_, failed = events(server.http.post("/v1/responses", json={"input": long, "stream": True}))
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_allowed_tools_narrow_the_calls_and_hosted_ones_are_skipped(server):
    narrowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    reply = server.openai.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[WEATHER.described(), {"type": "web_search"}, CLOCK.described()],
        tool_choice={"type": "allowed_tools", "allowed_tools": narrowed},
        reasoning_effort="none",
        max_tokens=100,
        seed=0,
    )
    assert {call.function.name for call in reply.choices[0].message.tool_calls} == {"clock"}
    assert WEATHER.description in server.script.prompts[-1]


def test_a_schema_holds_even_if_its_type_is_left_out(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none", "max_tokens": 20}
    wanted = {"response_format": {"json_schema": {"schema": {"const": 42}}}}
    reply = server.http.post("/v1/chat/completions", json=body | wanted).json()
    assert reply["choices"][0]["message"]["content"].strip() == "42"


def test_documents_of_text_are_read_and_others_refused(server):
    def ask(*blocks):
        server.anthropic.messages.create(
            model="any", max_tokens=1, messages=[{"role": "user", "content": blocks}]
        )
        return server.script.prompts[-1]

    found = {"type": "search_result", "title": "C", "source": "D", "content": [{"type": "text", "text": "E"}]}
    plain = {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}
    assert "\n\n".join("ABCDE") in ask(plain, found)
    with pytest.raises(BadRequestError, match="reads only text"):
        ask({"type": "document", "source": {"type": "base64", "data": "JVBERg=="}})


@each_way
def test_a_stored_response_stands_for_its_history(server, stream):
    server.script.lines += [f"{THOUGHT}Looking.\n{CALL}", *["Sunny."] * 4]
    first = respond(server, stream, instructions="ONCE", tools=[FUNCTION])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "CLEAR"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = respond(server, stream, previous_response_id=first.id, input=[result])
    respond(server, stream, input=[*HI, *references, result])
    respond(server, stream, input=[*HI, *(item.to_dict() for item in first.output), result])
    assert len(set(server.script.prompts[-3:])) == 1
    assert "ONCE" not in server.script.prompts[-1]

    third = respond(server, stream, previous_response_id=second.id, input="More", store=False)
    assert all(word in server.script.prompts[-1] for word in ("Hi", "02134", "CLEAR", "Sunny.", "More"))
    assert server.openai.responses.retrieve(second.id).output_text == "Sunny."
    server.openai.responses.delete(second.id)
    for gone in (second, third):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            server.openai.responses.create(model="any", input="Hi", previous_response_id=gone.id)
