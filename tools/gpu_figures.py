"""Measure every figure of docs/gpu.md. Nothing else may be using the card.

    python tools/synthetic_gguf.py 27b LARGE.gguf
    python -m tools.gpu_figures --large LARGE.gguf --llama-bench PATH --small Q8_0.gguf \\
        --fixture FILE.jsonl --baseline LOGITS.npz --unquantized F16.gguf --text PROSE.txt

A section runs if its files are given. The baseline is made on the CPU if it does not exist yet, so it can
come from another machine.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch

import forerun
from forerun.api.plan import Plan, choose_backend
from forerun.bench.driving import PLAIN, prefill, random_tokens
from forerun.bench.rows import measure_rows
from forerun.core import quant
from forerun.core.sampling import Sampling
from forerun.core.settings import Settings
from forerun.core.stored import StoredTensor
from forerun.engine import Engine
from forerun.models.dspark import DSpark, DSparkConfig
from forerun.models.llama import LlamaConfig
from forerun.models.rope import Rope
from forerun.speculation.block import BlockDrafter
from tests.support.logits import file_logits, mean_kl
from tools.rollback_speed import VERIFY_ALL

WORKLOADS = Path(forerun.__file__).parent / "bench" / "workloads.jsonl"
SECTIONS = "plain", "cycle", "long", "peer", "rollback", "divergence", "identity", "speculation"
ROOM = 256
"""Context beyond a prompt."""


def memory_in_use():
    """Of the whole card. A step allocates nothing, so this is the peak."""
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return f"{(total - free) / 2**30:.2f} GiB"


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def random_drafter(backend, model, context):
    """Of the size that a 27B model's DSpark drafter has, in Q4_0."""
    width, ffn, layers, rank, vocabulary = (
        model.config.width,
        model.config.ffn_width,
        5,
        256,
        model.vocab_size,
    )
    trunk = LlamaConfig(
        **{
            "vocab_size": vocabulary,
            "max_context": context,
            "layers": layers,
            "width": width,
            "ffn_width": ffn,
        },
        **{"heads": 32, "kv_heads": 8, "head_dim": 128, "eps": 1e-6, "windows": (0,) * layers},
        **{"biases": frozenset(), "qk_norm": True, "tied": False},
        rope=Rope(1e6, "none", tuple(1e6 ** -np.arange(0, 1, 1 / 64))),
    )
    config = DSparkConfig(
        **{"trunk": trunk, "taps": tuple(np.linspace(0, model.config.layers - 2, 5, dtype=int).tolist())},
        **{"block": 7, "mask_token": 0, "first_row": 0, "causal": (False,) * layers, "markov": "vanilla"},
        **{
            "rank": rank,
            "confident": True,
            "confidence_reads_markov": True,
            "calibration": ((1.0, 0.0),) * 7,
        },
    )
    shapes = {"fc": (width, 5 * width), "conf_proj": (1, width + rank), "output_norm": (width,)}
    shapes |= {"markov_w1": (vocabulary, rank), "markov_w2": (vocabulary, rank), "enc.output_norm": (width,)}
    layer = {"attn_q": (4096, width), "attn_k": (1024, width), "attn_v": (1024, width), "attn_norm": (width,)}
    layer |= {
        "attn_output": (width, 4096),
        "attn_q_norm": (128,),
        "attn_k_norm": (128,),
        "ffn_norm": (width,),
    }
    layer |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}

    def tensor(name, shape):
        if len(shape) == 1:
            return StoredTensor.from_floats(name, np.ones(shape))
        values = np.random.default_rng(0).normal(0, shape[1] ** -0.5, (61, shape[1]))
        rows = quant.quantize("Q4_0", np.float32(values))
        return StoredTensor(name, "Q4_0", shape, name, lambda start, stop: rows[np.arange(start, stop) % 61])

    weights = {f"{name}.weight": tensor(name, shape) for name, shape in shapes.items()}
    network = DSpark(backend, config, weights, None, model, context)
    backend.load()
    return network


