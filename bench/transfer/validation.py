"""Would a student built from the published parts make a better default? Replayed, with the first fold left alone."""

from __future__ import annotations

import argparse

import numpy as np

from cells import DEFAULT, RATIOS, STUDENT, TARGETS, VALIDATION, cells_of
from report import by_seed, spread, table
from runner import Runner

CANDIDATES = [
    ("tiles", DEFAULT),
    ("tiles", "distill"),
    ("tiles", "distill + rdu"),
    *(("tiles", method + STUDENT) for method in ("continual", "moses", "multitask")),
    ("mamba on tiles", DEFAULT),
    ("bilstm on tiles", DEFAULT),
]
BUDGETS = RATIOS[0], RATIOS[-1]


def main() -> None:
    runner = Runner(argparse.ArgumentParser(description=__doc__))
    runs = [(*candidate, ratio) for candidate in CANDIDATES for ratio in BUDGETS]
    results = runner.cells([cell for run in runs for cell in cells_of(*run, VALIDATION)])
    rows = []
    for model, method in CANDIDATES:
        seeds = np.array(
            [[by_seed(results, model, t, method, ratio, folds=VALIDATION) for t in TARGETS] for ratio in BUDGETS]
        )
        rows.append([f"`{model}`", method, *(cell for budget in seeds.mean(1) for cell in spread(budget)[::2])])
    figures = [f"{ratio:.0%}, {figure}" for ratio in BUDGETS for figure in ("top-1", "tau")]
    print(table("Students on validation tasks, K80 and MI50 together", ["Teacher", "Method", *figures], rows))


if __name__ == "__main__":
    main()
