"""What a teacher loses when a share of the V100's records is pruned, or dropped at random. Tested on unseen tasks."""

from __future__ import annotations

import argparse
from functools import partial
from typing import NamedTuple, Tuple

import numpy as np

from cells import FOLDS, MODELS, PRUNED, SEEDS, SOURCE, Ablation, evaluate_unseen
from report import table
from runner import Runner
from tkd_core.costmodel.metrics import Evaluation
from tkd_host.data.examples import count_programs
from tkd_host.data.pruning import prune
from tkd_host.learning import transfer


class Run(NamedTuple):
    """A run trains one teacher, with `share` of the records left out as `how` says."""

    how: str
    share: float
    seed: int
    fold: int


def train_and_evaluate(ablation: Ablation, run: Run) -> Tuple[int, Evaluation]:
    """Return how many records a run leaves, and how well a teacher of those ranks unseen tasks."""
    start, rng = transfer.new_model(MODELS["tiles"], "gpu", run.seed), np.random.default_rng(run.seed)
    examples = ablation.source_examples(start, "tiles", run.fold)
    if run.how == "at random":
        left = [np.flatnonzero(rng.random(len(task.labels)) >= run.share) for task in examples]
        examples = [part for task, positions in zip(examples, left) for part in task.rankable_part(positions)]
    else:
        examples = prune(examples, run.share, run.seed)
    teacher = transfer.from_scratch(start, examples, run.seed).run()
    return count_programs(examples), evaluate_unseen(teacher, ablation.pools("tiles", SOURCE, run.fold)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", nargs="+", type=float, default=[PRUNED])
    runner = Runner(parser)
    cuts = [("nothing", 0.0), *((how, share) for share in runner.given.shares for how in ("pruned", "at random"))]
    runs = [Run(*cut, seed, fold) for cut in cuts for seed in SEEDS for fold in FOLDS]
    results = runner.results("pruned", partial(train_and_evaluate, runner.ablation), runs, Tuple[int, Evaluation])

    rows = []
    for how, share in cuts:
        found = [[results[Run(how, share, seed, fold)] for fold in FOLDS] for seed in SEEDS]
        records, *figures = np.mean([[(n, e.pairwise, e.tau, e.top1) for n, e in folds] for folds in found], axis=1).T
        cells = [f"{each.mean():.3f} ±{each.std(ddof=1):.3f}" for each in figures]
        rows.append([f"{share:.0%}, {how}" if share else how, f"{records.mean():,.0f}", *cells])
    print(table("Pruning the V100's records", ["Left out", "Records", "Pairwise", "tau", "top-1"], rows))


if __name__ == "__main__":
    main()
