"""The commands that work on cost models, as functions."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Iterable

import numpy as np
from msgspec.structs import replace

from tkd_core import metrics
from tkd_core.files import PathLike, Paths, check_output_file, refuse_overwriting, write_file
from tkd_core.records import Record
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model, to_bundle
from tkd_host.logs import stream_records


def score_records(model: CostModel, records: Iterable[Record]) -> np.ndarray:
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
    """A score for each record, in order. Higher is faster, within one task."""
    return score_records(read_model(model), stream_records(paths))


def evaluate(model: PathLike, paths: Paths, *, seed: int = 0) -> metrics.Evaluation:
    """How well a model ranks the first programs of each task in the logs."""
    loaded = read_model(model)
    pools = metrics.pools(stream_records(paths))
    figures = metrics.evaluate(lambda pool: score_records(loaded, pool), itertools.chain(*pools), seed)
    known = {*loaded.info.tasks, *loaded.info.fingerprints}
    return replace(figures, seen_tasks=sum(pool[0].task in known or pool[0].fingerprint in known for pool in pools))
