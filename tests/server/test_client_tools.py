"""Tools that the client runs, changes to the tools, and the histories that clients replay."""

import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion

from tests.server.test_apis import FUNCTION, HI, TOOL, each_way, message, respond
from tests.support.chats import WEATHER, chat_folder, chat_model, spelled
from tests.support.scripted import Scripted
from tests.support.serving import events, served_here

CLOCK = {"type": "function", "name": "clock"}
PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-old\n+new\n"}
EXITED = {"stdout": "RESULT", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}


@pytest.fixture
def asked(server, monkeypatch):
    """The query that a body comes to."""
    heard, prepare = [], server.model.prepare
    monkeypatch.setattr(server.model, "prepare", lambda query: heard.append(query) or prepare(query))

    def ask(path, **fields):
        reply = server.http.post(f"/v1/{path}", json={"max_tokens": 0, "max_output_tokens": 0, **fields})
        assert reply.status_code == 200, reply.text
        return heard.pop()

    return ask


def names(query):
    return [tool.name for tool in query.tools]


@each_way
@pytest.mark.parametrize(
    ("tool", "arguments", "wire", "result"),
    [
        (
            {"type": "shell"},
            {"commands": ["ls MARK"]},
            {"action": {"commands": ["ls MARK"]}},
            {"output": [EXITED]},
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls", "MARK"]},
            {"action": {"type": "exec", "env": {}, "command": ["ls", "MARK"]}},
            {"output": "RESULT"},
        ),
        (
            {"type": "apply_patch"},
            PATCH | {"path": "MARK"},
            {"operation": PATCH | {"path": "MARK"}},
            {"status": "failed", "output": "RESULT"},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            {"query": "MARK"},
            {"arguments": {"query": "MARK"}, "execution": "client"},
            {"type": "tool_search_output", "execution": "client", "tools": [CLOCK | {"name": "RESULT"}]},
        ),
    ],
    ids=lambda value: value.get("type", ""),
)
def test_openais_are_called_and_replayed_in_their_own_form(server, stream, tool, arguments, wire, result):
    kind = tool["type"]
    server.script.lines += [spelled("qwen3", (kind, arguments)), "Done."]
    [call] = respond(
        server,
        stream,
        tools=[tool],
        tool_choice={"type": kind} if kind in ("shell", "apply_patch") else "required",
        reasoning={"effort": "none"},
    ).output
    assert call.to_dict().items() >= {"type": f"{kind}_call", "status": "completed", **wire}.items()
    assert f'"name": "{kind}"' in server.script.prompts[-1]

    key = "id" if kind == "local_shell" else "call_id"
    history = [*HI, call.to_dict(), {"type": f"{kind}_call_output", key: call.call_id, **result}]
    respond(server, stream, tools=[tool], input=history)
    replayed = server.script.prompts[-1].partition("Hi<|im_end|>")[2]
    assert json.dumps({"name": kind, "arguments": arguments}) in replayed
    assert "RESULT" in replayed
    assert {"shell": "[exit code 3]", "apply_patch": "Error: "}.get(kind, "") in replayed


@each_way
@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_line": 0, "insert_text": "b"},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_anthropics_are_shown_and_called(server, stream, kind, name, arguments):
    server.script.lines.append(spelled("qwen3", (name, arguments)))
    reply = message(server, stream, tools=[{"type": kind, "name": name}])
    [call] = Message.model_validate(reply.to_dict()).content
    assert (call.name, call.input, reply.stop_reason) == (name, arguments, "tool_use")
    assert all(f'"{key}"' in server.script.prompts[-1] for key in (name, *arguments))


def test_tool_choice_none_bars_calls_after_earlier_ones(asked):
    call = {"name": "clock", "arguments": "{}"}
    chat = [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "Noon."}]
    items = [{"type": "function_call", **call}, {"type": "function_call_output", "output": "Noon."}]
    blocks = [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "clock"}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "Noon."}]},
    ]
    for choice in "none", "auto":
        queries = [
            asked("chat/completions", messages=[*HI, *chat], tool_choice=choice),
            asked("responses", input=[*HI, *items], tool_choice=choice),
            asked("messages", messages=[*HI, *blocks], tool_choice={"type": choice}),
        ]
        assert [query.must_not_call for query in queries] == [choice == "none"] * 3


