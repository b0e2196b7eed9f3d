"""A run's two phases, writing and learning: each goes by the clock, reports, and saves checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from forerun.contracts.errors import ModelError
from forerun.train import corpus
from forerun.train.acceptance import replay
from forerun.train.corpus import Conversation, Openings
from forerun.train.job import Job
from forerun.train.learner import Learner
from forerun.train.plan import TrainingPlan
from forerun.train.process_group import ProcessGroup
from forerun.train.saved import WEIGHTS, Saved
from forerun.train.scripts import Scripts, Turns
from forerun.train.teacher import Teacher
from forerun.train.writer import Writer

FEWEST_CONVERSATIONS = 16
REPORT_SECONDS = 15
MEASUREMENTS = 5  # of held-out acceptance along the way


@dataclass(frozen=True, kw_only=True)
class Phases:
    name: str
    """The target's."""
    modes: list[Turns]
    """The template's default comes first."""
    job: Job
    plan: TrainingPlan
    writing_share: float
    saved: Saved
    processes: ProcessGroup
    report: Callable[[str], None]
    clock: Callable[[], float]

    @property
    def seconds(self) -> float:
        return 60 * self.job.minutes

    def write(
        self,
        teacher: Teacher,
        scripts: Callable[[int], Scripts],
        conversations: list[Conversation],
        spent: float,
    ) -> float:
        """Add to `conversations` until writing's share of the time is spent, and return the time spent.

        `scripts` takes a seed.
        """
        deadline, elapsed = self.writing_share * self.seconds, self._stopwatch(spent)
        if spent >= deadline and _enough(conversations):
            return spent
        seed, plan = self._seed(len(conversations)), self.plan
        torch.manual_seed(seed)
        writer = Writer(teacher, scripts(seed), plan.rows, plan.length, self._openings(teacher))
        stride, steps = 128 if teacher.device.type == "cuda" else 8, 0
        saved_at, done = spent, False
        started = reported_at = elapsed()
        while not done:
            conversations += self.processes.pool(writer.write(stride))
            steps, spent = steps + stride, elapsed()
            due = spent >= saved_at + self.job.checkpoint_seconds
            if spent < deadline and spent < reported_at + REPORT_SECONDS and not due:
                continue
            everything = conversations + self.processes.pool(writer.unfinished())
            done = spent >= deadline and _enough(everything)
            if done:
                conversations[:] = everything
            elif spent >= deadline and steps > FEWEST_CONVERSATIONS * 8 * plan.length // plan.rows + 4096:
                raise ModelError(f"{self.name} writes too few replies to train on")
            if done or due:
                saved_at = spent
                if self.processes.leads and everything:
                    self.saved.write_conversations(everything, spent)
            if done or due or spent >= reported_at + REPORT_SECONDS:
                reported_at, rate = spent, steps * plan.rows * self.processes.size / (spent - started)
                self.report(
                    f"{_time(spent)} wrote {len(everything):,} conversations, "
                    f"{sum(len(each.tokens) for each in everything):,} tokens, at {rate:,.0f} t/s"
                )
        return spent

    def learn(
        self,
        learner: Learner,
        training: list[Conversation],
        sample: list[Conversation],
        spent: float,
        progress: float,
    ) -> float:
        """Train until the time is spent. Returns the tokens a cycle at the start."""
        elapsed, saved_at, seed = self._stopwatch(spent), spent, self._seed(learner.steps)
        torch.manual_seed(seed)
        rng, plan, teacher = np.random.default_rng(seed), self.plan, learner.student.teacher
        openings = self._openings(teacher)
        batches = corpus.shuffled(training, plan.tokens, teacher.context, self.modes[0], rng, openings)
        if not learner.steps:
            learner.start(next(batches))

        def measured() -> float:
            return replay(learner.student, plan, sample)[0].tokens_per_cycle

        before, reported_at = measured(), elapsed()
        self.report(f"{_time(reported_at)} step {learner.steps:,}: {before:.2f} tokens a cycle, held out")

        # Writing may have overrun a short budget; training still gets its share.
        deadline = max(self.seconds, spent + (1 - self.writing_share) * self.seconds * (not learner.steps))
        first, losses, lessons = True, [], learner.lessons(batches, rng)
        while progress < 1:
            losses.append(learner.step(*next(lessons), progress))
            earlier, (last, spent) = progress, (spent, elapsed())
            if first:  # it compiles, which is no progress
                first = False
                continue
            progress = (
                1.0 if spent >= deadline else 1 - (1 - progress) * (deadline - spent) / (deadline - last)
            )
            measuring = progress < 1 and int(progress * MEASUREMENTS) > int(earlier * MEASUREMENTS)
            saving = progress == 1 or spent >= saved_at + self.job.checkpoint_seconds
            if not (measuring or saving or spent >= reported_at + REPORT_SECONDS):
                continue
            if not np.isfinite(loss := float(torch.stack(losses).mean())):
                raise ModelError(f"training diverged by step {learner.steps:,}; the last checkpoint is kept")
            rate = len(losses) * self.processes.size * plan.tokens / plan.visits / (spent - reported_at)
            losses, reported_at, saved_at = [], spent, spent if saving else saved_at
            if self.processes.leads:
                if saving:
                    scale = learner.network.shape.embedding_scale
                    content = {"seconds": spent, "progress": progress, "embedding_scale": scale}
                    self.saved.write(WEIGHTS, content | {"learner": learner.state()})
                held = f", {measured():.2f} tokens a cycle, held out" if measuring else ""
                self.report(
                    f"{_time(spent)} step {learner.steps:,} ({progress:.0%}): {rate:,.0f} t/s, "
                    f"loss {loss:.3f}{held}"
                )
        return before

    def _openings(self, teacher: Teacher) -> Openings:
        return teacher.shareable([turns.opening for turns in self.modes])

    def _seed(self, done: int) -> int:
        """Differs between processes, and after a resumption."""
        return int(np.random.SeedSequence([self.job.seed, self.processes.rank, done]).generate_state(1)[0])

    def _stopwatch(self, spent: float) -> Callable[[], float]:
        origin = self.clock() - spent
        return lambda: self.processes.agree(self.clock() - origin)


def _enough(conversations: list[Conversation]) -> bool:
    conversations = corpus.distinct(conversations)
    return len(conversations) >= FEWEST_CONVERSATIONS and any(each.greedy for each in conversations)


def _time(seconds: float) -> str:
    return f"{int(seconds) // 60:3}:{int(seconds) % 60:02}"
