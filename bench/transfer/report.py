"""The ablation as Markdown tables and a plot."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Dict, List, Sequence, Tuple

import numpy as np

from cells import ARCHITECTURES, CHANCE, DEFAULT, FOLDS, METHODS, MODELS, RATIOS, TARGETS, TEACHER, Cell
from speed import Speed
from tkd_core.costmodel.metrics import Evaluation

Results = Dict[Cell, Evaluation]

_FIGURES = "top1", "top5", "tau", "weighted_top1", "weighted_top5"
_ROWS = [(CHANCE, 0.0), (TEACHER, 0.0), *((m, ratio) for ratio in RATIOS for m in METHODS), ("scratch", 1.0)]


def by_seed(results: Results, *run: object, folds: Sequence[int] = FOLDS) -> np.ndarray:
    """Give [seed, figure], over all test tasks of the folds. `run` is a cell's model, target, method and ratio."""
    rows = []
    for seed in sorted({cell.seed for cell in results}):
        parts = [figures for cell, figures in results.items() if cell[:5] == (*run, seed) and cell.fold in folds]
        if parts:
            values = [[getattr(part, name) for name in _FIGURES] for part in parts]
            rows.append(np.average(values, axis=0, weights=[part.tasks for part in parts]))
    return np.array(rows)


def mean_cells(seeds: np.ndarray, figures: int = 3) -> List[str]:
    """Write the first figures' means. The first three get their standard deviation, if there are several seeds."""
    cells = [f"{mean:.3f}" for mean in seeds.mean(axis=0)]
    if len(seeds) > 1:
        for number, deviation in enumerate(seeds.std(axis=0, ddof=1)[:3]):
            cells[number] += f" ±{deviation:.3f}"
    return cells[:figures]


def top1_and_tau(seeds: np.ndarray) -> List[str]:
    """Write the two figures that the shorter tables show."""
    top1, _, tau = mean_cells(seeds)
    return [top1, tau]


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Write one Markdown table under its heading."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([f"### {title}", "", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def tables(results: Results, speeds: Dict[Tuple[str, str], Speed]) -> str:
    """Write all tables of the ablation."""
    models = [model for model in MODELS if (model, "student") in speeds]
    parts = []
    for model in filter(ARCHITECTURES.__contains__, models):
        for target in TARGETS:
            rows = [
                [f"{ratio:.0%}", method, *mean_cells(by_seed(results, model, target, method, ratio), len(_FIGURES))]
                for method, ratio in _ROWS
            ]
            header = "Labels", "Method", "top-1", "top-5", "tau", "weighted top-1", "weighted top-5"
            parts.append(table(f"`{model}`, V100 to {target.upper()}", header, rows))

    rows = []
    for model in models:
        for role, run in (("teacher", (TEACHER, 0.0)), ("student", (DEFAULT, RATIOS[-1]))):
            means = [by_seed(results, model, target, *run).mean(axis=0) for target in TARGETS]
            accuracy = [" / ".join(f"{mean:.3f}" for mean in each[:3]) for each in means]
            rows.append([f"`{model}` {role}", *(f"{figure:,.0f}" for figure in speeds[model, role]), *accuracy])
    names = "Model", "Weights", "Programs a second", "The network alone", *map(str.upper, TARGETS)
    parts.append(table("Accuracy against speed", names, rows))

    rows = []
    for target, fold in itertools.product(TARGETS, FOLDS):
        seeds = by_seed(results, models[0], target, DEFAULT, RATIOS[-1], folds=[fold])
        rows.append([target.upper(), str(fold + 1), *mean_cells(seeds)])
    parts.append(table(f"`{models[0]}` by fold, {DEFAULT} at 9%", ("Target", "Fold", "top-1", "top-5", "tau"), rows))
    return "\n".join(parts)


def draw(results: Results, path: Path) -> None:
    """Plot a row for each architecture, and a column for each target and figure."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = [model for model in ARCHITECTURES if any(cell.model == model for cell in results)]
    if not models:
        return
    panels = [(target, figure) for target in TARGETS for figure in (0, 2)]
    picture = Figure(figsize=(11, 2.7 * len(models) + 0.5), layout="constrained")
    grid = picture.subplots(len(models), len(panels), sharex=True, sharey="col", squeeze=False)
    percents = [100 * ratio for ratio in RATIOS]
    for model, row in zip(models, grid):
        for (target, figure), axes in zip(panels, row):
            for method in METHODS:
                seeds = np.array([by_seed(results, model, target, method, ratio)[:, figure] for ratio in RATIOS])
                axes.errorbar(percents, seeds.mean(1), seeds.std(1, ddof=1), marker="o", ms=4, capsize=2, label=method)
            lines = (TEACHER, 0.0, TEACHER, "--"), ("scratch", 1.0, "scratch, all labels", ":")
            for method, ratio, label, style in lines:
                level = by_seed(results, model, target, method, ratio)[:, figure].mean()
                axes.axhline(level, color="0.3", linestyle=style, linewidth=1, label=label)
            axes.set_xscale("log")
            axes.set_xticks(percents, [f"{ratio:.0%}" for ratio in RATIOS])
            axes.minorticks_off()
            axes.set_title(f"{model}: {target.upper()}, {'tau' if figure else 'top-1'}", fontsize=10)
    picture.supxlabel("share of the pool that is labelled (replayed records)", fontsize=10)
    picture.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tkd"}):
        picture.savefig(path, metadata={"Date": None})
