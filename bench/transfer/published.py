"""The published methods, each as its authors combine it, beside TKD's own. All replayed."""

from __future__ import annotations

import argparse

from cells import DEFAULT, RATIOS, TARGETS, TEACHER, cells_of
from report import by_seed, table, top1_and_tau
from runner import Runner
from speed import measure_speeds

# The teacher, the method, and whether what it gives has a student's size.
ROWS = {
    "TKD, the default": ("tiles", DEFAULT, "student"),
    "TKD, the paper's": ("tkd", DEFAULT, "student"),
    "TLP, fine-tuned": ("tlp", "finetune", "teacher"),
    "MTL-TLP": ("tlp", "multitask", "teacher"),
    "TCL-style": ("mamba", "continual + rdu", "teacher"),
    "Heterogeneous features": ("bilstm, pruned", "finetune", "teacher"),
    "Moses-style": ("tiles", "moses", "teacher"),
    "`tiles`, fine-tuned": ("tiles", "finetune", "teacher"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = list(dict.fromkeys(model for model, _, _ in ROWS.values()))
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="the others get only their speed")
    runner = Runner(parser)
    runs = {name: (model, method, RATIOS[-1]) for name, (model, method, _) in ROWS.items()}
    runs |= {f"`{model}` teacher alone": (model, TEACHER, 0.0) for model in ("mamba", "bilstm, pruned")}
    results = runner.cells([cell for run in runs.values() if run[0] in runner.given.models for cell in cells_of(*run)])

    speeds, rows = measure_speeds(runner.ablation, models), []
    for name, (model, *run) in runs.items():
        speed = speeds[model, ROWS[name][2] if name in ROWS else "teacher"]
        seeds = [by_seed(results, model, target, *run) for target in TARGETS]
        accuracy = [cell for each in seeds for cell in (top1_and_tau(each) if each.size else ("", ""))]
        rows.append([name, f"{speed.parameters:,}", f"{speed.whole:,.0f}", *accuracy])
    figures = [f"{target.upper()}, {figure}" for target in TARGETS for figure in ("top-1", "tau")]
    print(table("The published methods", ["Method", "Weights", "Programs a second", *figures], rows))


if __name__ == "__main__":
    main()
