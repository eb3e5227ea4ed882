"""Whole jobs with `--target opencl`, through a host and an agent. On PoCL they show right numbers, and no speed."""

from __future__ import annotations

import argparse
from pathlib import Path

import tkd_host
from tkd_core.cli.console import progress_line
from tkd_core.records.logs import read_logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("build/opencl"), help="a stopped run resumes from it")
    given = parser.parse_args()
    print("| Network | Engine | Trials | Failed | Tasks with a program in the library | Largest difference |")
    for model in given.models:
        with progress_line() as progress:
            out = given.out / model.stem
            result = tkd_host.tune(model, out, target="opencl", trials=given.trials, progress=progress)
        failed = sum(record.failed for record in read_logs([out / "records.json"]).records)
        tasks = f"{result.tasks_tuned} of {result.tasks}"
        cells = model.stem, result.engine, result.trials, failed, tasks, f"{result.max_abs_error:.1e}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
