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

from tkd_agent.jobs.adapt import adapt_on
from tkd_agent.jobs.link import Link, WarmStart
from tkd_agent.jobs.testbeds.replay import Replay
from tkd_core.costmodel import metrics
from tkd_core.costmodel.bundle import Architecture
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AdaptJob, Progress
from tkd_core.records.logs import Record
from tkd_core.system.files import write_file
from tkd_host.commands.models import score_records
from tkd_host.data.cache import featurize_logs
from tkd_host.data.examples import Examples, cached_examples, unmeasured_examples
from tkd_host.data.logs import find_logs, stream_records
from tkd_host.data.pruning import prune
from tkd_host.learning import transfer
from tkd_host.learning.architectures import TEACHERS, teacher_architecture
from tkd_host.learning.distiller import Distiller
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model, to_safetensors

SOURCE, TARGETS = "v100", ("k80", "mi50")
FOLDS = SEEDS = range(3)
# The folds to learn from, and the one to test on. The last two are for validation, and leave the first alone.
SPLITS = [((1, 2), 0), ((0, 2), 1), ((0, 1), 2), ((1,), 2), ((2,), 1)]
VALIDATION = 3, 4
RATIOS = 0.01, 0.03, 0.09
ARCHITECTURES = {name: teacher_architecture(name, "gpu") for name in ("tiles", "tkd", "tlp")}
# Other designs, beside the default. They run with the default method only.
VARIANTS: Dict[str, Architecture] = {
    "narrow": replace(ARCHITECTURES["tiles"], width=32, encoder_layers=1),
    "no-limits": ARCHITECTURES["tiles"],  # its devices have no name, and so none of the table's limits
    "nests": TEACHERS["tiles"],  # the CPU's features and network
}
MODELS = {
    **ARCHITECTURES,
    **VARIANTS,
    **{name: TEACHERS[name] for name in ("mamba", "bilstm")},
    **{f"{name} on tiles": replace(TEACHERS[name], features="gpu-tiles") for name in ("mamba", "bilstm")},
    "bilstm, pruned": TEACHERS["bilstm"],
}
# The transfer and the sampler of each method.
METHODS = {
    "scratch": ("scratch", "random"),
    "finetune": ("finetune", "random"),
    "distill": ("distill", "random"),
    "distill + filter": ("distill", "tkd"),
}
OTHER_METHODS = {
    "distill + rdu": ("distill", "rdu"),
    "continual + rdu": ("continual", "rdu"),
    **{name: (name, "random") for name in ("continual", "moses", "multitask")},
}
STUDENT = "'s student"  # after a method: its model is then distilled on the pool
PRUNED = 0.45
CHANCE, TEACHER, DEFAULT = "random pick", "teacher alone", "distill + filter"


class Cell(NamedTuple):
    """A cell is one run of the ablation. `ratio` is the share of the target's pool that is labelled."""

    model: str
    target: str
    method: str
    ratio: float
    seed: int
    fold: int


def cells_of(model: str, method: str, ratio: float, folds: Sequence[int] = FOLDS) -> List[Cell]:
    """List a method's cells: each target, seed and fold."""
    seeds = SEEDS[:1] if method == TEACHER else SEEDS
    return [Cell(model, target, method, ratio, *run) for target in TARGETS for run in itertools.product(seeds, folds)]


def all_cells(models: Sequence[str]) -> List[Cell]:
    """List the cells of the whole ablation, for some models."""
    whole = [(TEACHER, 0.0), (CHANCE, 0.0), *itertools.product(METHODS, RATIOS), ("scratch", 1.0)]
    brief = [(TEACHER, 0.0), (DEFAULT, RATIOS[-1])]
    return [
        cell for model in models for run in (brief if model in VARIANTS else whole) for cell in cells_of(model, *run)
    ]


