"""The end of a run: round the weights, choose a shortlist, calibrate, export, judge and store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.dspark.trained import store_trained
from forerun.models import Architecture
from forerun.train import export, importing
from forerun.train.acceptance import Cycles, calibrate, calibration_error, replay
from forerun.train.corpus import Conversation
from forerun.train.job import Job
from forerun.train.plan import TrainingPlan
from forerun.train.student import Student
from forerun.train.teacher import Teacher
from forerun.train.verdict import USEFUL, SpeedUp, speed_up
from forerun.weights.checkpoint import Checkpoint

SHORTLISTS = (8192, 12288, 16384, 24576, 32768, 49152)


@dataclass(frozen=True)
class Finishing:
    job: Job
    checkpoint: Checkpoint
    architecture: Architecture
    plan: TrainingPlan
    held_out: list[Conversation]
    """Of those that the target wrote, all greedy."""
    recorded: list[Conversation]
    """Of the user's, held out too. If there are any, the drafter is judged on them."""
    report: Callable[[str], None]

    def run(
        self, student: Student, tables: Mapping[str, Tensor], counts: NDArray[np.int64]
    ) -> tuple[float, float]:
        """Returns the tokens a cycle, and the least speed-up to expect."""
        network, output = student.network, self.job.output
        self.report("Rounding the drafter, and choosing the tokens that it drafts from.")
        tensors = export.stored_tensors(network)
        export.round_as_stored(network, tensors)
        ids, cycles = self._shortlist(student, counts)
        half = len(cycles.gained) // 2
        error = calibration_error(cycles.part(slice(half, None)), calibrate(cycles.part(slice(half))))
        [judged] = replay(student, self.plan, self.recorded, [ids]) if self.recorded else [cycles]
        expected = self._speed_up(student, judged, ids)
        useful = expected.most >= USEFUL
        # All that reads the model's drafter comes first, since the output may be that very file.
        wins, comparison = self._compare(student.teacher, expected) if useful else (False, [])
        if self.job.store and not wins:
            self._save_incumbent()
        result = export.Export(network, calibrate(cycles), ids, tables)
        export.write_export(output, result, tensors, self.checkpoint, self.architecture, rejected=not wins)
        self.report(
            f"Wrote {output} ({output.stat().st_size / 2**20:.1f} MiB), which drafts from "
            f"{self._size(ids):,} tokens: {cycles.tokens_per_cycle:.2f} tokens a cycle and a calibration "
            f"error of {error:.3f} on {len(self.held_out):,} held-out conversations."
        )
        if self.recorded:
            self.report(
                f"On {len(self.recorded):,} recorded conversations that were held out, it gives "
                f"{judged.tokens_per_cycle:.2f} tokens a cycle."
            )
        for line in comparison:
            self.report(line)
        if self.job.store and wins:
            self._store()
        self.report(
            f"Expect {expected} times the plain speed: more for code and sums, less for prose. "
            "`forerun bench spec` measures it."
            if useful
            else f"This drafter is useless: it would give the model {expected} times its plain speed. "
            "Train for more --minutes, on a GPU."
        )
        return judged.tokens_per_cycle, expected.least

    def _shortlist(self, student: Student, counts: NDArray[np.int64]) -> tuple[Tensor | None, Cycles]:
        """The one that promises the greatest speed-up. None is the whole vocabulary."""
        least = 0
        if self.job.start:  # narrow conversations must not cost it the tokens of all other subjects
            known = importing.known_tokens(self.job.start, self.architecture)
            counts, least = counts + np.isin(np.arange(len(counts)), known), len(known)
        ranked = np.argsort(-counts, kind="stable")  # ties go to the lower id, which is usually the commoner
        sizes = (size for size in SHORTLISTS if min(least, SHORTLISTS[-1]) <= size < len(counts))
        lists = [*(torch.from_numpy(np.sort(ranked[:size])).to(student.device) for size in sizes), None]
        results = [*zip(lists, replay(student, self.plan, self.held_out, lists), strict=True)]
        for ids, cycles in results:
            self.report(
                f"Drafting from {self._size(ids):,} tokens: {cycles.tokens_per_cycle:.3f} tokens a cycle"
            )
        return max(results, key=lambda result: self._speed_up(student, result[1], result[0]))

    def _compare(self, teacher: Teacher, expected: SpeedUp) -> tuple[bool, list[str]]:
        """Whether the new drafter is to replace the model's, and the lines that say so."""
        if not self.job.store or not self.job.incumbent:
            return True, []
        file = read_dspark(self.job.incumbent, self.architecture)
        if importing.obstacle(file):
            return False, [f"The model keeps its drafter, which this cannot be compared with; {self._usage}."]
        network, _, ids, tables = importing.import_drafter(file, self.architecture, "the model's drafter")
        rival, ids = Student(network, teacher, tables), None if ids is None else ids.to(teacher.device)
        [cycles] = replay(rival, self.plan, self.recorded or self.held_out, [ids])
        measured = f"The drafter that the model had gives {cycles.tokens_per_cycle:.2f} tokens a cycle there."
        if self._speed_up(rival, cycles, ids) < expected:
            return True, [measured]
        return False, [measured, f"The model keeps that one, since the new one is no faster; {self._usage}."]

    def _save_incumbent(self) -> None:
        """If it is the file that the export replaces."""
        incumbent, output = self.job.incumbent, self.job.output
        if incumbent and output.exists() and output.samefile(incumbent.path):
            path = store_trained(output, self.architecture)
            self.report(f"The model's drafter was {output}, and is now {path}.")

    def _store(self) -> None:
        try:
            path = store_trained(self.job.output, self.architecture)
        except OSError as problem:
            self.report(f"The drafter cannot be stored for its model ({problem}); {self._usage}.")
        else:
            self.report(f"{self.checkpoint.name} now finds it with no flag, as {path}.")

    @property
    def _usage(self) -> str:
        return f"give --draft-model {self.job.output} to use it"

    def _size(self, ids: Tensor | None) -> int:
        return self.architecture.vocab_size if ids is None else len(ids)

    def _speed_up(self, student: Student, cycles: Cycles, ids: Tensor | None) -> SpeedUp:
        return speed_up(cycles, self.architecture, student.network.shape, self._size(ids))
