"""The parts for a large model with random weights, which is loaded once. Acceptance is scripted, or nil."""

import gc
import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, median

from forerun.bench import roofline
from forerun.bench.driving import PLAIN, prefill, random_tokens, without_drafters
from forerun.bench.rows import measure_rows, row_steps
from forerun.bench.sizes import loaded_size
from forerun.config.settings import Settings
from forerun.contracts.drafter import Drafter
from forerun.contracts.model import Model
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.dspark.network import DSpark
from forerun.drafters.lookup import LookupDrafter
from forerun.engine import PREFILL_CHUNK, Engine, Request
from forerun.loading.backends import choose_backend
from forerun.loading.plan import LoadPlan
from forerun.util.files import replacing
from forerun.weights.source import open_checkpoint
from tools import rollback_speed, synthetic_gguf
from tools.gpu_figures.experts import distinct_experts
from tools.gpu_figures.profile import by_op
from tools.gpu_figures.programs import STEPS, decode_name, prefill_name
from tools.gpu_figures.record import Figure

ROOM = 512
"""Context beyond a prompt."""

DEPTH = 128
"""Of the context before a step that is timed by its rows."""

CYCLES = 16
TREE_ROWS = 16


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _unheard(*_: object) -> None:
    """Progress."""


class Parts:
    def __init__(self, path: str, options: Namespace) -> None:
        self.options, self.rounds = options, range(options.rounds)
        settings = without_drafters(Settings.resolve({"model": path, "sequences": options.sequences}))
        self.plan, self.backend = LoadPlan(settings), choose_backend(settings)()
        self.architecture = self.plan.source.architecture
        self.v4 = self.architecture.name == "deepseek4"
        self.deep_length = options.longest // (16 if self.v4 else 2)
        self.context = max(options.longest, options.prompt) + ROOM
        self.tokens = random_tokens(self.context, self.architecture.vocab_size)
        self._prompts = 0

    def load(self) -> Iterator[Figure]:
        self.model = self.architecture.build(self.backend, self.context)
        note = f"{self.backend.weight_bytes() / 2**30:.2f} GiB on {self.backend.describe()}"
        yield Figure("loading the weights", _seconds(self.backend.load), "s", note)
        yield Figure("compiling and capturing a step", _seconds(lambda: self.plain), "s")

    def recover(self) -> None:
        """A part that failed may have left a request in an engine."""
        for name in "plain", "drafting":
            vars(self).pop(name, None)

    def _engine(self, context: int, drafters: Sequence[Drafter] = (), model: Model | None = None) -> Engine:
        rules = {"rollback": self.plan.rollback} if self.plan.rollback else {}
        sizes = {"context": context, "sequences": self.options.sequences}
        return Engine(self.backend, model or self.model, drafters=drafters, **sizes, **rules)

    @cached_property
    def plain(self) -> Engine:
        return self._engine(max(self.deep_length, self.options.prompt) + ROOM)

    def _drafted_shape(self) -> synthetic_gguf.Shape | synthetic_gguf.V4Shape:
        config = self.architecture.config
        sizes = {"layers": config.depth, "width": config.width, "ffn": config.layers[0].feed_forward.width}
        sizes |= {"heads": config.summary()["heads"], "vocabulary": config.vocab_size}
        if self.v4:
            return synthetic_gguf.V4Shape(
                **sizes, rank=config.latent(0).q_rank, experts=config.mixture.experts
            )
        return synthetic_gguf.SHAPES["27b"]._replace(**sizes)

    @cached_property
    def network(self) -> DSpark:
        path = Path(self.options.folder, f"{self.architecture.name}-drafter.gguf")
        if not path.exists():
            with replacing(path) as temporary:
                synthetic_gguf.write(self._drafted_shape(), temporary, drafter=True)
        file = read_dspark(open_checkpoint(path), self.architecture)
        network = file.build(self.backend, self.model, self.context)
        self.backend.load()
        return network

    @cached_property
    def drafting(self) -> Engine:
        self.script = rollback_speed.Scripted(3, self.network.config.block)
        block = BlockDrafter(
            self.backend, self.network, context=self.context, sequences=self.options.sequences
        )
        return self._engine(self.context, [block, LookupDrafter(), self.script])

    def _memory(self, depth: int, kept: str) -> Iterator[Figure]:
        """Of the whole card, with only one engine. A step allocates nothing, so this is the peak."""
        vars(self).pop("plain" if kept == "drafting" else "drafting", None)
        gc.collect()
        if self.backend.capabilities.own_memory:
            import torch

            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            name = f"memory at {depth}" + ", with the drafter" * ("network" in vars(self))
            note = f"{torch.cuda.memory_allocated() / 2**30:.2f} in tensors"
            note += f"; --snapshot-mb {self.plan.snapshot_mb}"
            yield Figure(name, (total - free) / 2**30, "GiB", note)

    @cached_property
    def bandwidth(self) -> float:
        size = roofline.probe_bytes(None, 0, self.backend)
        return max(roofline.read_bandwidth(self.backend, size, 5, _unheard).bandwidths)

    def probe(self) -> Iterator[Figure]:
        """Against torch's sum of a buffer of the same size."""
        import torch

        ours, size = self.bandwidth, roofline.probe_bytes(None, 0, self.backend)
        values = torch.ones(size // 4, device="cuda" if self.backend.capabilities.own_memory else "cpu")
        theirs = size / min(_seconds(lambda: values.sum().item()) for _ in range(10))
        yield Figure("bandwidth", ours / 1e9, "GB/s", f"{ours / theirs:.3f} times torch's {theirs / 1e9:.0f}")

    def _start(self, engine: Engine, depth: int, count: int, policy: Policy = PLAIN) -> Request:
        request = engine.submit(self.tokens[: max(depth, 1)], Sampling(), count, policy=policy)
        prefill(engine, request, "", None)
        return request

    def _step_seconds(self, engine: Engine, depth: int, policy: Policy, steps: int) -> tuple[float, Request]:
        """The mean, of the whole loop."""
        request = self._start(engine, depth, ROOM - 32, policy)
        engine.step()
        seconds = _seconds(lambda: [engine.step() for _ in range(steps)])
        assert not request.finish_reason, "the reply ended while it was timed"
        engine.cancel(request)
        return seconds / steps, request

    def _decode(self, depth: int) -> Iterator[Figure]:
        runs = [1 / self._step_seconds(self.plain, depth, PLAIN, STEPS)[0] for _ in self.rounds]
        nbytes = loaded_size(self.plan.source).traffic(depth + STEPS // 2).total
        share = nbytes * median(runs) / self.bandwidth
        note = f"{share:.1%} of the floor: {nbytes / 1e9:.2f} GB at {self.bandwidth / 1e9:.0f} GB/s"
        yield Figure.of_runs(decode_name(depth), runs, "t/s", note)

    def decode(self) -> Iterator[Figure]:
        """From an empty context, as llama-bench does. NaNs would route every token to the same experts."""
        yield from self._decode(0)
        request = self.plain.submit(self.tokens[:DEPTH], Sampling(logprobs=0), 1, policy=PLAIN)
        prefill(self.plain, request, "", None)
        if not math.isfinite(logprob := request.logprobs[0].logprob):
            yield Figure("WARNING, the logits are not finite", logprob)

    def deep(self) -> Iterator[Figure]:
        yield from self._decode(self.deep_length)
        if not self.v4:
            yield from self._memory(self.deep_length, "plain")

    def prefill(self) -> Iterator[Figure]:
        """Each prompt starts at another token, so none is in the cache."""
        length, runs = self.options.prompt, []
        for _ in self.rounds:
            self._prompts += 1
            request = self.plain.submit(self.tokens[self._prompts :][:length], Sampling(), 1, policy=PLAIN)
            seconds = _seconds(partial(prefill, self.plain, request, "", None))
            runs.append(request.stats.prefill_tokens / seconds)
        yield Figure.of_runs(prefill_name(length), runs, "t/s")

    def rows(self) -> Iterator[Figure]:
        counts = [1, 2, 5, 8, 16] if self.v4 else [1, 8, 16, 32]
        timings = measure_rows(self.plain, counts, DEPTH, 5 * self.options.rounds, _unheard)
        for rows, ms in timings:
            yield Figure(f"a step of {rows} rows", ms, "ms", f"{ms / timings[0].ms:.3f} times one row's")
        if mixture := self.architecture.config.mixture:
            chosen = distinct_experts(self.backend, self.model, self.tokens[:DEPTH], counts[1:])
            one = loaded_size(self.plan.source).traffic(DEPTH)
            for rows, each in zip(counts[1:], chosen, strict=True):
                read = 1 + one.experts * (fmean(each) / mixture.routing.used - 1) / one.total
                note = f"{min(each)} to {max(each)}; so {read:.2f} times one row's bytes"
                yield Figure(f"experts of those {rows} rows", fmean(each), "a layer", note, data=each)

    def profile(self) -> Iterator[Figure]:
        counts = 1, 5 if self.v4 else 8, PREFILL_CHUNK
        with row_steps(self.plain, max(counts), DEPTH, _unheard) as step:
            for rows in counts:
                yield by_op(f"profile of {rows} rows", self.backend, partial(step, rows))
        if self.v4:
            with row_steps(self.plain, 1, self.deep_length, _unheard) as step:
                yield by_op(f"profile of 1 row at {self.deep_length}", self.backend, partial(step, 1))

    def _cycle_ms(self, depth: int) -> tuple[float, float]:
        """And the guesses that a cycle verified: a full tree, or for V4 the drafter's chain."""
        names = ("dspark",) if self.v4 else ("dspark", "lookup")
        policy = Policy(drafters=names, tree_nodes=TREE_ROWS - 1, verifies_all=True)
        if not self.drafting.device_loop:  # only that loop fills a tree whatever it costs
            policy = rollback_speed.verifying_all("dspark")
        seconds, request = self._step_seconds(self.drafting, depth, policy, CYCLES)
        return 1000 * seconds, request.stats.proposed / (CYCLES + 1)

    def cycle(self) -> Iterator[Figure]:
        """The plain steps are those of an engine without the drafter."""
        depth, plain, cycles = self.options.longest // 16, [], []
        for _ in self.rounds:
            plain.append(1000 * self._step_seconds(self.plain, depth, PLAIN, CYCLES)[0])
            ms, drafts = self._cycle_ms(depth)
            cycles.append(ms)
        note = f"{median(cycles):.2f} ms with {drafts:.1f} drafts, against {median(plain):.2f} ms"
        ratios = [cycle / step for cycle, step in zip(cycles, plain, strict=True)]
        yield Figure.of_runs(f"a cycle at {depth}", ratios, "plain steps", note)

    def long(self) -> Iterator[Figure]:
        """The script drafts what plain decoding wrote, with a mistake in each cycle."""
        engine = self.drafting
        for depth in (self.options.longest >> shift for shift in (3, 2, 1, 0)):
            replies = []
            for policy in PLAIN, rollback_speed.verifying_all("scripted"):
                replies.append(self._start(engine, depth, STEPS, policy))
                while not engine.idle:
                    engine.step()
                self.script.text, self.script.cycle = replies[0].tokens, 0
            plain, scripted = (reply.stats for reply in replies)
            assert replies[0].output == replies[1].output, f"speculation changed the tokens at {depth}"
            note = f"the same tokens, {scripted.tokens_per_cycle:.2f} a cycle; plain {plain.gen_tps:.1f} t/s"
            note += f"; a cycle with the drafter {self._cycle_ms(depth)[0]:.2f} ms"
            yield Figure(f"scripted speculation at {depth}", scripted.gen_tps, "t/s", note)
        yield from self._memory(self.options.longest, "drafting")

    def rollback(self) -> Iterator[Figure]:
        for mode in rollback_speed.compare(self.backend, self.model, rounds=self.options.rounds):
            note = f"{mode.rows:.2f} rows a cycle; journal is {mode.ratio:.2f} times that"
            yield Figure(f"rollback, {mode.name}", mode.speed, "t/s", note)
