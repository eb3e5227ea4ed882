"""The paper's ablation, replayed on real GPU records: a V100 teacher, and a few labels from a K80 or an MI50."""

from __future__ import annotations

import argparse

from cells import ARCHITECTURES, VARIANTS, all_cells
from report import draw, tables
from runner import Runner
from speed import measure_speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [*ARCHITECTURES, *VARIANTS]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    runner = Runner(parser)
    results = runner.cells(all_cells(runner.given.models))
    print(tables(results, measure_speeds(runner.ablation, runner.given.models)))
    draw(results, runner.given.out / "transfer.svg")


if __name__ == "__main__":
    main()
