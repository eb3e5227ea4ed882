"""How well the shipped models, which know only Ansor's records, rank the programs of a MetaSchedule database."""

from __future__ import annotations

import argparse
import itertools
import sys
from typing import Callable, Dict, List

import numpy as np
import torch

from cells import CHANCE, DEFAULT, FOLDS, SEEDS, TEACHER, replay
from tkd_core.costmodel import metrics
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import Record
from tkd_host.commands.models import score_records
from tkd_host.data.logs import stream_records
from tkd_host.learning.distiller import SHIPPED_TEACHERS
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model

Method = Callable[[List[Record], int], metrics.Scorer]  # from the other folds' pools, and a seed


def scorer(model: CostModel) -> metrics.Scorer:
    """Make a scoring function of a model."""
    return lambda pool: score_records(model, pool)


def by_chance(seed: int) -> metrics.Scorer:
    """Make a scoring function that knows nothing."""
    rng = np.random.default_rng(seed)
    return lambda pool: rng.random(len(pool))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", metavar="[NAME=]PATH")
    parser.add_argument("--ratio", type=float, default=0.09)
    given = parser.parse_args()
    torch.set_num_threads(1)
    pools = metrics.pools(stream_records(given.database))
    kind = pools[0][0].device.kind
    teacher, student = read_model(SHIPPED_TEACHERS[kind]), read_model(SHIPPED_STUDENTS[kind])
    assert not {pool[0].fingerprint for pool in pools} & set(teacher.info.fingerprints), "a task was trained on"
    methods: Dict[str, Method] = {
        CHANCE: lambda _, seed: by_chance(seed),
        TEACHER: lambda *_: scorer(teacher),
        "student alone": lambda *_: scorer(student),
        "scratch": lambda known, seed: scorer(replay(known, teacher, "scratch", given.ratio, seed)),
        DEFAULT: lambda known, seed: scorer(replay(known, teacher, DEFAULT, given.ratio, seed)),
    }

    def figures(method: Method, seed: int) -> np.ndarray:
        found = []
        for fold in FOLDS:
            known = [record for n, pool in enumerate(pools) if n % len(FOLDS) != fold for record in pool]
            found.append(metrics.evaluate(method(known, seed), itertools.chain(*pools[fold :: len(FOLDS)])))
        return np.average([(each.top1, each.top5, each.tau) for each in found], 0, [each.tasks for each in found])

    print(f"{len(pools)} tasks, {sum(map(len, pools)):,} programs", file=sys.stderr)
    print("| Method | top-1 | top-5 | tau |\n|---|---|---|---|")
    for name, method in methods.items():
        seeds = np.array([figures(method, seed) for seed in (SEEDS[:1] if "alone" in name else SEEDS)])
        cells = [f"{each.mean():.2f} ± {each.std():.2f}" if len(each) > 1 else f"{each[0]:.2f}" for each in seeds.T]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
