"""The students of one job: the one that it starts with, and each better one."""

from __future__ import annotations

from pathlib import Path
from typing import List, Optional, Sequence

from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.hardware.device import Kind
from tkd_core.jobs.specs import AdaptJob, AnyJob
from tkd_core.records.logs import Record
from tkd_core.system.files import read_file
from tkd_export import with_comparison
from tkd_host.data.examples import Examples, count_programs, measured_examples, unmeasured_examples
from tkd_host.learning import promotion, transfer
from tkd_host.learning.architectures import student_architecture
from tkd_host.learning.methods import METHODS
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel
from tkd_host.learning.recipes import reads_steps
from tkd_host.learning.storage import load_model, read_model, to_bundle
from tkd_host.learning.training import Proceed

# A tuning job's time for training is short, and is not spent on a verdict that would be chance.
_FEWEST_HELD_TUNING, _FEWEST_HELD_ADAPTING = 6, 2
_SHIPPED = Path(__file__).parent.parent / "shipped"
SHIPPED_TEACHERS = {kind: _SHIPPED / f"{kind}-teacher.safetensors" for kind in SHIPPED_STUDENTS}


class Distiller:
    """Trains one job's students, and holds the best so far as `student`.

    `given` is the teacher of an adapting job, or a tuning job's first student and its teacher too. Without it, the
    shipped models serve. The trainer calls `study` once if the job has a pool, and `learn` as measurements arrive.

    Every student starts from the first one again: one that went on from the last would overfit the earliest batches.
    """

    def __init__(self, spec: AnyJob, given: Optional[CostModel], kind: Kind) -> None:
        self._seed, self._adapting = spec.seed, isinstance(spec, AdaptJob)
        self._transfer = spec.transfer if isinstance(spec, AdaptJob) else "distill"
        self._teacher = given or read_model(SHIPPED_TEACHERS[kind])
        self._teacher.info.require_kind(kind)
        self._pool: List[Examples] = []
        self._method, self._method_pool = METHODS.get(self._transfer), Pool([], [])
        self._untrained = False  # the first student is its teacher cut down, and knows less
        self._bundle: Optional[bytes] = None
        self._whole_tasks: Optional[bool] = None  # are held back. The first training run settles it for the job
        self._comparison: Optional[StudentComparison] = None
        if self._transfer == "scratch":
            self._first = transfer.new_model(student_architecture(self._teacher.info.architecture), kind, self._seed)
        elif self._transfer == "finetune" or self._method or (given and not self._adapting):
            self._first = self._teacher
        elif given:
            self._first, self._untrained = transfer.cut_down(given), True
        else:
            self._bundle = read_file(SHIPPED_STUDENTS[kind])
            self._first = load_model(self._bundle, str(SHIPPED_STUDENTS[kind]))
        self.student = self._first
        self._start = self._offered  # what the job would give with no measurement

    @property
    def _offered(self) -> CostModel:
        return self._teacher if self._untrained else self.student

    @property
    def bundle(self) -> bytes:
        """This is the model to send to the agent. An adapting job's says how it compares with the job's first."""
        self._bundle = self._bundle or to_bundle(self._offered)
        return with_comparison(self._bundle, self._comparison) if self._comparison else self._bundle

    def study(self, pool: Sequence[Record], proceed: Proceed = lambda _: True) -> None:
        """Take the unmeasured programs on which students learn their teacher's scores.

        On raw steps only the first student does, to make up for the layers that it has lost. Its successors keep to
        the paper, and learn from measurements and attention maps.
        """
        if self._method:
            self._method_pool = Pool.of(pool, self._teacher.info)
        elif self._transfer == "distill":
            examples = unmeasured_examples(pool, self._teacher.info)
            self._pool = [] if reads_steps(self._teacher.info.architecture) else examples
            if examples and self._untrained:
                self._first = transfer.imitate(self._first, self._teacher, examples, self._seed).run(proceed)
                self._start = self._first
                self.promote(self._first)

    def learn(self, records: Sequence[Record], proceed: Proceed = lambda _: True) -> Optional[bool]:
        """Train a student on all the device's records so far, less those that are held back.

        Return whether it took the last one's place, or None while the records are too few to try.
        """
        whole_tasks = self._whole_tasks
        if whole_tasks is None:
            whole_tasks = self._adapting and promotion.can_spare_tasks(records)
        parts = promotion.hold_back(records, whole_tasks)
        examples, held = (measured_examples(part, self._first.info) for part in parts)
        won = None
        if examples and count_programs(held) >= (_FEWEST_HELD_ADAPTING if self._adapting else _FEWEST_HELD_TUNING):
            self._whole_tasks = whole_tasks
            challenger = self._train(examples, proceed)
            # A student from an older store reads other features than those that are trained now.
            alike = self.student.info.architecture.features == challenger.info.architecture.features
            its_own = held if alike else measured_examples(parts[1], self.student.info)
            won = promotion.agreement(challenger, held) > promotion.agreement(self.student, its_own)
            if won:
                self.promote(challenger)
        if self._adapting:
            self._comparison = promotion.compare(self._start, self._offered, held)
        return won

    def _train(self, examples: List[Examples], proceed: Proceed) -> CostModel:
        if self._method:
            pool = self._method_pool if self._method_pool.here else Pool(examples, examples)
            return self._method(self._teacher, examples, pool, self._seed, proceed)
        if self._transfer == "scratch":
            return transfer.from_scratch(self._first, examples, self._seed).run(proceed)
        if self._transfer == "finetune":
            return transfer.update(self._first, examples, self._seed).run(proceed)
        if not self._pool:
            return transfer.update(self._first, examples, self._seed, self._teacher).run(proceed)
        adapted = transfer.adapted_teacher(self._teacher, examples, self._seed, proceed)
        return transfer.imitate(self._first, adapted, self._pool, self._seed).run(proceed)

    def promote(self, student: CostModel) -> None:
        """Make `student` the one that the agent gets, and that the next must beat."""
        self.student, self._untrained, self._bundle = student, False, None
