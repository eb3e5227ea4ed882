"""What a teacher loses when a share of the V100's records is pruned, or dropped at random. Tested on unseen tasks."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, Tuple

import numpy as np

from cells import FOLDS, MODELS, SOURCE, Ablation, evaluate_unseen
from report import table
from runner import Runner
from tkd_core.costmodel.metrics import Evaluation
from tkd_host.data.examples import count_programs
from tkd_host.data.pruning import prune
from tkd_host.learning import transfer

_SHARE = 0.45  # that `--prune` leaves out


class Run(NamedTuple):
    """A run trains one teacher, with `share` of the records left out as `how` says."""

    how: str
    share: float
    seed: int
    fold: int


def train_and_evaluate(ablation: Ablation, run: Run) -> Tuple[int, Evaluation]:
    """Return how many records a run leaves, and how well a teacher of those ranks unseen tasks."""
    start, rng = transfer.new_model(MODELS["tiles"], "gpu", run.seed), np.random.default_rng(run.seed)
    examples = ablation.source_examples(start, run.fold)
    if run.how == "at random":
        left = [np.flatnonzero(rng.random(len(task.labels)) >= run.share) for task in examples]
        examples = [part for task, positions in zip(examples, left) for part in task.rankable_part(positions)]
    else:
        examples = prune(examples, run.share, run.seed)
    teacher = transfer.from_scratch(start, examples, run.seed).run()
    return count_programs(examples), evaluate_unseen(teacher, ablation.pools(SOURCE, run.fold)[1])


def pruning_table(runner: Runner) -> str:
    """Write the table of one seed."""
    cuts = {"nothing": 0.0, "by --prune": _SHARE, "at random": _SHARE}
    runs = [Run(*cut, 0, fold) for cut in cuts.items() for fold in FOLDS]
    results = runner.results("pruned", partial(train_and_evaluate, runner.ablation), runs, Tuple[int, Evaluation])
    rows = []
    for how, share in cuts.items():
        found = [results[run] for run in runs if run.how == how]
        records, *figures = np.mean([(count, each.top1, each.tau) for count, each in found], axis=0)
        rows.append([f"{share:.0%}, {how}" if share else how, f"{records:,.0f}", *(f"{x:.3f}" for x in figures)])
    return table("Pruning the V100's records", ["Left out", "Records", "top-1", "tau"], rows)
