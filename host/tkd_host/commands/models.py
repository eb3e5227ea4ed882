"""The commands that work on cost models, as functions."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Callable, Iterable, Optional

import numpy as np
from msgspec.structs import replace

from tkd_core.costmodel import metrics
from tkd_core.errors import InputError
from tkd_core.jobs.specs import Progress
from tkd_core.records.logs import Record
from tkd_core.system.files import PathLike, Paths, check_output_file, path_list, refuse_overwriting, write_file
from tkd_host.commands.splitting import evaluate_split
from tkd_host.data.logs import stream_records
from tkd_host.learning.architectures import TEACHERS
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model, to_bundle


def score_records(model: CostModel, records: Iterable[Record]) -> np.ndarray:
    """Score records in order, a batch at a time."""
    scores = []
    for device, run in itertools.groupby(records, lambda record: record.device):
        while schedules := [record.schedule for record in itertools.islice(run, 1024)]:
            scores.append(model.score(model.info.featurize(schedules, device)))
    return np.concatenate(scores)


def export(model: PathLike, out: PathLike) -> None:
    """Write a teacher or a student as an ONNX bundle."""
    refuse_overwriting(out, [model])
    loaded = read_model(model)
    check_output_file(Path(out))
    write_file(Path(out), to_bundle(loaded))


def score(model: PathLike, paths: Paths) -> np.ndarray:
    """Give a score for each record, in order. Higher is faster, within one task."""
    return score_records(read_model(model), stream_records(paths, files_apart=True))


def evaluate(
    model: PathLike,
    paths: Paths,
    *,
    split: Optional[str] = None,
    features: Optional[str] = None,
    prune: float = 0.0,
    cache: Optional[PathLike] = None,
    seed: int = 0,
    progress: Callable[[Progress], None] = lambda _: None,
) -> metrics.Evaluation:
    """Measure how well a model ranks the first programs of each task in the logs.

    With `split`, a new one of its architecture, which `model` may just name, first learns from a part of them.
    """
    if split is not None:
        return evaluate_split(model, path_list(paths), split, features, prune, cache, seed, progress)
    if features or prune or cache:
        raise InputError("--features, --prune and --cache are for the training of --split; add it, or leave them out")
    if model in TEACHERS and not os.path.exists(model):
        raise InputError(f"{model} is an architecture, not a trained model; add --split, or give a model's file")
    loaded = read_model(model)
    pools = metrics.pools(stream_records(paths))
    figures = metrics.evaluate(lambda pool: score_records(loaded, pool), itertools.chain(*pools), seed)
    return replace(figures, seen_tasks=sum(loaded.info.knows(pool[0].task, pool[0].fingerprint) for pool in pools))