class Large:
    """The synthetic model, loaded once. Its acceptance means nothing, so only the time of a step is taken."""

    def __init__(self, options):
        settings = Settings.resolve({"model": options.large, "sequences": options.sequences})
        self.plan, self.backend, self.longest = Plan(settings), choose_backend(settings)(), options.longest
        self.model = self.plan.source.architecture.build(self.backend, self.longest + ROOM)
        print(f"{self.backend.describe()}: loaded in {seconds(self.backend.load):.1f} s")
        self.tokens, self.network = random_tokens(self.longest, self.model.vocab_size), None

    def engine(self, depth, drafting=False):
        sizes = {"context": depth + ROOM, "sequences": self.plan.settings.sequences}
        if drafting:
            self.network = self.network or random_drafter(self.backend, self.model, self.longest + ROOM)
        drafters = [BlockDrafter(self.backend, self.network, **sizes)] if drafting else []
        return Engine(self.backend, self.model, drafters=drafters, rollback=self.plan.rollback, **sizes)

    def step_seconds(self, engine, depth, policy=PLAIN):
        """Of the whole loop, after a prompt of `depth`."""
        request = engine.submit(self.tokens[:depth], Sampling(), ROOM - 16, policy=policy)
        prefill(engine, request, "", None)
        times = [seconds(engine.step) for _ in range(25)]
        engine.cancel(request)
        return median(times)

    def plain(self):
        engine, size = self.engine(self.longest // 2), 1 << 32
        bandwidth = size / min(seconds(probe) for probe in self.backend.probes(size) * 5)
        read = self.backend.weight_bytes() - self.model.embedding.buffers[0].nbytes
        step = self.step_seconds(engine, 128)
        print(f"decode: {1 / step:.1f} t/s, {read / step / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s")
        timings = measure_rows(engine, [1, 8, 16, 32], 128, 15, lambda *_: None)
        for rows, ms in timings:
            print(f"{rows} rows: {ms:.2f} ms, {ms / timings[0].ms:.2f}x")
        prompts = [engine.submit(self.tokens[start : start + 2048], Sampling(), 1) for start in (1, 2, 3)]
        total = seconds(lambda: [prefill(engine, request, "", None) for request in prompts])
        print(f"prefill of 2048: {3 * 2048 / total:.0f} t/s")
        step = self.step_seconds(engine, self.longest // 2)
        print(f"decode at {self.longest // 2}: {1 / step:.1f} t/s, in {memory_in_use()}")

    def cycle(self):
        plain = self.step_seconds(self.engine(4096), 4096)
        cycle = self.step_seconds(self.engine(4096, drafting=True), 4096, VERIFY_ALL)
        print(f"cycle of 7 drafts at 4096: {1000 * cycle:.2f} ms, {cycle / plain:.2f} plain steps")

    def long(self):
        engine = self.engine(self.longest, drafting=True)
        for depth in (self.longest >> shift for shift in (3, 2, 1, 0)):
            print(f"cycle at {depth}: {1000 * self.step_seconds(engine, depth, VERIFY_ALL):.2f} ms")
        print(f"decode at {self.longest}: {1 / self.step_seconds(engine, self.longest):.1f} t/s")
        print(f"with the drafter and a context of {self.longest}: {memory_in_use()}")


def peer(options):
    command = [options.llama_bench, "-m", options.large, "-fa", "1", "-p", "2048", "-n", "64"]
    subprocess.run([*command, "-d", f"0,{options.longest // 2}", "-r", "3"], check=True)


def rollback(options):
    subprocess.run([sys.executable, "-m", "tools.rollback_speed", options.large], check=True)


def make_baseline(options):
    from forerun.backends.cpu import CpuBackend

    tokenizer = Plan(Settings.resolve({"model": options.unquantized, "backend": "cpu"})).source.tokenizer
    tokens = tokenizer.encode(Path(options.text).read_text("utf-8")[:20000])[:512]
    with closing(CpuBackend(int(os.environ.get("FORERUN_THREADS", 0)))) as backend:
        logits = file_logits(backend, options.unquantized, tokens)[len(tokens) // 2 :]
    np.savez(options.baseline, tokens=tokens, logits=np.float16(logits - logits.max(axis=1, keepdims=True)))


def divergence(options):
    """Over the second half of 512 tokens."""
    saved, backend = np.load(options.baseline), choose_backend(Settings.resolve())()
    logits = file_logits(backend, options.small, saved["tokens"].tolist(), None)[-len(saved["logits"]) :]
    print(f"mean KL divergence: {mean_kl(logits, saved['logits']):.5f}")


def read_prompts(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]


def chats(records):
    return [[{"role": "user", "content": record["prompt"]}] for record in records]


class Small:
    """Real weights, with and without their drafter."""

    def __init__(self, options):
        settings = {
            "context": 32768,
            "sequences": 32,
            "temperature": 0,
            "max_tokens": options.tokens,
            "seed": 1,
        }
        self.plain = forerun.load(options.small, draft="none", **settings)
        self.drafting, self.fixture = forerun.load(options.small, **settings), options.fixture
        print("drafters:", *self.drafting.drafters)

    def identity(self):
        prompts = chats(read_prompts(self.fixture))
        for temperature in 0, 0.8:
            expected = [self.plain.generate(prompt, temperature=temperature).tokens for prompt in prompts]
            replies = [self.drafting.generate(prompt, temperature=temperature) for prompt in prompts]
            same = sum(reply.tokens == tokens for reply, tokens in zip(replies, expected, strict=True))
            accepted = sum(reply.stats.accepted_draft for reply in replies)
            print(f"temperature {temperature}: {same} of {len(prompts)} the same, {accepted} drafts accepted")

    def speculation(self):
        records, speeds = read_prompts(WORKLOADS), {}
        pauses = {"no_draft_skip": 3, "short_accept_no_draft_skip": 4, "cold_low_confidence_skip": 7}
        sides = {"plain": (self.plain, {}), "cost": (self.drafting, {})}
        sides["0/0/0"] = self.drafting, {"scheduler": "threshold"} | dict.fromkeys(pauses, 0)
        sides["3/4/7"] = self.drafting, {"scheduler": "threshold"} | pauses
        for record, prompt in zip(records, chats(records), strict=True):
            for name, (llm, settings) in sides.items():
                speed = llm.generate(prompt, **settings).stats.gen_tps
                for family in record["family"], "all":
                    speeds.setdefault(family, {}).setdefault(name, []).append(speed)
        for family, by_side in speeds.items():
            print(
                f"{family}, t/s:", *(f"{name} {geometric_mean(each):.0f};" for name, each in by_side.items())
            )
        for count in 8, 32:
            prompts = (chats(records) * 3)[:count]
            rounds = [[self._together(llm, prompts) for llm in (self.plain, self.drafting)] for _ in range(3)]
            plain, cost = map(median, zip(*rounds, strict=True))
            print(f"{count} at once, t/s: plain {plain:.0f}; cost {cost:.0f}")

    def _together(self, llm, prompts):
        started = time.perf_counter()
        tokens = sum(len(reply.tokens) for reply in llm.generate_many(prompts))
        return tokens / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in "large", "llama-bench", "small", "fixture", "baseline", "unquantized", "text":
        parser.add_argument(f"--{name}", metavar="FILE")
    for name, default in {"sequences": 1, "longest": 65536, "tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", default=",".join(SECTIONS), help="default: %(default)s")
    options = parser.parse_args()
    needs = dict.fromkeys(SECTIONS, options.large) | {"peer": options.large and options.llama_bench}
    needs |= {"divergence": options.small and options.baseline, "identity": options.small and options.fixture}
    needs["speculation"] = options.small
    sections = [name for name in options.only.split(",") if needs[name]]
    if options.baseline and not Path(options.baseline).exists():
        make_baseline(options)
    for kind in Large, Small:
        if own := [name for name in sections if hasattr(kind, name)]:
            loaded = kind(options)
            for name in own:
                getattr(loaded, name)()
    for section in peer, rollback, divergence:
        if section.__name__ in sections:
            section(options)


if __name__ == "__main__":
    main()
