"""The names that a program can depend on, found by using whichever Forerun is on the path.

`PYTHONPATH=RELEASE/src python -m tests.released.interface` prints a release's, as the fixture has them. So
this module imports nothing that has moved since the first release, but for `ROWS`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import shlex
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

import forerun
from forerun import cli
from tests.support.serving import Served

RELEASED = Path(__file__).parents[1] / "data" / "released"
MODEL = RELEASED.parent / "qwen2.gguf"
REPEATS = "one two three " * 4
LOOKUP = "--draft lookup --scheduler threshold"

REPORTS = {
    "run": f"run -p '{REPEATS}' -n 8 --seed 1 --logprobs 2 {LOOKUP}",
    "inspect": "inspect",
    "bench roofline --bandwidth": "bench roofline --bandwidth 100",
    "bench roofline": "bench roofline --depth 8 --repeats 1 --probe-mb 1",
    "bench rows": "bench rows --rows 1,2 --depth 8 --repeats 1",
    "bench sweep": f"bench sweep --ctx-start 16 --ctx-max 16 --gen-tokens 4 {LOOKUP}",
    "bench spec": f"bench spec --prompts PROMPTS -n 4 --repeats 1 --seed 1 {LOOKUP}",
    "bench tune": "bench tune --prompts PROMPTS -n 4 --repeats 1 --thread-counts 1 --confidences 0.5",
}

_CHAT = {"messages": [{"role": "user", "content": REPEATS}], "max_tokens": 4, "temperature": 0}
_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOL = {"name": "f", "parameters": _SCHEMA}
_RESPONSE = {"input": REPEATS, "max_output_tokens": 4, "temperature": 0}
REPLIES = {
    "/v1/chat/completions": _CHAT | {"logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": REPEATS, "max_tokens": 4, "temperature": 0, "logprobs": 1},
    "/v1/responses": _RESPONSE,
    "/v1/messages": _CHAT,
}
_ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
CALLS = {
    "/v1/chat/completions": {
        **_CHAT,
        **_ONE_CALL,
        "tools": [{"type": "function", "function": _TOOL}],
        "max_tokens": 1500,  # a random model may write much white space
    },
    "/v1/responses": {
        **_RESPONSE,
        **_ONE_CALL,
        "tools": [{"type": "function", **_TOOL}],
        "max_output_tokens": 1500,
    },
    "/v1/messages": {
        **_CHAT,
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "max_tokens": 1500,
    },
}
OTHER_REQUESTS = {
    "POST /v1/messages/count_tokens": _CHAT,
    "GET /v1/models": None,
    "GET /v1/models/any": None,
    "GET /v1/settings": None,
    "PATCH /v1/settings": {"seed": 1},
    "POST /v1/settings": {"seed": 1},
    "GET /": None,
    "GET /api/hello": None,
    "GET /health": None,
    "HEAD /health": None,
    "GET /no/such/route": None,
}
_KEYED_BY_RESULTS = ("logprobs.top_logprobs", "_hist", "winner")


def fields(value, path=""):
    """The path of each value in some JSON."""
    if isinstance(value, dict) and not path.endswith(_KEYED_BY_RESULTS):
        return {name for key in value for name in fields(value[key], f"{path}.{key}")} or {path[1:]}
    if isinstance(value, list):
        return {name for each in value for name in fields(each, path)} or {path[1:]}
    return {path[1:]}


def flags(command=None, name="forerun"):
    """One that takes a value ends in `=`."""
    command = command or typer.main.get_command(cli.app)
    found = {
        name: {
            flag + "=" * (not getattr(each, "is_flag", False))
            for each in command.params
            for flag in (*each.opts, *each.secondary_opts)
            if flag.startswith("-")
        }
    }
    for word, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{name} {word}")
    return found


def python():
    with forerun.load(MODEL, backend="reference") as llm:
        stream = llm.stream(REPEATS, max_tokens=4, logprobs=1, verbose=True, profile=True)
        reply = stream.result()
        rows = inspect.getmodule(type(llm.settings)).ROWS
        objects = {"LLM": llm, "Stream": stream, "Completion": reply, "Completion.stats": reply.stats}
        objects |= {"Completion.logprobs": reply.logprobs[0], "Completion.cycles": reply.cycles[0]}
        objects |= {"Completion.profile": reply.profile, "Completion.profile.reply": reply.profile.reply}
        found = {name: {each for each in dir(it) if each[0] != "_"} for name, it in objects.items()}
        return found | {
            "__all__": set(forerun.__all__),
            "settings": {each.name for each in dataclasses.fields(llm.settings)},
            "variables": {variable for row in rows.values() for variable in row.variables},
        }


def records(name, folder):
    (prompts := folder / "prompts.jsonl").write_text(json.dumps({"prompt": REPEATS, "family": "one"}))
    arguments = [str(prompts) if word == "PROMPTS" else word for word in shlex.split(REPORTS[name])]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        assert cli._execute([*arguments, "-m", str(MODEL), "--threads", "1", "--json"]) == 0
    return [json.loads(line) for line in output.buffer.getvalue().splitlines()]


def _answer(response):
    found = {f"HTTP{response.status_code}"}
    if response.headers["content-type"].startswith("application/json"):
        return found | (fields(response.json()) if response.content else set())
    for kind, _, rest in (line.partition(": ") for line in response.text.split("\n")):
        if kind in ("event", "data"):
            found |= fields(json.loads(rest)) if rest.startswith("{") else {f"{kind}:{rest}"}
    return found


def server():
    found = {}
    with Served("-m", MODEL, "--backend", "reference", *LOOKUP.split()) as served:
        client = served.client
        for kind, bodies in ("", REPLIES), (" with tools", CALLS):
            for path, body in bodies.items():
                found[f"POST {path}{kind}"] = _answer(client.post(path, json=body))
                stream = {"stream": True, "stream_options": {"include_usage": True}}
                found[f"POST {path}{kind}, streamed"] = _answer(client.post(path, json=body | stream))
        for path in REPLIES:
            found[f"POST {path}, refused"] = _answer(client.post(path, json={}))
        for request, body in OTHER_REQUESTS.items():
            found[request] = _answer(client.request(*request.split(), json=body))
        found["GET /metrics"] = {
            f"{sample.name}{{{','.join(sorted(sample.labels))}}}:{family.type}"
            for family in text_string_to_metric_families(client.get("/metrics").text)
            for sample in family.samples
            if sample.name.startswith("forerun_")
        }
    return found


if __name__ == "__main__":
    parts = {"flags": flags(), "python": python(), "server": server()}
    listed = {part: {key: " ".join(sorted(names[key])) for key in names} for part, names in parts.items()}
    print(json.dumps(listed, indent=1))
