"""Forerun beside llama.cpp on one GGUF file and the same CPU threads. The two take turns, round by round.

    python tools/compare_llama_cpp.py LLAMA_BIN plain MODEL.gguf [--depth 4096]
    python tools/compare_llama_cpp.py LLAMA_BIN divergence MODEL.gguf UNQUANTIZED.gguf TEXT [--kv-types q8_0]
    python tools/compare_llama_cpp.py LLAMA_BIN speculation MODEL.gguf DRAFTER.gguf PROMPTS.jsonl

LLAMA_BIN is the folder with llama-bench, llama-perplexity and llama-server, built with -DGGML_NATIVE=ON.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import forerun
from forerun.backends.cpu import CpuBackend
from forerun.bench import FRESH
from forerun.bench.sizes import size_of_header
from forerun.contracts.kv_types import BITS, KeyValueTypes
from forerun.engine.statistics import Stats
from forerun.models.source import Source

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

PROBE_BYTES = 1 << 30
WINDOW = 512


def peer(options: argparse.Namespace, program: str, *flags: object) -> list[str]:
    return [str(options.bin / program), "-t", str(options.threads), *map(str, flags)]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def report(label: str, ours: list[float], theirs: list[float]) -> None:
    ratios = np.divide(ours, theirs)
    spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
    print(f"{label}: {median(ours):.1f} against {median(theirs):.1f}; ratio {median(ratios):.2f} ({spread})")


def plain(options: argparse.Namespace) -> None:
    """Decoding and prefill in tokens a second, and decoding against the memory's bandwidth."""
    random, depth, figures = np.random.default_rng(0), options.depth, defaultdict(list)
    prefill = 0 if depth else WINDOW
    llm = forerun.load(
        options.model, backend="cpu", threads=options.threads, draft="none", context=depth + 1024, **FRESH
    )
    with llm, closing(CpuBackend(options.threads)) as backend:
        probes, context = backend.probes(PROBE_BYTES), random.integers(99, 9999, max(1, depth)).tolist()

        def ours(prompt: list[int], tokens: int) -> Stats:
            return llm.generate(prompt, max_tokens=tokens, temperature=0, ignore_eos=True).stats

        ours(context, 8)
        for _ in range(options.rounds):
            if prefill:
                figures["prefill"].append(ours(random.integers(99, 9999, prefill).tolist(), 1).prefill_tps)
            flags = (
                "-m",
                options.model,
                "-p",
                prefill,
                "-n",
                options.tokens,
                "-d",
                depth,
                "-r",
                1,
                "-o",
                "json",
            )
            for test in json.loads(output_of(peer(options, "llama-bench", *flags))):
                figures["their decoding" if test["n_gen"] else "their prefill"].append(test["avg_ts"])
            figures["decoding"].append(ours(context, options.tokens + 1).gen_tps)
            seconds = []
            for probe in probes:
                start = time.perf_counter()
                probe()
                seconds.append(time.perf_counter() - start)
            figures["bandwidth"].append(PROBE_BYTES / min(seconds) / 1e9)
    report(f"decoding at depth {depth}, t/s", figures["decoding"], figures["their decoding"])
    if prefill:
        report(f"prefill of {prefill}, t/s", figures["prefill"], figures["their prefill"])
    gigabytes = size_of_header(options.model).traffic(depth + options.tokens // 2).total / 1e9
    report("read, and the floor, GB/s", [gigabytes * t for t in figures["decoding"]], figures["bandwidth"])


def our_divergence(options: argparse.Namespace, saved: Path, kv_types: KeyValueTypes) -> float:
    from tests.support.logits import model_logits

    window, size, chunks = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    texts = np.fromfile(saved, np.int32, chunks * window, offset=20).reshape(chunks, window)
    rows = np.fromfile(saved, np.uint16, offset=20 + texts.nbytes).reshape(chunks, window // 2 - 1, -1)
    source, means = Source(str(options.model)), []
    start = source.tokenizer.encode("")  # llama-perplexity starts each window with any BOS
    texts[:, : len(start)] = start
    with closing(CpuBackend(options.threads, kv_types=kv_types)) as backend:
        model = source.architecture.build(backend, window)
        backend.load()
        for tokens, packed in zip(texts, rows, strict=True):
            scale, least = packed[:, :4].copy().view(np.float32).T[..., None]
            # The file clips logits 16 below the best. Tokens down there are left out on both sides.
            logprobs = packed[:, 4 : 4 + size] * scale + least
            logits = np.float64(model_logits(backend, model, tokens)[window // 2 : -1])
            logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
            means.append((np.exp(logprobs) * (logprobs - logits) * (logprobs > -16)).sum(axis=1).mean())
    return float(np.mean(means))


def divergence(options: argparse.Namespace) -> None:
    """Mean KL divergence from the unquantized model with F16 K/V, over the second half of each window.

    Both sides are measured against the log-probabilities that llama-perplexity saved.
    """
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        common = "-f", options.text, "-c", WINDOW, "--chunks", options.rounds, "--kl-divergence-base", saved
        output_of(peer(options, "llama-perplexity", "-m", options.unquantized, *common))
        for kind in options.kv_types:
            flags = "-m", options.model, *common, "--kl-divergence", "-ctk", kind, "-ctv", kind
            printed = output_of(peer(options, "llama-perplexity", *flags))
            theirs = float(re.findall(r"Mean +KLD: +([0-9.]+)", printed)[0])
            ours = our_divergence(options, saved, KeyValueTypes(kind, kind))
            print(
                f"mean KL divergence, {kind} K/V: {ours:.5f} against {theirs:.5f}; ratio {ours / theirs:.2f}"
            )


_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(options: argparse.Namespace, *flags: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = "-m", options.model, "--host", "127.0.0.1", "--port", port, "-c", 2048, "-np", 1, *flags
    quiet = subprocess.DEVNULL
    with subprocess.Popen(peer(options, "llama-server", *own), stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                try:
                    _LOCAL.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                sys.exit(f"llama-server stopped; run it with {flags} to see why")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def post(url: str, body: object) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _LOCAL.open(request, timeout=600) as answer:
        return json.load(answer)


def their_speed(url: str, prompt: str, tokens: int) -> float:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": tokens}
    return float(post(f"{url}/v1/chat/completions", body)["timings"]["predicted_per_second"])


def speculation(options: argparse.Namespace) -> None:
    """Forerun's defaults against each of llama.cpp's modes, greedy: geometric means of prompts' medians."""
    modes: dict[str, tuple[object, ...]] = {"plain": (), "n-gram": ("--spec-type", "ngram-simple")}
    for length in options.lengths:
        dspark = "--spec-type", "draft-dspark", "-md", options.drafter, "--spec-draft-n-max", length
        modes[f"DSpark, {length} drafts"] = dspark
    lines = options.prompts.read_text("utf-8-sig").splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines if line.strip()]
    speeds = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        llm = stack.enter_context(
            forerun.load(options.model, mtp=options.drafter, backend="cpu", threads=options.threads, **FRESH)
        )
        urls = {name: stack.enter_context(serving(options, *flags)) for name, flags in modes.items()}
        for url in urls.values():
            their_speed(url, "Say hello.", 16)
        for prompt in prompts * options.rounds:
            for name, url in urls.items():
                speeds[name][prompt].append(their_speed(url, prompt, options.tokens))
                if name == "n-gram":  # in the middle, to be near them all in time
                    ours = llm.generate(prompt, temperature=0, max_tokens=options.tokens)
                    speeds["Forerun"][prompt].append(ours.stats.gen_tps)
    means = {name: geometric_mean(map(median, each.values())) for name, each in speeds.items()}
    for name, mean in means.items():
        print(f"{name}: {mean:.1f} t/s; Forerun is {means['Forerun'] / mean:.2f} times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bin", type=Path)
    commands = parser.add_subparsers(required=True)
    files = {plain: (), divergence: ("unquantized", "text"), speculation: ("drafter", "prompts")}
    for function, names in files.items():
        command = commands.add_parser(function.__name__, help=function.__doc__.splitlines()[0])
        for name in "model", *names:
            command.add_argument(name, type=Path)
        command.add_argument("--threads", type=int, default=CpuBackend().threads)
        command.add_argument("--rounds", type=int, default=1 if function is speculation else 5)
        command.set_defaults(function=function)
        if function is plain:
            command.add_argument("--depth", type=int, default=0, help="tokens of context before decoding")
            command.add_argument("--tokens", type=int, default=64)
        elif function is divergence:
            command.add_argument("--kv-types", choices=BITS, nargs="+", default=["f16"], help="for both")
        elif function is speculation:
            command.add_argument(
                "--lengths", type=int, nargs="*", default=[2, 3, 7], help="for its DSpark, if it has one"
            )
            command.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
