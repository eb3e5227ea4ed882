"""What a model keeps as it meets a V100, then a K80, then an MI50, with 9% of each new pool's labels. Replayed."""

from __future__ import annotations

import itertools
from functools import partial
from typing import List, NamedTuple

import numpy as np

from cells import FOLDS, RATIO, SOURCE, TARGETS, Ablation, evaluate_unseen, replay
from report import table
from runner import Runner
from tkd_host.learning.storage import load_model, read_model, to_safetensors

DEVICES = SOURCE, *TARGETS
_METHODS = "continual", "finetune"

Stages = List[List[float]]  # after each device, the model's tau on every device


class Run(NamedTuple):
    """A run takes one teacher through all the devices, by one method."""

    method: str
    seed: int
    fold: int


def meet_in_turn(ablation: Ablation, run: Run) -> Stages:
    """Adapt a teacher to each target in turn, and evaluate it on all devices after each."""
    pools = {device: ablation.pools(device, run.fold) for device in DEVICES}
    models = [read_model(ablation.teacher_path("tiles", run.fold))]
    for target in TARGETS:  # through a file, so that nothing else carries over
        adapted = replay(pools[target][0], models[-1], run.method, RATIO, run.seed)
        models.append(load_model(to_safetensors(adapted), target))
    return [[evaluate_unseen(model, test).tau for _, test in pools.values()] for model in models]


def sequence_table(runner: Runner) -> str:
    """Write the table of one seed."""
    runs = [Run(method, 0, fold) for method in _METHODS for fold in FOLDS]
    runner.teachers(("tiles", fold) for fold in FOLDS)
    results = runner.results("sequence", partial(meet_in_turn, runner.ablation), runs, Stages)
    rows = []
    for method, (stage, device) in itertools.product(_METHODS, enumerate(DEVICES)):
        if stage or method == _METHODS[0]:
            taus = np.mean([results[run][stage] for run in runs if run.method == method], axis=0)
            name = f"`{method}`, after the {device.upper()}" if stage else "The teacher"
            rows.append([name, *(f"{tau:.3f}" for tau in taus)])
    return table("Three devices in turn", ["Tau", *map(str.upper, DEVICES)], rows)
