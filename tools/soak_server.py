"""Soak `forerun serve` on loopback with good, bad and abandoned requests; then kill it, and fill its disk.

    python -m tools.soak_server [MODEL] [--requests 500] [--small-disk FOLDER] [--replies-only | --pool-only]

It first checks that a seeded reply is the same however it is served. It ends with a soak of three tiny
models, with room for two.
Without a model it uses tiny random weights. --small-disk is an empty folder on a file system of a few MiB,
which it fills. Exits with 1 if a check fails.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.chats import WEATHER, WEATHER_SCHEMA, chat_folder
from tests.support.serving import Served, eventually, metric, private_store, stored_at
from tests.support.tiny import tiny_folder

PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
KINDS = ("plain",) * 4 + (
    "tools",
    "schema",
    "dropped",
    "dropped",
    "timed out",
    "malformed",
    "oversized",
    "overlong",
)
WORDS = "the of a river stone light morning code test value list open close under before".split()  # noqa: SIM905
ROUNDS = 5

failures = []


def check(name, passed, figure=""):
    print(f"{'ok  ' if passed else 'FAIL'} {name} {figure}", flush=True)
    failures.extend([name] * (not passed))


def body(text, **fields):
    """Every API finds what it needs in this, and ignores the rest."""
    limits = {"max_tokens": 24, "max_output_tokens": 24}
    return {"messages": [{"role": "user", "content": text}], "input": text, **limits, **fields}


def send(client, number):
    chooser = random.Random(number)
    kind, path = chooser.choice(KINDS), chooser.choice(PATHS)
    text = " ".join(chooser.choices(WORDS, k=chooser.randrange(1, 120)))
    text = "word " * chooser.choice((5_000, 400_000)) if kind == "overlong" else text
    fields = body(text, stream=chooser.random() < 0.5, **{"prompt": text} if path == PATHS[1] else {})
    if kind == "tools":
        path, fields = PATHS[0], fields | {"tools": [WEATHER.described()], "tool_choice": "required"}
    elif kind == "schema":
        path, fields = (
            PATHS[0],
            fields | {"response_format": {"type": "json_object", "schema": WEATHER_SCHEMA}},
        )
    elif kind in ("dropped", "timed out"):
        fields |= {
            "stream": kind == "dropped",
            "ignore_eos": True,
            "max_tokens": None,
            "max_output_tokens": None,
        }
    data = json.dumps(fields).encode()
    if kind == "malformed":
        cut = chooser.randrange(len(data))
        data = chooser.choice([data[:cut], data[:cut] + b"\xff", b"[" * 50_000, data.replace(b"24", b'"x"')])
    elif kind == "oversized":
        data = chooser.choice([b" " * (9 << 20), iter([b" " * (1 << 20)] * 9)])
    timeout = 0.05 if kind == "timed out" else 120
    try:
        with client.stream("POST", path, content=data, timeout=timeout) as reply:
            if kind == "dropped":
                for _ in zip(range(chooser.randrange(6)), reply.iter_raw(), strict=False):
                    pass
            elif b"server_error" in reply.read() or b"api_error" in reply.content:
                return kind, 500
            return kind, reply.status_code
    except httpx.TimeoutException:
        return kind, 499 if kind == "timed out" else 599


def time_health(url, connection):
    """In a process of its own, so that it does not wait for the other clients' threads."""
    seconds = []
    with httpx.Client(base_url=url, trust_env=False) as client:
        client.get("/health")
        connection.send("ready")
        while not connection.poll(0.02):
            started = time.perf_counter()
            client.get("/health").raise_for_status()
            seconds.append(time.perf_counter() - started)
    connection.send(seconds)


