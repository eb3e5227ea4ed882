"""The commands that work on cost models, as functions."""

from __future__ import annotations

import itertools
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Optional, Sequence

import numpy as np

from tkd_core import lock, metrics
from tkd_core.errors import InputError
from tkd_core.files import PathLike, Paths, check_output_file, path_list, read_file, refuse_overwriting, write_file
from tkd_core.jobs import Progress
from tkd_core.records import Record
from tkd_host import architectures
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import load_model, to_bundle, to_safetensors
from tkd_host.learning.transfer import from_logs
from tkd_host.logs import files_of, read_some


def _load(path: PathLike) -> CostModel:
    return load_model(read_file(path), str(path))


def _score(model: CostModel, records: Sequence[Record]) -> np.ndarray:
    scores = []
    for device, run in itertools.groupby(records, lambda record: record.device):
        while schedules := [record.schedule for record in itertools.islice(run, 1024)]:
            scores.append(model.score(model.info.featurize(schedules, device)))
    return np.concatenate(scores)


def train(
    paths: Paths,
    out: PathLike,
    *,
    arch: Optional[str] = None,
    teacher: Optional[PathLike] = None,
    seed: int = 0,
    progress: Callable[[Progress], None] = lambda _: None,
) -> None:
    """Train a teacher on Ansor logs or, given one, distil its student. An `out` that ends in .onnx gets a bundle."""
    if arch and teacher:
        raise InputError("a student has its teacher's architecture; give --arch or --teacher, not both")
    paths = path_list(paths)
    refuse_overwriting(out, [teacher, *files_of(paths)])
    start = _load(teacher) if teacher else architectures.teacher_architecture(arch or architectures.DEFAULT)
    check_output_file(Path(out))
    progress(Progress("reading"))
    lesson = from_logs(read_some(paths).records, start, seed)
    began, steps, held = time.monotonic(), itertools.count(), ExitStack()

    def proceed() -> bool:
        done = next(steps)
        if done and done % 20 == 0:
            progress(Progress("training", seconds_left=(time.monotonic() - began) * (lesson.plan.steps / done - 1)))
        held.close()  # between two steps, an agent on this machine may time
        held.enter_context(lock.working())
        return True

    with held:
        model = lesson.run(proceed)
    write_file(Path(out), to_bundle(model) if Path(out).suffix == ".onnx" else to_safetensors(model))


def export(model: PathLike, out: PathLike) -> None:
    """Write a teacher or a student as an ONNX bundle."""
    refuse_overwriting(out, [model])
    loaded = _load(model)
    check_output_file(Path(out))
    write_file(Path(out), to_bundle(loaded))


def score(model: PathLike, paths: Paths) -> np.ndarray:
    """A score for each record, in order. Higher is faster, within one task."""
    return _score(_load(model), read_some(paths).records)


def evaluate(model: PathLike, paths: Paths, *, seed: int = 0) -> metrics.Evaluation:
    """How well a model ranks the first programs of each task in the logs."""
    loaded = _load(model)
    return metrics.evaluate(lambda records: _score(loaded, records), read_some(paths).records, seed)
