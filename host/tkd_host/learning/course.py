"""The students of one job: the one that it starts with, and each better one."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Sequence

from tkd_core.bundle import SHIPPED_STUDENT
from tkd_core.files import read_file
from tkd_core.jobs import AdaptJob, AnyJob
from tkd_core.records import Record
from tkd_host.learning.storage import load_model, to_bundle
from tkd_host.learning.transfer import cut_down, from_batches

SHIPPED_TEACHER = Path(__file__).parent.parent / "shipped" / "cpu-teacher.safetensors"


class Course:
    def __init__(self, spec: AnyJob, cost_model: bytes) -> None:
        """`cost_model` is the teacher of an adapting job, or a tuning job's first student and its teacher too."""
        self._seed = spec.seed
        self._transfer = spec.transfer if isinstance(spec, AdaptJob) else "distill"
        if cost_model:
            adapting = isinstance(spec, AdaptJob)
            self.teacher = load_model(cost_model, "the --teacher file" if adapting else "the --model file")
            self._student = cut_down(self.teacher) if adapting else self.teacher
            self.bundle = to_bundle(self.teacher)  # until it is trained, a cut-down student knows less
        else:
            self.bundle = read_file(SHIPPED_STUDENT)
            self.teacher = load_model(read_file(SHIPPED_TEACHER), str(SHIPPED_TEACHER))
            self._student = load_model(self.bundle, str(SHIPPED_STUDENT))

    def learn(self, records: Sequence[Record], proceed: Callable[[], bool]) -> None:
        lesson = from_batches(records, self._student, self.teacher, self._transfer, self._seed)
        if lesson:
            self.bundle = to_bundle(lesson.run(proceed))
