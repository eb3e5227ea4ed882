"""One cell of the ablation: a method, on one fold of one target, with one seed."""

from __future__ import annotations

import itertools
import json
import threading
from functools import lru_cache
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from msgspec.structs import replace

from tkd_agent.adapting import adapt_on
from tkd_agent.link import Link, Loan
from tkd_agent.testbeds.replay import Replay
from tkd_core import metrics
from tkd_core.bundle import Architecture
from tkd_core.device import Device
from tkd_core.files import write_file
from tkd_core.jobs import AdaptJob, Progress
from tkd_core.records import Record
from tkd_host.architectures import TEACHERS, teacher_architecture
from tkd_host.cache import featurize_logs
from tkd_host.learning import transfer
from tkd_host.learning.course import Course
from tkd_host.learning.examples import cached_examples
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model, to_safetensors
from tkd_host.logs import find_logs, stream_records
from tkd_host.models import score_records

SOURCE, TARGETS = "v100", ("k80", "mi50")
FOLDS = SEEDS = range(3)
RATIOS = 0.01, 0.03, 0.09
ARCHITECTURES = {name: teacher_architecture(name, "gpu") for name in TEACHERS}
# Other designs, beside the default. They run with the default method only.
VARIANTS: Dict[str, Architecture] = {
    "narrow": replace(ARCHITECTURES["tiles"], width=32, encoder_layers=1),
    "no-limits": ARCHITECTURES["tiles"],  # its devices have no name, and so none of the table's limits
    "nests": TEACHERS["tiles"],  # the CPU's features and network
}
MODELS = {**ARCHITECTURES, **VARIANTS}
# The transfer and the sampler of each method.
METHODS = {
    "scratch": ("scratch", "random"),
    "finetune": ("finetune", "random"),
    "distill": ("distill", "random"),
    "distill + filter": ("distill", "tkd"),
}
CHANCE, TEACHER, DEFAULT = "random pick", "teacher alone", "distill + filter"


class Cell(NamedTuple):
    model: str
    target: str
    method: str
    ratio: float
    seed: int
    fold: int


def all_cells(models: Sequence[str]) -> List[Cell]:
    cells = []
    for model, target, seed, fold in itertools.product(models, TARGETS, SEEDS, FOLDS):
        runs: List[Tuple[str, float]] = [(TEACHER, 0.0)] if seed == 0 else []
        if model in VARIANTS:
            runs += [(DEFAULT, RATIOS[-1])]
        else:
            runs += [(CHANCE, 0.0), *itertools.product(METHODS, RATIOS), ("scratch", 1.0)]
        cells += [Cell(model, target, method, ratio, seed, fold) for method, ratio in runs]
    return cells


class DirectLink(Link):
    """The host's part in a job, without the sockets and the store."""

    def __init__(self, course: Course) -> None:
        self.stop = threading.Event()
        self._course = course
        self._records: List[Record] = []

    def begin(self, device: Device) -> None:
        pass

    def borrow(self, tasks: Sequence[str]) -> Loan:
        return Loan()

    def offer(self, pool: Sequence[Record]) -> None:
        self._course.study(pool)

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        self._course.learn(self._records)
        return self._course.bundle

    def report(self, records: Sequence[Record]) -> None:
        self._records += records

    def progress(self, progress: Progress) -> None:
        pass


def replay(records: Sequence[Record], teacher: CostModel, method: str, ratio: float, seed: int) -> CostModel:
    """The student that `tkd adapt --replay` makes."""
    how, sampler = METHODS[method]
    job = AdaptJob(names=("log",), ratio=ratio, sampler=sampler, transfer=how, seed=seed, replay=True)
    course = Course(job, teacher, teacher.info.kind)
    adapt_on(Replay(records), job, [], DirectLink(course))
    return course.student


class Ablation(NamedTuple):
    records: Path
    folder: Path

    def logs(self, model: str, device: str, folds: Sequence[int]) -> List[str]:
        """Tasks are split by file name, because their keys differ between devices."""
        names = json.loads((self.records / "folds.json").read_text())
        files = [self.records / device / f"{name}.json.gz" for fold in folds for name in names[fold]]
        return [f"{'unnamed-' * (model == 'no-limits')}{device}={file}" for file in files if file.exists()]

    def teacher_path(self, model: str, fold: int) -> Path:
        return self.folder / f"{model}-{fold}.safetensors"

    def train_teacher(self, which: Tuple[str, int]) -> None:
        model, fold = which
        start = transfer.new_model(MODELS[model], "gpu", seed=0)
        logs = find_logs(self.logs(model, SOURCE, [other for other in FOLDS if other != fold]))
        examples = cached_examples(featurize_logs(logs, start.info, self.folder / "cache"), start.info)
        write_file(self.teacher_path(model, fold), to_safetensors(transfer.from_scratch(start, examples, 0).run()))

    def run(self, cell: Cell) -> metrics.Evaluation:
        pools = [_pools(*self.logs(cell.model, cell.target, [fold])) for fold in FOLDS]
        test = pools.pop(cell.fold)
        if cell.method == CHANCE:
            rng = np.random.default_rng([cell.seed, cell.fold])
            return metrics.evaluate(lambda pool: rng.random(len(pool)), test)
        model = read_model(self.teacher_path(cell.model, cell.fold))
        if cell.method != TEACHER:
            model = replay(list(itertools.chain(*pools)), model, cell.method, cell.ratio, cell.seed)
        assert not {record.task for record in test} & set(model.info.tasks), "a test task was trained on"
        return metrics.evaluate(lambda pool: score_records(model, pool), test)


@lru_cache(maxsize=6)
def _pools(*logs: str) -> List[Record]:
    return list(itertools.chain(*metrics.pools(stream_records(logs))))
