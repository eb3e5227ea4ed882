"""`tkd eval --split`: train a model on one part of some logs, and test it on the other."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Callable, List, Optional

import numpy as np
from msgspec.structs import replace

from tkd_core.costmodel import metrics
from tkd_core.errors import InputError
from tkd_core.jobs.specs import Progress
from tkd_core.system.files import PathLike
from tkd_host.commands import teaching
from tkd_host.data import pruning, splits
from tkd_host.data.cache import forget_mappings
from tkd_host.learning import transfer
from tkd_host.learning.architectures import TEACHERS, check_name, teacher_architecture
from tkd_host.learning.model import CostModel
from tkd_host.learning.processes import ALONE
from tkd_host.learning.storage import read_model


def evaluate_split(
    model: PathLike,
    paths: List[PathLike],
    split: str,
    features: Optional[str],
    prune: float,
    cache: Optional[PathLike],
    seed: int,
    progress: Callable[[Progress], None],
) -> metrics.Evaluation:
    """Train a new model of the architecture that `model` names or has, and evaluate it on the held-out part."""
    splits.check_name(split)
    pruning.check_share(prune)
    progress(Progress("reading"))
    start = _untrained(os.fspath(model), features, paths, seed)
    with nullcontext(cache) if cache else TemporaryDirectory(prefix="tkd-") as folder:
        try:
            examples, sources = teaching.read_examples(paths, start.info, Path(folder), progress)
            if split == "by_target":
                progress(Progress("reading", notice=f"holding out {teaching.last_device(examples, paths).name}"))
            learned, held_out = splits.split(examples, split, seed)
            training = transfer.from_scratch(start, teaching.pruned(learned, prune, seed, progress), seed)
            checkpoint = teaching.checkpoint_of(training, [*sources, prune, split], Path(folder), ALONE)
            trained = teaching.run(training, checkpoint, ALONE, progress)
            scores = [trained.score(task.all_features()) for task in held_out]
            checkpoint.discard()
        finally:
            forget_mappings()
    figures = metrics.evaluate_scores(
        zip(scores, (task.best / task.labels.astype(np.float64) for task in held_out)), seed
    )
    return replace(
        figures, seen_tasks=sum(trained.info.knows(task.group.task, task.group.fingerprint) for task in held_out)
    )


def _untrained(model: str, features: Optional[str], paths: List[PathLike], seed: int) -> CostModel:
    """A file gives only its architecture, since its weights may have seen the held-out part."""
    if model not in TEACHERS and (os.path.exists(model) or not model.isalnum()):
        if features:
            raise InputError(
                f"{model} has its own features; name an architecture in its place, or leave out --features"
            )
        info = read_model(model).info
        info.require_kind(teaching.kind_of(paths))
        return transfer.new_model(info.architecture, info.kind, seed)
    check_name(model, features)
    kind = teaching.kind_of(paths)
    return transfer.new_model(teacher_architecture(model, kind, features), kind, seed)
