"""One cell of the ablation: a method, on one fold of one target, with one seed."""

from __future__ import annotations

import itertools
import json
import threading
from functools import lru_cache
from pathlib import Path
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import xgboost

from tkd_agent.jobs.adapt import adapt_on
from tkd_agent.jobs.link import Link, WarmStart
from tkd_agent.jobs.testbeds.replay import Replay
from tkd_core.costmodel import metrics
from tkd_core.features import FEATURE_SETS
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AdaptJob, Progress
from tkd_core.records.logs import Record, by_task
from tkd_core.system.files import write_file
from tkd_host.commands.models import score_records
from tkd_host.data.cache import featurize_logs
from tkd_host.data.examples import Examples, cached_examples
from tkd_host.data.logs import find_logs, stream_records
from tkd_host.learning import transfer
from tkd_host.learning.architectures import teacher_architecture
from tkd_host.learning.distiller import Distiller
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model, to_safetensors

SOURCE, TARGETS = "v100", ("k80", "mi50")
FOLDS = SEEDS = range(3)
RATIO = 0.09
PUBLISHED = "tkd", "tlp", "mamba", "bilstm"
MODELS = {
    **{name: teacher_architecture(name, "gpu") for name in ("tiles", *PUBLISHED)},
    **{f"{name} on tiles": teacher_architecture(name, "gpu", "tiles") for name in PUBLISHED},
}
# The transfer and the sampler of each method.
METHODS = {
    "distill + filter": ("distill", "tkd"),
    "distill + rdu": ("distill", "rdu"),
    "continual + rdu": ("continual", "rdu"),
    **{name: (name, "random") for name in ("distill", "finetune", "moses", "multitask", "continual", "scratch")},
}
CHANCE, TEACHER, TREES, DEFAULT = "random pick", "teacher alone", "trees", "distill + filter"


class Cell(NamedTuple):
    """A cell is one run of the ablation. `ratio` is the share of the target's pool that is labelled."""

    model: str
    target: str
    method: str
    ratio: float
    seed: int
    fold: int


def cells_of(
    model: str, method: str, ratio: float, seeds: int = len(SEEDS), targets: Sequence[str] = TARGETS
) -> List[Cell]:
    """List a method's cells: each target, seed and fold."""
    runs = itertools.product(targets, range(1 if method == TEACHER else seeds), FOLDS)
    return [Cell(model, target, method, ratio, seed, fold) for target, seed, fold in runs]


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
    how, sampler = METHODS[method]
    job = AdaptJob(names=("log",), ratio=ratio, sampler=sampler, transfer=how, seed=seed, replay=True)
    distiller = Distiller(job, teacher, teacher.info.kind)
    adapt_on(Replay(records), job, [], DirectLink(distiller))
    return distiller.student


class Ablation(NamedTuple):
    """This finds the public `records`, and keeps the teachers and the cache in `folder`."""

    records: Path
    folder: Path

    def logs(self, device: str, folds: Sequence[int]) -> List[str]:
        """List a device's logs of some folds. Tasks are split by file name, because keys differ between devices."""
        names = json.loads((self.records / "folds.json").read_text())
        files = [self.records / device / f"{name}.json.gz" for fold in folds for name in names[fold]]
        return [f"{device}={file}" for file in files if file.exists()]

    def teacher_path(self, model: str, fold: int) -> Path:
        """Name the file of a fold's teacher."""
        return self.folder / f"{model}-{fold}.safetensors"

    def source_examples(self, start: CostModel, fold: int) -> List[Examples]:
        """Read the source device's records of the tasks that a fold learns from."""
        logs = find_logs(self.logs(SOURCE, _others(fold)))
        return cached_examples(featurize_logs(logs, start.info, self.folder / "cache"), start.info)

    def train_teacher(self, which: Tuple[str, int]) -> None:
        """Train and write the teacher of one model and fold."""
        model, fold = which
        start = transfer.new_model(MODELS[model], "gpu", seed=0)
        examples = self.source_examples(start, fold)
        write_file(self.teacher_path(model, fold), to_safetensors(transfer.from_scratch(start, examples, 0).run()))

    def pools(self, device: str, fold: int) -> Tuple[List[Record], List[Record]]:
        """Return the pools of the tasks to learn from, and of those to test on."""
        *training, test = (_pools(*self.logs(device, [part])) for part in (*_others(fold), fold))
        return list(itertools.chain(*training)), test

    def run(self, cell: Cell) -> metrics.Evaluation:
        """Run one cell, whose teacher must have been trained."""
        training, test = self.pools(cell.target, cell.fold)
        if cell.method == CHANCE:
            rng = np.random.default_rng([cell.seed, cell.fold])
            return metrics.evaluate(lambda pool: rng.random(len(pool)), test)
        if cell.method == TREES:
            return metrics.evaluate(_trees(MODELS[cell.model].features, training, cell.seed), test)
        model = read_model(self.teacher_path(cell.model, cell.fold))
        if cell.method != TEACHER:
            model = replay(training, model, cell.method, cell.ratio, cell.seed)
        return evaluate_unseen(model, test)


def _others(fold: int) -> List[int]:
    return [other for other in FOLDS if other != fold]


def _trees(feature_set: str, training: Sequence[Record], seed: int) -> metrics.Scorer:
    """Fit XGBoost, untuned, to the logarithm of latency less its task's mean. It reads all rows side by side."""

    def features(pool: Sequence[Record]) -> np.ndarray:
        extract = FEATURE_SETS[feature_set].extract
        return extract([record.schedule for record in pool], pool[0].device).reshape(len(pool), -1)

    logs = [np.log([record.latency or 0 for record in pool]) for pool in by_task(training)]
    rows = np.concatenate(list(map(features, by_task(training))))
    data = xgboost.DMatrix(rows, np.concatenate([each.mean() - each for each in logs]))
    trees = xgboost.train({"max_depth": 6, "eta": 0.1, "nthread": 1, "seed": seed}, data, 200)
    return lambda pool: trees.inplace_predict(features(pool))


def evaluate_unseen(model: CostModel, test: Sequence[Record]) -> metrics.Evaluation:
    """Evaluate a model, and make sure that it has learned from none of these tasks."""
    assert not {record.task for record in test} & set(model.info.tasks), "a test task was trained on"
    return metrics.evaluate(lambda pool: score_records(model, pool), test)


@lru_cache(maxsize=9)
def _pools(*logs: str) -> List[Record]:
    return list(itertools.chain(*metrics.pools(stream_records(logs))))