def soak(flags, requests, cache):
    with Served(*flags, "--kv-disk-dir", cache, "--kv-disk-space-mb", 32) as served:
        outcomes, memory, (ours, theirs) = Counter(), [], multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=time_health, args=(served.url, theirs), daemon=True
        ).start()
        ours.recv()
        with ThreadPoolExecutor(12) as pool:
            for part in range(ROUNDS):
                numbers = range(part, requests, ROUNDS)
                outcomes.update(pool.map(lambda number: send(served.client, number), numbers))
                eventually(lambda: not metric(served.client, "forerun_requests_active"))
                memory.append(psutil.Process(served.process.pid).memory_info().rss >> 20)
        theirs.close()
        ours.send("done")
        seconds = ours.recv()
        time.sleep(0.3)
        print(
            *(f"     {kind}: {count} x {status}" for (kind, status), count in sorted(outcomes.items())),
            sep="\n",
        )
        check("no 5xx", all(status < 500 for _, status in outcomes))
        check("no pages held", not metric(served.client, "forerun_pages_held"))
        check("flat memory", memory[-1] <= 1.05 * memory[1], f"(MiB after each fifth: {memory})")
        times = f"(median {1000 * statistics.median(seconds):.1f} ms, worst {1000 * max(seconds):.0f} ms)"
        check("/health within 100 ms", max(seconds) < 0.1, times)
        check("disk within its budget", sum(path.stat().st_size for path in cache.iterdir()) <= 32 << 20)
        check("a clean exit", served.stop() == 0 and "Traceback" not in "".join(served.notes))


def soak_pool(requests, folder):
    """Every reply must be what a server of its model alone gives. Some clients leave early."""
    names, env = [f"soak/{letter}" for letter in "abc"], private_store(folder)
    flags, expected = ("-c", 1024, "-t", 1), {}

    def said(client, name, number):
        chooser = random.Random(number % 20)
        text = " ".join(chooser.choices(WORDS, k=chooser.randrange(1, 120)))
        if number % 2:
            options = {"seed": number % 20, "num_predict": 24}
            reply = client.post(
                "/api/chat", json=body(text, model=name, options=options, logprobs=True, stream=False)
            )
            return reply.status_code, reply.json().get("logprobs")
        reply = client.post(PATHS[0], json=body(text, model=name, seed=number % 20, logprobs=True))
        return reply.status_code, reply.json().get("choices")

    for seed, name in enumerate(names):
        with Served(
            "-m", tiny_folder("qwen2", stored_at(folder / "cache", name), seed), *flags, env=env
        ) as served:
            expected[name] = [said(served.client, name, number) for number in range(20)]
            size = served.client.get("/api/ps").json()["models"][0]["size"]
    check("the three models differ", len({json.dumps(each) for each in expected.values()}) == 3)

    with Served("--default-model", names[0], "--memory-mb", int(2.5 * size) >> 20, *flags, env=env) as served:

        def ask(number):
            chooser = random.Random(number)
            name = chooser.choice(names)
            if chooser.random() < 0.1:
                with contextlib.suppress(httpx.TimeoutException):
                    endless = body("Count.", model=name, ignore_eos=True, max_tokens=None)
                    served.client.post(PATHS[0], json=endless, timeout=chooser.uniform(0.01, 0.2))
            reply = said(served.client, name, number)
            return (
                reply[0],
                reply == expected[name][number % 20],
                len(served.client.get("/api/ps").json()["models"]),
            )

        outcomes, memory, process = [], [], psutil.Process(served.process.pid)
        with ThreadPoolExecutor(6) as pool:
            for part in range(ROUNDS):
                outcomes += pool.map(ask, range(part, requests, ROUNDS))
                eventually(lambda: not metric(served.client, "forerun_requests_active"))
                memory.append((process.memory_info().rss >> 20, process.num_threads()))
        statuses, same, loaded = zip(*outcomes, strict=True)
        check("no 5xx", set(statuses) == {200} and 'status="5' not in served.client.get("/metrics").text)
        check("the tokens that each would get alone", all(same), f"({sum(same)} of {len(same)})")
        unloads = sum(line.startswith("unloaded ") for line in served.notes)
        check("room for two", max(loaded) == 2 and unloads > 0, f"({unloads} unloads)")
        check(
            "flat memory",
            memory[-1][0] <= 1.05 * memory[1][0],
            f"(MiB and threads after each fifth: {memory})",
        )
        check("a clean exit", served.stop() == 0 and "Traceback" not in "".join(served.notes))


