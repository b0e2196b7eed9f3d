"""The parts for real weights, with and without their drafter."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import forerun
from forerun.bench import FRESH
from forerun.bench.compare import WORKLOADS
from forerun.cli.prompts import read_prompts
from forerun.config.settings import Settings
from forerun.loading.backends import choose_backend
from forerun.loading.plan import LoadPlan
from forerun.util.files import replacing
from tests.support.logits import file_logits, mean_kl
from tools.gpu_figures.programs import STEPS, decode_name, prefill_name
from tools.gpu_figures.record import Figure

PAUSES = {"no_draft_skip": 3, "short_accept_no_draft_skip": 4, "cold_low_confidence_skip": 7}
TOGETHER = 8, 32
HARDER = Path(__file__).parents[1] / "tuning_prompts.jsonl"
CONTEXT = 32768
"""All sequences share it, so with less than their sum some would wait."""


Sides = dict[str, tuple[forerun.LLM, dict]]


def make_baseline(options: Namespace) -> None:
    """The unquantized model's logits, for the second half of the text's first 512 tokens."""
    settings = replace(Settings.resolve({"model": options.unquantized}), backend="cpu")
    tokens = LoadPlan(settings).source.tokenizer.encode(Path(options.text).read_text("utf-8")[:20000])[:512]
    with closing(choose_backend(settings)()) as backend:
        logits = file_logits(backend, options.unquantized, tokens)[len(tokens) // 2 :]
    with replacing(Path(options.baseline)) as temporary, temporary.open("wb") as file:
        np.savez(file, tokens=tokens, logits=np.float16(logits - logits.max(axis=1, keepdims=True)))


class Parts:
    def __init__(self, path: str, options: Namespace) -> None:
        self.path, self.options, self.entries = path, options, read_prompts(WORKLOADS)

    def _llm(self, **more: object) -> forerun.LLM:
        sizes = {"sequences": max(TOGETHER), "max_tokens": self.options.tokens}
        llm = forerun.load(self.path, context=CONTEXT, temperature=0, seed=1, **sizes, **more, **FRESH)
        llm.generate("Count from one to twenty.", max_tokens=32)
        return llm

    @cached_property
    def plain(self) -> forerun.LLM:
        return self._llm(draft="none")

    @cached_property
    def drafting(self) -> forerun.LLM:
        return self._llm()

    @cached_property
    def chains(self) -> forerun.LLM:
        """A model of its own, so that its scheduler learns from chains alone."""
        return self._llm(tree_nodes=0)

    def load(self) -> Iterator[Figure]:
        started = time.perf_counter()
        yield Figure(
            "context", self.plain.context, "tokens", f"loaded in {time.perf_counter() - started:.1f} s"
        )

    def recover(self) -> None:
        """A failed request leaves nothing behind."""

    def decode(self) -> Iterator[Figure]:
        """And prefill."""
        random, rounds, length = np.random.default_rng(), range(self.options.rounds), self.options.prompt
        runs = [self.plain.generate([1], max_tokens=STEPS + 1, ignore_eos=True).stats.gen_tps for _ in rounds]
        yield Figure.of_runs(decode_name(0), runs, "t/s")
        prompts = (random.integers(self.plain.tokenizer.size, size=length).tolist() for _ in rounds)
        runs = [self.plain.generate(prompt, max_tokens=1).stats.prefill_tps for prompt in prompts]
        yield Figure.of_runs(prefill_name(length), runs, "t/s")

    def divergence(self) -> Iterator[Figure]:
        saved = np.load(self.options.baseline)
        with closing(choose_backend(Settings.resolve())()) as backend:
            logits = file_logits(backend, self.path, saved["tokens"].tolist(), None)[-len(saved["logits"]) :]
        yield Figure("mean KL divergence", mean_kl(logits, saved["logits"]), note=f"{len(logits)} tokens")

    def identity(self) -> Iterator[Figure]:
        prompts = [entry.prompt for entry in read_prompts(Path(self.options.fixture))]
        for temperature in 0, 0.8:
            expected = [self.plain.generate(prompt, temperature=temperature).tokens for prompt in prompts]
            replies = [self.drafting.generate(prompt, temperature=temperature) for prompt in prompts]
            same = sum(reply.tokens == tokens for reply, tokens in zip(replies, expected, strict=True))
            note = f"{sum(reply.stats.accepted_draft for reply in replies)} drafts accepted"
            yield Figure(f"the same tokens at temperature {temperature}", same, f"of {len(prompts)}", note)

    def speculation(self) -> Iterator[Figure]:
        sides = {"plain": (self.plain, {}), "cost": (self.drafting, {})}
        sides["pauses 0/0/0"] = self.drafting, {"scheduler": "threshold"} | dict.fromkeys(PAUSES, 0)
        sides["pauses 3/4/7"] = self.drafting, {"scheduler": "threshold"} | PAUSES
        yield from self._by_family("speculation", sides, "cost", "plain")

    def trees(self) -> Iterator[Figure]:
        """Against the same loop with chains, and against chains with the host between all steps."""
        sides = {"trees": (self.drafting, {}), "chains": (self.chains, {})}
        sides["chains on the host"] = self.chains, {"device_loop": False}
        yield from self._by_family("trees over chains", sides, "trees", "chains")

    def _by_family(self, name: str, sides: Sides, ours: str, other: str) -> Iterator[Figure]:
        """Geometric means of the prompts' medians. The sides take turns."""
        everything: list[dict[str, float]] = []
        for family in [*dict.fromkeys(entry.family for entry in self.entries), "all"]:
            if family == "all":
                own = everything
            else:
                own = [self._race(sides, entry.prompt) for entry in self.entries if entry.family == family]
                everything += own
            means = {side: geometric_mean(each[side] for each in own) for side in sides}
            worst = min(each[ours] / each[other] for each in own)
            note = "t/s: " + ", ".join(f"{side} {speed:.0f}" for side, speed in means.items())
            note += f"; the worst prompt {worst:.2f}x"
            yield Figure(f"{name}, {family}", means[ours] / means[other], "x", note, data=own)

    def _race(self, sides: Sides, prompt: str) -> dict[str, float]:
        speeds, texts = defaultdict(list), set()
        for side, (llm, settings) in [*sides.items()] * self.options.rounds:
            reply = llm.generate(prompt, **settings)
            speeds[side].append(reply.stats.gen_tps)
            texts.add(tuple(reply.tokens))
        assert len(texts) == 1, f"speculation changed the reply to {prompt[:60]!r}"
        return {side: median(runs) for side, runs in speeds.items()}

    def concurrency(self) -> Iterator[Figure]:
        """Tokens a second in all, prefill included. The harder prompts meet a new scheduler."""
        for count in TOGETHER:
            yield from self._crowd(f"{count} at once", self.drafting, (self.entries * count)[:count])
        with self._llm() as fresh:
            count = max(TOGETHER)
            yield from self._crowd(f"{count} harder ones", fresh, (read_prompts(HARDER) * count)[:count])

    def _crowd(self, name: str, drafting: forerun.LLM, entries: list) -> Iterator[Figure]:
        """The first round also fills both prefix caches."""
        prompts, plain, cost = [entry.prompt for entry in entries], [], []
        for _ in range(1 + self.options.rounds):
            texts = [
                self._together(llm, prompts, runs) for llm, runs in ((self.plain, plain), (drafting, cost))
            ]
            assert texts[0] == texts[1], f"speculation changed a reply among {name}"
        note = f"t/s: plain {median(plain[1:]):.0f}, cost {median(cost[1:]):.0f}"
        yield Figure.of_runs(f"speculation, {name}", np.divide(cost, plain)[1:].tolist(), "x", note)
        note = f"t/s: plain {plain[0]:.0f}, cost {cost[0]:.0f}"
        yield Figure(f"speculation, {name}, the first batch", cost[0] / plain[0], "x", note)

    def _together(self, llm: forerun.LLM, prompts: list[str], speeds: list[float]) -> list[list[int]]:
        started = time.perf_counter()
        texts = [list(reply.tokens) for reply in llm.generate_many(prompts)]
        speeds.append(sum(map(len, texts)) / (time.perf_counter() - started))
        return texts
