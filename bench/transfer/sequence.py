"""What a model keeps as it meets a V100, then a K80, then an MI50, with 9% of each new pool's labels. Replayed."""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from typing import List, NamedTuple, Tuple

import numpy as np

from cells import FOLDS, RATIOS, SEEDS, SOURCE, TARGETS, Ablation, evaluate_unseen, replay
from report import mean_cells, table
from runner import Runner
from tkd_host.learning.storage import load_model, read_model, to_safetensors

DEVICES = SOURCE, *TARGETS
Stages = List[Tuple[int, List[float]]]  # after each device: the model's weights, and its tau on every device


class Run(NamedTuple):
    """A run takes one teacher through all the devices, by one method."""

    model: str
    method: str
    seed: int
    fold: int


def meet_in_turn(ablation: Ablation, run: Run) -> Stages:
    """Adapt a teacher to each target in turn, and evaluate it on all devices after each."""
    pools = {device: ablation.pools(run.model, device, run.fold) for device in DEVICES}
    models = [read_model(ablation.teacher_path(run.model, run.fold))]
    for target in TARGETS:  # through a file, so that nothing else carries over
        adapted = replay(pools[target][0], models[-1], run.method, RATIOS[-1], run.seed)
        models.append(load_model(to_safetensors(adapted), target))
    return [
        (
            sum(weight.numel() for weight in model.parameters()),
            [evaluate_unseen(model, test).tau for _, test in pools.values()],
        )
        for model in models
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["tiles", "mamba"], default=["tiles"])
    runner = Runner(parser)
    pairs = list(itertools.product(runner.given.models, ("continual", "finetune")))
    runs = [Run(model, method, seed, fold) for model, method in pairs for seed in SEEDS for fold in FOLDS]
    runner.teachers((run.model, run.fold) for run in runs)
    results = runner.results("sequence", partial(meet_in_turn, runner.ablation), runs, Stages)

    rows = []
    for (model, method), (stage, device) in itertools.product(pairs, enumerate(DEVICES)):
        if stage or method == "continual":
            found = [[results[Run(model, method, seed, fold)][stage] for fold in FOLDS] for seed in SEEDS]
            (weights,) = {size for folds in found for size, _ in folds}
            taus = np.mean([[taus for _, taus in folds] for folds in found], axis=1)
            cells = mean_cells(taus if stage else taus[:1])  # the teacher is the same for every seed
            rows.append([f"`{model}`", method if stage else "", device.upper(), f"{weights:,}", *cells])
    print(table("Tau after each device", ["Model", "Method", "After", "Weights", *map(str.upper, DEVICES)], rows))


if __name__ == "__main__":
    main()