class DirectLink(Link):
    """This plays the host's part in a job, without the sockets and the store."""

    def __init__(self, distiller: Distiller) -> None:
        self.stop = threading.Event()
        self._distiller = distiller
        self._records: List[Record] = []

    def begin(self, device: Device) -> None:
        pass

    def warm_start(self, tasks: Sequence[str]) -> WarmStart:
        return WarmStart()

    def offer(self, pool: Sequence[Record]) -> None:
        self._distiller.study(pool)

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        self._distiller.learn(self._records)
        return self._distiller.bundle

    def report(self, records: Sequence[Record]) -> None:
        self._records += records

    def progress(self, progress: Progress) -> None:
        pass


def replay(records: Sequence[Record], teacher: CostModel, method: str, ratio: float, seed: int) -> CostModel:
    """Make the student that `tkd adapt --replay` would."""
    how, sampler = {**METHODS, **OTHER_METHODS}[method.removesuffix(STUDENT)]
    job = AdaptJob(names=("log",), ratio=ratio, sampler=sampler, transfer=how, seed=seed, replay=True)
    distiller = Distiller(job, teacher, teacher.info.kind)
    adapt_on(Replay(records), job, [], DirectLink(distiller))
    if not method.endswith(STUDENT):
        return distiller.student
    pool = unmeasured_examples(records, teacher.info)
    return transfer.imitate(transfer.cut_down(distiller.student), distiller.student, pool, seed).run()


class Ablation(NamedTuple):
    """This finds the public `records`, and keeps the teachers and the cache in `folder`."""

    records: Path
    folder: Path

    def logs(self, model: str, device: str, folds: Sequence[int]) -> List[str]:
        """List a device's logs of some folds. Tasks are split by file name, because keys differ between devices."""
        names = json.loads((self.records / "folds.json").read_text())
        files = [self.records / device / f"{name}.json.gz" for fold in folds for name in names[fold]]
        name = f"unnamed-{device}" if model == "no-limits" else device
        return [f"{name}={file}" for file in files if file.exists()]

    def teacher_path(self, model: str, fold: int) -> Path:
        """Name the file of a fold's teacher."""
        return self.folder / f"{model}-{fold}.safetensors"

    def source_examples(self, start: CostModel, model: str, fold: int) -> List[Examples]:
        """Read the source device's records of the tasks that a fold learns from."""
        logs = find_logs(self.logs(model, SOURCE, SPLITS[fold][0]))
        return cached_examples(featurize_logs(logs, start.info, self.folder / "cache"), start.info)

    def train_teacher(self, which: Tuple[str, int]) -> None:
        """Train and write the teacher of one model and fold."""
        model, fold = which
        start = transfer.new_model(MODELS[model], "gpu", seed=0)
        share = PRUNED if model.endswith("pruned") else 0.0
        examples = prune(self.source_examples(start, model, fold), share, seed=0)
        write_file(self.teacher_path(model, fold), to_safetensors(transfer.from_scratch(start, examples, 0).run()))

    def pools(self, model: str, device: str, fold: int) -> Tuple[List[Record], List[Record]]:
        """Return the pools of the tasks to learn from, and of those to test on."""
        learned, held_out = SPLITS[fold]
        *training, test = (_pools(*self.logs(model, device, [part])) for part in (*learned, held_out))
        return list(itertools.chain(*training)), test

    def run(self, cell: Cell) -> metrics.Evaluation:
        """Run one cell, whose teacher must have been trained."""
        training, test = self.pools(cell.model, cell.target, cell.fold)
        if cell.method == CHANCE:
            rng = np.random.default_rng([cell.seed, cell.fold])
            return metrics.evaluate(lambda pool: rng.random(len(pool)), test)
        model = read_model(self.teacher_path(cell.model, cell.fold))
        if cell.method != TEACHER:
            model = replay(training, model, cell.method, cell.ratio, cell.seed)
        return evaluate_unseen(model, test)


def evaluate_unseen(model: CostModel, test: Sequence[Record]) -> metrics.Evaluation:
    """Evaluate a model, and make sure that it has learned from none of these tasks."""
    assert not {record.task for record in test} & set(model.info.tasks), "a test task was trained on"
    return metrics.evaluate(lambda pool: score_records(model, pool), test)


@lru_cache(maxsize=9)
def _pools(*logs: str) -> List[Record]:
    return list(itertools.chain(*metrics.pools(stream_records(logs))))
