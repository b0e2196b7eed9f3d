"""A training run from end to end: write conversations, train on them, and finish the drafter."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from forerun.contracts.errors import CapacityError, PromptError
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.files import signature
from forerun.models import read_architecture
from forerun.text import Tokenizer
from forerun.train import corpus, importing, recorded
from forerun.train.corpus import Conversation
from forerun.train.finishing import Finishing
from forerun.train.job import Job, Outcome
from forerun.train.learner import Learner
from forerun.train.network import Network
from forerun.train.phases import MEASUREMENTS, Phases
from forerun.train.plan import WRITING_SHARE, choose_shape, drafter_weights, forecast, free_memory, make_plan
from forerun.train.process_group import ProcessGroup
from forerun.train.saved import WEIGHTS, Saved
from forerun.train.scripts import Scripts, make_scripts, own_openings, read_turns
from forerun.train.student import Student
from forerun.train.teacher import Teacher
from forerun.util.memory import format_bytes
from forerun.weights.checkpoint import Checkpoint

__all__ = ["Job", "Run"]

USEFUL_STEPS = 1000
SCRIPT_TOKENS, FEWEST_SCRIPTS, MOST_SCRIPTS = 500, 2000, 100_000  # a script is made for so many tokens
MOST_REPEATS = 4  # of a recorded conversation, for each time that a written one is seen
UNFOCUSED_SHARE = 0.1  # of the time is for writing, if no recorded prompt is short enough to vary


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
        self._report = report if processes.leads else lambda _: None
        self._architecture = architecture = read_architecture(checkpoint)
        self._modes = read_turns(tokenizer)
        self._start = job.start and importing.read_whole(job.start, architecture)
        if job.start and self._start:
            self.shape = importing.shape_of(self._start, architecture, job.start.name)
        else:
            self.shape = choose_shape(architecture, tokenizer, job.layers, job.convolutions)
        self._free = free_memory(processes.device, job.memory)
        prompted = bool(any(job.material) or job.recordings)
        plan = make_plan(architecture, self.shape, processes.device, self._free, prompted)
        self.plan = processes.pool([plan])[0]
        self.saved = Saved(job.output, self._identity())
        everything = (
            recorded.read_conversations(job.recordings, tokenizer, architecture.vocab_size, self._report)
            if job.recordings
            else []
        )
        self._recorded, self._recorded_held_out = recorded.split(everything)
        varied = any(each.replies.argmax() <= self._room for each in self._recorded)
        self._phases = Phases(
            name=checkpoint.name,
            modes=self._modes,
            job=job,
            plan=self.plan,
            writing_share=UNFOCUSED_SHARE if self._recorded and not varied else WRITING_SHARE,
            saved=self.saved,
            processes=processes,
            report=self._report,
            clock=clock,
        )

    def train(self, progress: Progress | None = None) -> Outcome | None:
        """The outcome goes to the leader. `progress` is for loading the model."""
        with self._within_memory():
            conversations, written_seconds = self.saved.read_conversations()
            resumed = self.saved.read(WEIGHTS) if conversations else None
            spent = resumed["seconds"] if resumed else written_seconds
            own, tokens = self._own_openings(), self._announce(spent)
            teacher = Teacher(
                self._architecture, self._processes.device, self.plan.quantized, progress, self.plan.fp8
            )
            if resumed is None:
                scripts = partial(self._scripts, own, tokens)
                written_seconds = spent = self._phases.write(teacher, scripts, conversations, spent)
                torch.cuda.empty_cache()
            training, held_out = corpus.split(conversations, self.plan.held_out)
            training, judged = self._with_recorded(training, teacher.context)
            counts = corpus.token_counts(training, self.shape.vocab_size)

            network, tables = self._network(teacher, resumed)
            student, done = Student(network, teacher, tables), 0.0
            learner = Learner(student, self.plan, counts, self._processes, continued=bool(self._start))
            if resumed:
                learner.restore(resumed.pop("learner"))
                # With more minutes than before, less of the run lies behind, and the rate rises again.
                trained, left = spent - written_seconds, max(0, self._phases.seconds - spent)
                done = min(resumed["progress"], trained / (trained + left))
            before = self._phases.learn(
                learner, training, judged or held_out[:: MEASUREMENTS - 1], spent, done
            )
            steps = learner.steps
            del learner  # and with it, the optimisers' memory
            if not self._processes.leads:
                return None
            finishing = Finishing(
                self.job, self._checkpoint, self._architecture, self.plan, held_out, judged, self._report
            )
            after, speed_up = finishing.run(student, tables, counts)
        if not self.job.keep_checkpoint:
            self.saved.remove()
        return Outcome(before, after, steps, speed_up)

    @property
    def _room(self) -> int:
        """For a prompt that the target answers."""
        return self.plan.length * 3 // 4

    def _identity(self) -> dict[str, Any]:
        """An option that format 1 lacks is None by default."""
        job = self.job
        start = job.start and ("auto" if job.start_is_auto else str(job.start.path.resolve()))
        folders = sorted({str(folder.resolve()) for folder in job.recordings})
        return {
            "model": signature(self._architecture),
            "--from": start and _digest((start, drafter_weights(self.shape))),
            "--layers": self.shape.layers,
            "--convolutions": job.convolutions or None,
            "--conversations": _digest(folders) if folders else None,
            "--prompts or --text": _digest(tuple(job.material)),
        }

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        device = self._processes.device
        if self.job.memory and device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(
                self._free / torch.cuda.mem_get_info(device)[1], device
            )
        try:
            yield
        except torch.OutOfMemoryError:
            raise CapacityError(
                f"the GPU ran out of memory, of which {format_bytes(self._free)} was free at the start; "
                "close other programs on it, or give a smaller --memory; the same command resumes"
            ) from None

    def _own_openings(self) -> list[list[int]]:
        own, too_long = own_openings(self._tokenizer, self.job.material, self._room)
        if too_long and not own:
            raise PromptError(
                f"every prompt or excerpt given is over the {self._room} tokens that training has room for"
            )
        if too_long:
            self._report(
                f"Leaving out {too_long} of your prompts and excerpts, which are over {self._room} tokens."
            )
        return own

    def _announce(self, spent: float) -> float:
        """Returns the tokens that this process is expected to write."""
        device, size = self._processes.device, self._processes.size
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        rates = forecast(self._architecture, self.shape, self.plan, device)
        written = rates.written_tokens * self._phases.writing_share * self._phases.seconds
        steps = rates.steps * (1 - self._phases.writing_share) * self._phases.seconds
        self._report(
            f"{self.job.minutes:g} minutes on {name}{f' ({size} processes)' if size > 1 else ''} buy about "
            f"{_rough(written * size)} tokens written by {self._checkpoint.name}, "
            f"then {_rough(steps)} steps of {self.plan.anchors * size:,} drafts "
            f"for a drafter of {sum(drafter_weights(self.shape)) / 1e6:.1f}M weights."
        )
        if steps < USEFUL_STEPS and not self._start:
            self._report(f"Expect a weak drafter: a useful one takes {USEFUL_STEPS:,} steps or more.")
        if self._recorded:
            tokens = sum(len(each.tokens) for each in self._recorded)
            self._report(
                f"Learning from {len(self._recorded):,} recorded conversations of {tokens:,} tokens, and "
                f"holding out {len(self._recorded_held_out):,}."
            )
        if spent:
            self._report(f"Resuming from {self.saved.folder}, {spent / 60:.1f} minutes in.")
        return written

    def _scripts(self, own: list[list[int]], tokens: float, seed: int) -> Scripts:
        count = min(max(int(tokens / SCRIPT_TOKENS), FEWEST_SCRIPTS), MOST_SCRIPTS)
        variants = recorded.variants(self._recorded, self._tokenizer, self._modes, self._room, count, seed)
        return make_scripts(self._tokenizer, self.shape.vocab_size, own, count, seed, variants)

    def _with_recorded(
        self, written: list[Conversation], context: int
    ) -> tuple[list[Conversation], list[Conversation]]:
        """All that is trained on, and the recorded conversations that are held out."""
        length = min(context, self.plan.tokens)
        if long := sum(len(each.tokens) > length for each in self._recorded + self._recorded_held_out):
            self._report(f"Cutting {long:,} recorded conversations into parts of up to {length:,} tokens.")
        training, held_out = (
            [part for each in group for part in recorded.cut_to(each, length)]
            for group in (self._recorded, self._recorded_held_out)
        )
        theirs, ours = (sum(len(each.tokens) for each in group) for group in (training, written))
        return written + training * min(MOST_REPEATS, math.ceil(ours / max(1, theirs))), held_out

    def _network(
        self, teacher: Teacher, resumed: dict[str, Any] | None
    ) -> tuple[Network, Mapping[str, Tensor]]:
        """With the tables that it does not borrow."""
        if self._start:
            start = importing.import_drafter(self._start, self._architecture, "")
            return start.network, start.tables
        # At unit size, the anchor's embedding is not drowned by what the first layer adds to it.
        norms = torch.linalg.vector_norm(teacher.embedding, dim=1).float()
        scale = (
            resumed.get("embedding_scale", 1.0) if resumed else self.shape.width**0.5 / float(norms.median())
        )
        torch.manual_seed(self.job.seed)  # the same first weights in every process
        with teacher.device:
            return Network(replace(self.shape, embedding_scale=float(np.float32(scale)))), {}


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.0f}"
