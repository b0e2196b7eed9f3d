"""A training run from end to end: write conversations, train on them, calibrate, export."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError, PromptError
from forerun.drafters.dspark.files import signature
from forerun.models import read_architecture
from forerun.text import Tokenizer
from forerun.train import corpus, export
from forerun.train.acceptance import calibrate, calibration_error, replay
from forerun.train.corpus import Conversation
from forerun.train.learner import Learner
from forerun.train.network import Network
from forerun.train.plan import WRITING_SHARE, choose_shape, drafter_weights, forecast, make_plan
from forerun.train.process_group import ProcessGroup
from forerun.train.saved import WEIGHTS, Saved
from forerun.train.scripts import Material, make_scripts, own_openings, read_turns
from forerun.train.teacher import Teacher
from forerun.train.writer import Writer
from forerun.weights.checkpoint import Checkpoint

FEWEST_CONVERSATIONS = 16
USEFUL_STEPS = 1000
REPORTS = 5  # how many times held-out acceptance is measured along the way
SHORTLISTS = (8192, 12288, 16384, 24576, 32768)
VERIFY_COST = 1.4  # a step that verifies a block, in plain steps


@dataclass(frozen=True)
class Job:
    output: Path
    minutes: float
    """For writing and training together, counting the earlier runs that this one resumes."""
    layers: int = 4
    material: Material = field(default_factory=Material)
    seed: int = 0
    checkpoint_seconds: float = 60
    keep_checkpoint: bool = False


class Outcome(NamedTuple):
    """Greedy tokens a cycle on the held-out conversations, bonus included."""

    before: float
    """Of the untrained drafter, or of the checkpoint that the run resumed."""
    after: float
    steps: int


class Run:
    """Every process builds one and calls `train`."""

    def __init__(
        self,
        job: Job,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        processes: ProcessGroup,
        report: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.job, self._checkpoint, self._tokenizer, self._processes = job, checkpoint, tokenizer, processes
        self._report, self._clock = report if processes.leads else lambda _: None, clock
        self._architecture = architecture = read_architecture(checkpoint)
        self.turns = read_turns(tokenizer)
        self.shape = choose_shape(architecture, tokenizer, job.layers)
        self.plan = processes.pool([make_plan(architecture, self.shape, processes.device)])[0]
        self.saved = Saved(
            job.output,
            {
                "model": signature(architecture),
                "--layers": job.layers,
                "--prompts or --text": xxhash.xxh3_64_hexdigest(ascii(tuple(job.material)).encode()),
            },
        )
        self._seconds = 60 * job.minutes

    def train(self) -> Outcome | None:
        """The outcome goes to the leader."""
        conversations, written_seconds = self.saved.read_conversations()
        resumed = self.saved.read(WEIGHTS) if conversations else None
        spent = resumed["seconds"] if resumed else written_seconds
        own = self._own_openings()
        self._announce(spent)
        teacher = Teacher(self._architecture, self._processes.device)
        if resumed is None:
            spent = self.write(teacher, own, conversations, spent)
            torch.cuda.empty_cache()
        training, held_out = corpus.split(conversations, self.plan.held_out)
        counts = corpus.token_counts(training, self.shape.vocab_size)

        torch.manual_seed(self.job.seed)  # the same first weights in every process
        learner = Learner(Network(self.shape), teacher, self.plan, counts, self._processes)
        progress = 0.0
        if resumed:
            learner.restore(resumed["learner"])
            # With more minutes than before, less of the run lies behind, and the learning rate rises again.
            trained, left = spent - written_seconds, max(0, self._seconds - spent)
            progress = min(resumed["progress"], trained / (trained + left))
        before = self._learn(learner, training, held_out, spent, progress)
        if not self._processes.leads:
            return None
        after = self._finish(learner, held_out, counts)
        if not self.job.keep_checkpoint:
            self.saved.remove()
        return Outcome(before, after, learner.steps)

    def _own_openings(self) -> list[list[int]]:
        room = self.plan.length * 3 // 4
        own, too_long = own_openings(self._tokenizer, self.job.material, room)
        if too_long and not own:
            raise PromptError(
                f"every prompt or excerpt given is over the {room} tokens that training has room for"
            )
        if too_long:
            self._report(
                f"Leaving out {too_long} of your prompts and excerpts, which are over {room} tokens."
            )
        return own

    def _announce(self, spent: float) -> None:
        device, size = self._processes.device, self._processes.size
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        written, steps = forecast(self._architecture, self.shape, self.plan, device, self._seconds)
        self._report(
            f"{self.job.minutes:g} minutes on {name}{f' ({size} processes)' if size > 1 else ''} buy about "
            f"{_rough(written * size)} tokens written by {self._checkpoint.name}, "
            f"then {_rough(steps)} steps of {self.plan.anchors * size:,} drafts "
            f"for a drafter of {drafter_weights(self.shape) / 1e6:.1f}M weights."
        )
        if steps < USEFUL_STEPS:
            self._report(f"Expect a weak drafter: a useful one takes {USEFUL_STEPS:,} steps or more.")
        if spent:
            self._report(f"Resuming from {self.saved.folder}, {spent / 60:.1f} minutes in.")

    def _stopwatch(self, spent: float) -> Callable[[], float]:
        origin = self._clock() - spent
        return lambda: self._processes.agree(self._clock() - origin)

    def write(
        self, teacher: Teacher, own: list[list[int]], conversations: list[Conversation], spent: float
    ) -> float:
        """Add to `conversations` until writing's share of the time is spent, and return the time spent."""
        deadline, elapsed = WRITING_SHARE * self._seconds, self._stopwatch(spent)
        if spent >= deadline and _enough(conversations):
            return spent
        seed = self._seed(len(conversations))
        torch.manual_seed(seed)
        scripts = make_scripts(self._tokenizer, self.shape.vocab_size, own, self.plan.scripts, seed)
        writer = Writer(teacher, scripts, self.plan.rows, self.plan.length)
        stride, steps = 128 if teacher.device.type == "cuda" else 8, 0
        saved_at, done = spent, False
        while not done:
            conversations += self._processes.pool(writer.write(stride))
            steps, spent = steps + stride, elapsed()
            if spent < deadline and spent < saved_at + self.job.checkpoint_seconds:
                continue
            everything = conversations + self._processes.pool(writer.unfinished())
            done = spent >= deadline and _enough(everything)
            if done:
                conversations[:] = everything
            elif (
                spent >= deadline
                and steps > FEWEST_CONVERSATIONS * 8 * self.plan.length // self.plan.rows + 4096
            ):
                raise ModelError(f"{self._checkpoint.name} writes too few replies to train on")
            if done or spent >= saved_at + self.job.checkpoint_seconds:
                saved_at = spent
                if self._processes.leads and everything:
                    self.saved.write_conversations(everything, spent)
                tokens = sum(len(each.tokens) for each in everything)
                self._report(f"{_time(spent)} wrote {len(everything):,} conversations, {tokens:,} tokens")
        return spent

    def _learn(
        self,
        learner: Learner,
        training: list[Conversation],
        held_out: list[Conversation],
        spent: float,
        progress: float,
    ) -> float:
        """Train until the time is spent. Returns the tokens a cycle at the start."""
        elapsed, saved_at, seed = self._stopwatch(spent), spent, self._seed(learner.steps)
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        batches = corpus.shuffled(training, self.plan.tokens, self._architecture.max_context, self.turns, rng)
        sample = held_out[:: REPORTS - 1]
        if not learner.steps:
            learner.start(next(batches))
        before = replay(learner, sample)[0].tokens_per_cycle
        self._report(f"{_time(elapsed())} step {learner.steps:,}: {before:.2f} tokens a cycle, held out")

        # Writing may have overrun a short budget; training still gets its share.
        deadline = max(self._seconds, spent + (1 - WRITING_SHARE) * self._seconds * (not learner.steps))
        first, losses = True, []
        while progress < 1:
            losses.append(learner.step(next(batches), progress, rng))
            earlier, (last, spent) = progress, (spent, elapsed())
            if first:  # it compiles, which is no progress
                first = False
                continue
            progress = (
                1.0 if spent >= deadline else 1 - (1 - progress) * (deadline - spent) / (deadline - last)
            )
            due = progress < 1 and int(progress * REPORTS) > int(earlier * REPORTS)
            if not (due or progress == 1 or spent >= saved_at + self.job.checkpoint_seconds):
                continue
            loss, losses, saved_at = float(torch.stack(losses).mean()), [], spent
            if not np.isfinite(loss):
                raise ModelError(f"training diverged by step {learner.steps:,}; the last checkpoint is kept")
            if self._processes.leads:
                self.saved.write(
                    WEIGHTS, {"seconds": spent, "progress": progress, "learner": learner.state()}
                )
                held = (
                    f", {replay(learner, sample)[0].tokens_per_cycle:.2f} tokens a cycle, held out"
                    if due
                    else ""
                )
                self._report(f"{_time(spent)} step {learner.steps:,} ({progress:.0%}): loss {loss:.3f}{held}")
        return before

    def _finish(self, learner: Learner, held_out: list[Conversation], counts: NDArray[np.int64]) -> float:
        """Round the weights, choose a shortlist, calibrate and export. Returns the tokens a cycle."""
        network, tensors = learner.network, export.stored_tensors(learner.network)
        export.round_as_stored(network)
        # Ties go to the lower id, which in most vocabularies is the commoner token.
        ranked = np.argsort(-counts, kind="stable")
        sizes = [size for size in SHORTLISTS if size < self.shape.vocab_size]
        lists = [
            *(torch.from_numpy(np.sort(ranked[:size])).to(self._processes.device) for size in sizes),
            None,
        ]
        sizes.append(self.shape.vocab_size)
        results = replay(learner, held_out, lists)
        for size, cycles in zip(sizes, results, strict=True):
            self._report(
                f"Rounded, drafting from {size:,} tokens: {cycles.tokens_per_cycle:.3f} tokens a cycle"
            )

        best = max(range(len(sizes)), key=lambda i: results[i].tokens_per_cycle / self._cycle_cost(sizes[i]))
        cycles = results[best]
        half = len(cycles.gained) // 2
        error = calibration_error(cycles.part(slice(half, None)), calibrate(cycles.part(slice(half))))
        result = export.Export(network, calibrate(cycles), lists[best])
        export.write_export(self.job.output, result, tensors, self._checkpoint, self._architecture)
        self._report(
            f"Wrote {self.job.output} ({self.job.output.stat().st_size / 2**20:.1f} MiB), which drafts from "
            f"{sizes[best]:,} tokens: {cycles.tokens_per_cycle:.2f} tokens a cycle and a calibration error "
            f"of {error:.3f} on {len(held_out):,} held-out conversations."
        )
        return cycles.tokens_per_cycle

    def _cycle_cost(self, vocabulary: int) -> float:
        """The weights that one cycle reads, counting the drafter's four-bit ones as halves."""
        shape = self.shape
        target = sum(tensor.rows * tensor.columns for tensor in self._architecture.weights.values())
        trunk = drafter_weights(shape) - 2 * shape.vocab_size * shape.rank
        return VERIFY_COST * target + trunk / 2 + vocabulary * (shape.width + shape.block * shape.rank / 2)

    def _seed(self, done: int) -> int:
        """Differs between processes, and after a resumption."""
        return int(np.random.SeedSequence([self.job.seed, self._processes.rank, done]).generate_state(1)[0])


def _enough(conversations: list[Conversation]) -> bool:
    conversations = corpus.distinct(conversations)
    return len(conversations) >= FEWEST_CONVERSATIONS and any(each.greedy for each in conversations)


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.0f}"


def _time(seconds: float) -> str:
    return f"{int(seconds) // 60:3}:{int(seconds) % 60:02}"
