"""Would a student built from the published parts make a better default? Replayed, with the first fold left alone."""

from __future__ import annotations

import argparse
import itertools
from typing import List

import numpy as np

from cells import DEFAULT, RATIOS, SEEDS, STUDENT, TARGETS, VALIDATION, Cell
from report import by_seed, table, top1_and_tau
from runner import Runner

CANDIDATES = [
    ("tiles", DEFAULT),
    ("tiles", "distill + rdu"),
    ("tiles", "distill"),
    *(("tiles", method + STUDENT) for method in ("continual", "moses", "multitask")),
    ("mamba on tiles", DEFAULT),
    ("bilstm on tiles", DEFAULT),
]
# The first two were too close for three seeds. 1% of one fold is too few labels for any student to learn from.
CLOSEST, MORE_SEEDS, BUDGETS = CANDIDATES[:2], range(8), RATIOS[1:]


def row(runner: Runner, model: str, method: str, ratio: float, seeds: range) -> List[str]:
    """Run one candidate's cells, and write its row of the table."""
    runs = itertools.product(TARGETS, seeds, VALIDATION)
    results = runner.cells([Cell(model, target, method, ratio, seed, fold) for target, seed, fold in runs])
    figures = np.mean([by_seed(results, model, target, method, ratio, folds=VALIDATION) for target in TARGETS], axis=0)
    return [f"`{model}`", method, f"{ratio:.0%}", str(len(seeds)), *top1_and_tau(figures)]


def main() -> None:
    runner = Runner(argparse.ArgumentParser(description=__doc__))
    rows = [row(runner, *candidate, ratio, MORE_SEEDS) for ratio in BUDGETS for candidate in CLOSEST]
    rows += [row(runner, *candidate, RATIOS[-1], SEEDS) for candidate in CANDIDATES if candidate not in CLOSEST]
    header = "Teacher", "Method", "Labels", "Seeds", "top-1", "tau"
    print(table("Students on validation tasks, K80 and MI50 together", header, rows))


if __name__ == "__main__":
    main()
