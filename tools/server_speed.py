"""Time the server: one stream against `run`, eight clients against llama-server, and a second turn's start.

    python -m tools.server_speed MODEL.gguf [--llama-server PATH] [--rounds 3] [--only stream,clients,turn]

Greedy, on the prompts of `forerun bench spec`. The sides alternate; a ratio is the rounds' median.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import forerun
from tests.support.serving import Served, client_for, events, eventually

WORKLOADS = Path(forerun.__file__).parent / "bench" / "workloads.jsonl"
PROMPTS = [json.loads(line)["prompt"] for line in WORKLOADS.read_text(encoding="utf-8").splitlines()]
TOKENS = 128
CONTEXT = 8192
CLIENTS = 8


def user(text):
    return {"role": "user", "content": text}


def stream(client, messages, tokens=TOKENS):
    """The text, its usage, and the seconds to its first and last piece."""
    body = {"messages": messages, "temperature": 0, "max_tokens": tokens, "stream": True}
    started, times, text = time.perf_counter(), [], ""
    options = {"stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/chat/completions", json=body | options) as reply:
        for event in events(reply.raise_for_status()):
            if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                text += piece
                times.append(time.perf_counter() - started)
    return text, event["usage"], times[0], time.perf_counter() - started


def serve(arguments):
    return Served("-m", arguments.model, "-c", CONTEXT, "--lookup-history", 0)


@contextlib.contextmanager
def serve_peer(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["-m", arguments.model, "--host", "127.0.0.1", "--port", port, "-c", CONTEXT, "-np", CLIENTS]
    command = [arguments.llama_server, *map(str, flags)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with client_for(f"http://127.0.0.1:{port}", headers={"connection": "close"}) as client:

            def ready():
                assert process.poll() is None, "llama-server has exited"
                with contextlib.suppress(httpx.TransportError):
                    return client.get("/health").is_success

            eventually(ready)
            yield client
    finally:
        process.kill()
        process.wait()


def one_stream(arguments):
    """Tokens a second after the first: at the client, and by the engine's own clock in the call that
    `run --json` makes. The two take turns at each prompt, since a machine's speed drifts."""
    tokens = direct = served_seconds = 0
    with serve(arguments) as served, forerun.load(arguments.model, context=CONTEXT) as llm:
        for prompt in PROMPTS:
            done = llm.generate(prompt, temperature=0, max_tokens=TOKENS)
            text, _, first, last = stream(served.client, [user(prompt)])
            assert text == done.text
            tokens += len(done.tokens) - 1
            direct += (len(done.tokens) - 1) / done.stats.gen_tps
            served_seconds += last - first
    return tokens / served_seconds, tokens / direct


def many_clients(arguments):
    """Generated tokens a second in all, with the prompts' time included."""

    def throughput(client):
        stream(client, [user("Warm up.")], 8)
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = list(pool.map(lambda prompt: stream(client, [user(prompt)]), PROMPTS))
        return sum(usage["completion_tokens"] for _, usage, *_ in replies) / (time.perf_counter() - started)

    with serve(arguments) as served:
        ours = throughput(served.client)
    with serve_peer(arguments) as client:
        return ours, throughput(client)


def second_turn(arguments):
    """Seconds until a second turn of about 2,000 tokens starts: in a new server, and after its first turn."""
    with serve(arguments) as served:

        def count(messages):
            return served.client.post("/v1/messages/count_tokens", json={"messages": messages}).json()[
                "input_tokens"
            ]

        lines = iter("\n".join(PROMPTS * 9).splitlines())
        first = "Here are some requests.\n"
        while count([user(first)]) < 1960:
            first += next(lines) + "\n"
        reply = stream(served.client, [user(first)], 16)[0]
        messages = [
            user(first),
            {"role": "assistant", "content": reply},
            user("Which of them is the shortest?"),
        ]
        text, usage, warm, _ = stream(served.client, messages, 8)
    with serve(arguments) as served:
        same, _, cold, _ = stream(served.client, messages, 8)
    assert same == text
    print(f"  {usage['prompt_tokens']} tokens, {usage['prompt_tokens_details']['cached_tokens']} cached")
    return cold, warm


MEASURES = {
    "stream": (one_stream, "t/s through HTTP / in run"),
    "clients": (many_clients, "t/s of Forerun / llama-server"),
    "turn": (second_turn, "s cold / cached"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default=",".join(MEASURES))
    arguments = parser.parse_args()
    for name in arguments.only.split(","):
        measure, units = MEASURES[name]
        ratios = []
        for _ in range(arguments.rounds):
            top, bottom = measure(arguments)
            ratios.append(top / bottom)
            print(f"  {top:.3f} / {bottom:.3f} {units}", flush=True)
        print(f"{name}: {statistics.median(ratios):.3f}x")


if __name__ == "__main__":
    main()
