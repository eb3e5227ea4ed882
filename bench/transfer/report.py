"""Turns cells' results into the figures of Markdown tables."""

from __future__ import annotations

from typing import Dict, List, Sequence

import numpy as np

from cells import Cell
from tkd_core.costmodel.metrics import Evaluation

FIGURES = {"top1": "top-1", "weighted_top1": "weighted top-1", "tau": "tau"}


def means(results: Dict[Cell, Evaluation], target: str, figures: Sequence[str] = tuple(FIGURES)) -> List[str]:
    """Write one method's means over all test tasks and then over the seeds, with the deviation of several seeds."""
    seeds = []
    for seed in sorted({cell.seed for cell in results}):
        folds = [found for cell, found in results.items() if (cell.target, cell.seed) == (target, seed)]
        values = [[getattr(fold, name) for name in figures] for fold in folds]
        seeds.append(np.average(values, axis=0, weights=[fold.tasks for fold in folds]))
    return [
        f"{each.mean():.3f} ±{each.std(ddof=1):.3f}" if len(each) > 1 else f"{each.mean():.3f}"
        for each in np.transpose(seeds)
    ]


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Write one Markdown table under its heading."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([f"### {title}", "", lines[0], "|---" * len(header) + "|", *lines[1:], ""])