def answer(served, number):
    text = " ".join(random.Random(number).choices(WORDS, k=300))
    reply = served.client.post(PATHS[0], json=body(text, seed=1, logprobs=True)).json()
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def compare_replies(flags, cache):
    """A sampled reply and a forced call, each with its logprobs, however they are served."""
    story = "Write a short story with these words: " + " ".join(random.Random(0).choices(WORDS, k=130))
    forced = {"tools": [WEATHER.described()], "tool_choice": "required"}

    def both(served, **fields):
        fields |= {"seed": 1, "logprobs": True, "max_tokens": 48}
        replies = [
            served.client.post(PATHS[0], json=body(story, **fields, **more)).json() for more in ({}, forced)
        ]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        accepted = [reply["speculation"]["accepted_draft"] for reply in replies]
        return [reply["choices"][0]["logprobs"] for reply in replies], f"(cached {cached}, drafts {accepted})"

    with Served(*flags, "--kv-disk-dir", cache) as served:
        alone, figures = both(served)
        print(f"     alone {figures}")
        ways = {
            "from the cache": both(served),
            "with drafting off": both(served, speculation={"draft": "none"}),
        }
        served.stop()
    with Served(*flags, "--kv-disk-dir", cache) as served:
        ways["after a restart"] = both(served)
    with Served(*flags, "--sequences", 9) as served, contextlib.ExitStack() as others:
        for number in range(8):
            endless = body(f"Count from {number}.", stream=True, ignore_eos=True, max_tokens=None)
            others.enter_context(served.client.stream("POST", PATHS[0], json=endless))
        ways["among 8 others"] = both(served)
    for way, (replies, figures) in ways.items():
        check(f"the same replies {way}", replies == alone, figures)


def kill_during_a_write(flags, cache):
    """Tries until a half-written file is left behind."""
    for number in range(10):
        with Served(*flags, "--kv-disk-dir", cache) as served, ThreadPoolExecutor(1) as pool:
            asking = pool.submit(answer, served, number)
            process = psutil.Process(served.process.pid)
            while not asking.done():
                process.suspend()
                while process.status() != psutil.STATUS_STOPPED:
                    pass
                if any(cache.glob(".*.part")) and any(cache.glob("*.kv")):
                    break
                process.resume()
                time.sleep(0.0002)
            served.process.kill()
        if any(cache.glob(".*.part")):
            break
    check("killed during a write", any(cache.glob(".*.part")))
    with Served(*flags) as plain, Served(*flags, "--kv-disk-dir", cache) as served:
        check("its remains are removed", not any(cache.glob(".*.part")))
        choices, cached = answer(served, number)
        check(
            "the same reply after the kill", choices == answer(plain, number)[0], f"({cached} tokens cached)"
        )


def fill_the_disk(flags, folder):
    filler = folder / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        for _ in range(1024):  # at most 64 MiB, in case the folder is on a real disk
            file.write(bytes(1 << 16))
    with Served(*flags) as plain, Served(*flags, "--kv-disk-dir", folder / "cache") as served:
        check("the same reply on a full disk", answer(served, 0) == answer(plain, 0))
        served.stop()
    check("one warning", "".join(served.notes).count("No space left") == 1)
    filler.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--replies-only", action="store_true", help="stop after the first check")
    parser.add_argument("--pool-only", action="store_true", help="run only the soak of three models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.pool_only:
            soak_pool(arguments.requests, Path(scratch))
            sys.exit(bool(failures))
        flags = "-m", arguments.model or chat_folder("smollm2", Path(scratch, "model")), "-c", 4096, "-t", 1
        compare_replies(flags, Path(scratch, "replies"))
        if arguments.replies_only:
            sys.exit(bool(failures))
        soak(flags, arguments.requests, Path(scratch, "soak"))
        kill_during_a_write(flags, Path(scratch, "kill"))
        if arguments.small_disk:
            fill_the_disk(flags, arguments.small_disk)
        soak_pool(arguments.requests, Path(scratch))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
