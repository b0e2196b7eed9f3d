"""A scripted thought, call, result and answer through each API: under small templates, and the real ones."""

import json
from dataclasses import replace

import pytest

from forerun.text import Tokenizer
from forerun.text.tools import Call, Turn, detect_dialect, encode_turns
from forerun.text.tools.constraint import Grammars
from tests.support.chats import CLOCK, TEMPLATES, WEATHER, WEATHER_SCHEMA, chat_model
from tests.support.dialects import SPEAKERS, allowed, check_history, read
from tests.support.scripted import Scripted
from tests.support.serving import served_here

ARGUMENTS = {"zip": "02134", "days": 3}
QUESTION = {"role": "user", "content": "Rain?"}


def chat(post):
    fields = {"tools": [WEATHER.described()], "reasoning_effort": "medium"}
    message = post("/v1/chat/completions", messages=[QUESTION], **fields)["choices"][0]["message"]
    [call] = message["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "SUNNY"}
    yield (
        message.get("reasoning_content"),
        call["function"]["name"],
        json.loads(call["function"]["arguments"]),
    )
    yield post("/v1/chat/completions", messages=[QUESTION, message, result], **fields)["choices"][0][
        "message"
    ]["content"]


def responses(post):
    fields = {
        "tools": [{"type": "function", **WEATHER.described()["function"]}],
        "reasoning": {"effort": "medium"},
    }
    *thoughts, call = output = post("/v1/responses", input=[QUESTION], **fields)["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "SUNNY"}
    yield thoughts[0]["content"][0]["text"] if thoughts else None, call["name"], json.loads(call["arguments"])
    yield post("/v1/responses", input=[QUESTION, *output, result], **fields)["output"][-1]["content"][0][
        "text"
    ]


def messages(post):
    tool = {"name": "weather", "description": "The forecast.", "input_schema": WEATHER_SCHEMA}
    fields = {"tools": [tool], "thinking": {"type": "adaptive"}, "max_tokens": 2000}
    *thoughts, call = content = post("/v1/messages", messages=[QUESTION], **fields)["content"]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "SUNNY"}
    history = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    yield thoughts[0]["thinking"] if thoughts else None, call["name"], call["input"]
    yield post("/v1/messages", messages=history, **fields)["content"][-1]["text"]


def check_round_trips(speaker, folder, thinks):
    with chat_model(folder) as model, served_here(model) as client:
        script = Scripted(model)

        def post(route, **body):
            reply = client.post(route, json={"model": "any", **body})
            assert reply.status_code == 200, reply.text
            return reply.json()

        def say(turns, **parts):
            state = encode_turns(
                model.tokenizer, speaker.dialect, turns, [WEATHER], {"enable_thinking": True}
            ).thinking
            reply = speaker.reply("Hm." * (state != "no"), **parts)
            script.lines.append(reply[reply.index("Hm.") :] if state == "open" else reply)

        asked = [Turn("user", "Rain?")]
        for api in (chat, responses, messages):
            steps = api(post)
            say(asked, calls=[("weather", ARGUMENTS)])
            assert next(steps) == ("Hm." if thinks else None, "weather", ARGUMENTS)
            assert "The forecast." in script.prompts[-1]
            say(
                [*asked, Turn("assistant", calls=[Call("a", "weather", ARGUMENTS)]), Turn("tool", "SUNNY")],
                text="No.",
            )
            assert next(steps) == "No."
            assert script.prompts[-1].index("02134") < script.prompts[-1].index("SUNNY")


@pytest.mark.parametrize("name", [name for name in SPEAKERS if name not in TEMPLATES])
def test_under_a_small_template(tmp_path, name):
    """The server's own tests cover the dialects of `TEMPLATES`."""
    speaker = SPEAKERS[name]
    check_round_trips(
        speaker, speaker.folder(tmp_path), thinks=name not in ("phi4", "mistral", "mistral-list")
    )


# By the name of llama.cpp's file: the dialect, and whether the model thinks.
REAL = {
    "Qwen-Qwen2.5-7B-Instruct": ("qwen3", False),
    "Qwen-Qwen3-0.6B": ("qwen3", True),
    "ibm-granite-granite-4.0": ("qwen3", False),
    "Qwen3.5-4B": ("qwen3.5", True),
    "Qwen3-Coder": ("qwen3.5", False),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", False),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", False),
    "HuggingFaceTB-SmolLM3-3B": ("smollm3", True),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite3", True),
    "google-gemma-2-2b-it": ("smollm2", False),
    "microsoft-Phi-3.5-mini-instruct": ("smollm2", False),
    "google-gemma-4-31B-it": ("gemma4", True),
    "openai-gpt-oss-120b": ("harmony", True),
    "GLM-4.6": ("glm4.5", True),
    "GLM-4.7-Flash": ("glm4.7", True),
    "muse-glimmer": ("muse", True),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral-list", False),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", False),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", False),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-thinking", True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-r1", True),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-r1", True),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek3.1", True),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek3.2", True),
    "deepseek-ai-DeepSeek-V4": ("deepseek4", True),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("deepseek4", True),
}
TOOLS_MOVE = ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506")
"""These put the tools before the last message of the user's."""


@pytest.fixture(params=REAL)
def real(request, peer_models, tmp_path):
    source = (peer_models / "templates" / f"{request.param}.jinja").read_text(encoding="utf-8")
    name, thinks = REAL[request.param]
    assert detect_dialect(source).name == name
    return request.param, SPEAKERS[name], SPEAKERS[name].folder(tmp_path, source), thinks


def test_under_a_real_template(real):
    _, speaker, folder, thinks = real
    check_round_trips(speaker, folder, thinks)


def test_what_a_real_template_writes_is_allowed_and_read_back(real):
    file, speaker, folder, _ = real
    tokenizer, dialect = Tokenizer.from_folder(folder), speaker.dialect
    check_history(tokenizer, dialect, keeps_prefix=file not in TOOLS_MOVE)

    arguments = {"zip": "ZIP", "days": 3, "metric": True, "hours": [6, 18]}
    calls = [("weather", arguments), ("clock", {})][: 1 + speaker.parallel]
    turns = [Turn("user", "Rain?"), Turn("assistant", calls=[Call("", *call) for call in calls])]
    text = tokenizer.decode(encode_turns(tokenizer, dialect, turns, [WEATHER, CLOCK]).ids, controls=True)
    start = " to=functions" if dialect.name == "harmony" else speaker.calls(calls).partition("weather")[0]
    reply = text[text.rindex(start, 0, text.index("ZIP")) :]
    shape = speaker.shape(tools=[WEATHER, CLOCK])
    assert read(shape, reply)[: len(calls)] == calls
    for each in (shape, replace(shape, must_call=True)):
        constraint, taken = Grammars(tokenizer, 288).constrain(each), []
        for token in tokenizer.encode(reply, bos=False):
            ended = bool(tokenizer.stop_ids.intersection(allowed(constraint.masks([])[0])))
            if ended and read(shape, tokenizer.decode(taken, controls=True)) == calls:
                break
            assert constraint.advance(token), (tokenizer.decode(taken), constraint.check())
            taken.append(token)
        else:
            pytest.fail(f"the grammar lets it end nowhere: {reply}")
