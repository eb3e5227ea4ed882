"""Compares methods and models, replayed on real GPU records: a V100 teacher, and a few labels from a K80 or an MI50."""

from __future__ import annotations

import argparse
import itertools
from typing import List

from cells import CHANCE, DEFAULT, MODELS, RATIO, TARGETS, TEACHER, TREES, Cell, cells_of
from pruned import pruning_table
from report import FIGURES, means, table
from runner import Runner
from sequence import sequence_table
from speed import measure_speeds

# What each architecture's authors adapt it by.
_OWN_METHODS = {"tkd": DEFAULT, "tlp": "multitask", "mamba": "continual + rdu", "bilstm": "finetune"}
_RIVALS = "distill + rdu", "distill", "finetune", "moses", "multitask", "continual", "scratch"
_SHORT = "top1", "tau"


def _headings(figures: List[str]) -> List[str]:
    return [f"{target.upper()}, {FIGURES[figure]}" for target in TARGETS for figure in figures]


def methods_table(runner: Runner) -> str:
    """The default model, by every way to adapt it. The first fold had no part in choosing any setting."""
    runs = [(CHANCE, 0.0), (TEACHER, 0.0), (DEFAULT, 0.01), (DEFAULT, 0.03), (DEFAULT, RATIO)]
    runs += [*((method, RATIO) for method in _RIVALS), ("scratch", 1.0)]
    cells = {(f"{ratio:.0%}", method): cells_of("tiles", method, ratio) for method, ratio in runs}
    cells[f"{RATIO:.0%}", f"{DEFAULT}, first fold"] = [c for c in cells_of("tiles", DEFAULT, RATIO) if not c.fold]
    runner.cells(list(itertools.chain(*cells.values())))
    rows = [[*name, *(f for t in TARGETS for f in means(runner.cells(some), t))] for name, some in cells.items()]
    return table("Ways to adapt", ["Labels", "Method", *_headings(list(FIGURES))], rows)


def models_table(runner: Runner) -> str:
    """Every architecture on both kinds of features, with one seed. On `tiles`, all adapt by the default method."""

    def cells(model: str) -> List[List[Cell]]:
        return [cells_of(model, TEACHER, 0.0), cells_of(model, _OWN_METHODS.get(model, DEFAULT), RATIO, seeds=1)]

    runner.cells([cell for model in MODELS for some in cells(model) for cell in some])
    rows = []
    for model, speed in measure_speeds(runner.ablation, list(MODELS)).items():
        alone, adapted = map(runner.cells, cells(model))
        figures = [*(means(alone, t, ["tau"]) for t in TARGETS), *(means(adapted, t, _SHORT) for t in TARGETS)]
        rows.append([model, *(f"{figure:,.0f}" for figure in speed), *itertools.chain(*figures)])
    teachers = [f"{target.upper()}, the teacher's tau" for target in TARGETS]
    return table("Models", ["Model", "Weights", "Programs a second", *teachers, *_headings(list(_SHORT))], rows)


def steps_table(runner: Runner) -> str:
    """The paper's network beside a tree model, on the same raw steps, with no teacher and every label of the K80."""
    cells = {
        name: cells_of("tkd", method, 1.0, seeds=1, targets=TARGETS[:1])
        for name, method in (("tkd", "scratch"), ("XGBoost", TREES))
    }
    rows = [[name, *means(runner.cells(some), TARGETS[0])] for name, some in cells.items()]
    return table("Raw steps, with every label", ["Model", *FIGURES.values()], rows)


def main() -> None:
    tables = {
        "methods": methods_table,
        "sequence": sequence_table,
        "pruning": pruning_table,
        "models": models_table,
        "steps": steps_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    runner = Runner(parser)
    for name in runner.given.tables:
        print(tables[name](runner), flush=True)


if __name__ == "__main__":
    main()