def test_a_custom_tool_in_chat(server):
    tools = [WEATHER.described(), {"type": "custom", "custom": {"name": "sql", "description": "A query."}}]
    said = spelled("qwen3", ("sql", {"input": 'SELECT "é"'}), ("weather", {"zip": "1", "days": 1}))
    server.script.lines += [said, said, said, "Done."]
    body = {"messages": HI, "tools": tools}
    whole = ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=body).json())
    custom, function = whole.choices[0].message.tool_calls
    assert (custom.custom.name, custom.custom.input, function.function.name) == (
        "sql",
        'SELECT "é"',
        "weather",
    )

    chunks = events(server.http.post("/v1/chat/completions", json=body | {"stream": True}))
    first, *rest = (call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ()))
    assert (first["index"], first["type"], first["custom"]) == (0, "custom", custom.custom.to_dict())
    assert {call["index"] for call in rest} == {1}

    [cut] = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 54}).json()["choices"]
    assert (cut["finish_reason"], "tool_calls" in cut["message"]) == ("length", False)

    history = [
        *HI,
        whole.choices[0].message.to_dict(),
        {"role": "tool", "tool_call_id": custom.id, "content": "7"},
    ]
    assert server.http.post("/v1/chat/completions", json=body | {"messages": history}).status_code == 200
    assert "SELECT" in server.script.prompts[-1]


def test_items_change_the_tools_the_effort_and_the_format(asked):
    def after(*items):
        space = {"type": "namespace", "name": "sky", "tools": [FUNCTION]}
        return asked("responses", tools=[CLOCK, space], input=[*HI, *items])

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    added, sky = (
        {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]},
        {"type": "namespace", "name": "sky"},
    )
    assert names(after(added)) == ["clock", "sky.weather", "weather"]
    assert names(after(update(remove=[sky]))) == ["clock"]
    assert names(after(update(remove=[sky, CLOCK]), update(add=[{"reference": sky}]))) == ["sky.weather"]
    assert names(after(update(replace=[{"definition": {"type": "shell"}}]))) == ["shell"]
    wanted = {"type": "json_schema", "name": "n", "schema": {"const": 1}}
    query = after(
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": {"format": wanted}}
    )
    assert (query.variables["reasoning_effort"], query.schema) == ("low", {"const": 1})


def test_blocks_change_the_tools_and_the_history(asked):
    def after(*messages):
        return asked("messages", tools=[TOOL], messages=[{"role": "user", "content": "OLD"}, *messages, *HI])

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    removal = change("removal", type="tool_reference", name="weather")
    bash = change("addition", type="tool_definition", definition={"type": "bash_20250124", "name": "bash"})
    assert names(after(removal, bash)) == ["bash"]
    assert names(after(removal, change("addition", type="tool_reference", name="weather"))) == ["weather"]

    def texts(*messages):
        return " ".join(turn.text for turn in after(*messages).turns)

    assert "BRIEF" not in texts({"role": "system", "content": "BRIEF", "clear_at": "next_user_message"})
    compacted = texts({"role": "assistant", "content": [{"type": "compaction", "content": "SUMMARY"}]})
    assert ("SUMMARY" in compacted, "OLD" in compacted) == (True, False)
    found = {"type": "tool_search_tool_search_result", "tool_references": []}
    searched = [
        {"type": "tool_search_tool_result", "tool_use_id": "1", "content": found},
        {"type": "text", "text": "KEPT"},
    ]
    assert "KEPT" in texts({"role": "assistant", "content": searched})


def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path):
    folder = chat_folder("qwen3", tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('no') }}{% endif %}EFFORT {{ reasoning_effort }}." + config["chat_template"]
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    bodies = {
        "/v1/chat/completions": {"reasoning_effort": "high"},
        "/v1/responses": {"reasoning": {"effort": "high"}},
        "/v1/messages": {"output_config": {"effort": "high"}},
        "/api/chat": {"model": "m", "think": "high", "options": {"num_predict": 1}},
    }
    with chat_model(folder, backend="reference", context=128) as model, served_here(model) as client:
        script, shared = (
            Scripted(model),
            {"messages": HI, "input": HI, "max_tokens": 0, "max_output_tokens": 0},
        )
        assert [client.post(path, json=shared | body).status_code for path, body in bodies.items()] == [
            200
        ] * 4
    assert [prompt.partition(".")[0] for prompt in script.prompts] == ["EFFORT xhigh"] * 4


def test_no_output_only_warms_the_cache(server):
    system = "Warm this. " * 40
    first = message(server, False, system=system, max_tokens=0)
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(server, True, system=system, max_tokens=1).usage.cache_read_input_tokens >= 384
    assert respond(server, True, prompt_cache_options={"prewarm": True}).usage.output_tokens == 0
