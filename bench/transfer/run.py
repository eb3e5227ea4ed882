"""The paper's ablation, replayed on real GPU records: a V100 teacher, and a few labels from a K80 or an MI50.

RECORDS holds folds.json and a folder of Ansor logs for each device. A run that is stopped resumes.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Sequence, Tuple

import msgspec
import torch
from tqdm import tqdm

from cells import MODELS, Ablation, Cell, all_cells
from report import draw, tables
from speed import measure_speeds
from tkd_core.metrics import Evaluation


def _read_results(path: Path) -> Dict[Cell, Evaluation]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    whole = [line for line in lines if line.endswith(b"\n")]
    if whole != lines:
        path.write_bytes(b"".join(whole))
    return dict(msgspec.json.decode(line, type=Tuple[Cell, Evaluation]) for line in whole)


def _in_parallel(work: Callable[..., Any], items: Sequence[Any], jobs: int, what: str) -> Iterator[Tuple[Any, Any]]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        futures = {pool.submit(work, item): item for item in items}
        for future in tqdm(as_completed(futures), what, len(items), mininterval=10, disable=not items):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, metavar="RECORDS")
    parser.add_argument("--out", type=Path, default=Path("build/transfer"), help="for teachers, results and the plot")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="(default: one for each core)")
    arguments = parser.parse_args()
    if not (arguments.records / "folds.json").exists():
        parser.error(f"{arguments.records} has no folds.json; docs/shipped-models.md says what the folder holds")
    arguments.out.mkdir(parents=True, exist_ok=True)

    ablation, path = Ablation(arguments.records, arguments.out), arguments.out / "results.jsonl"
    results = _read_results(path)
    cells = [cell for cell in all_cells(arguments.models) if cell not in results]
    teachers = sorted({(cell.model, cell.fold) for cell in cells})
    missing = [teacher for teacher in teachers if not ablation.teacher_path(*teacher).exists()]
    list(_in_parallel(ablation.train_teacher, missing, arguments.jobs, "teachers"))
    for cell, figures in _in_parallel(ablation.run, cells, arguments.jobs, "cells"):
        results[cell] = figures
        with path.open("ab") as file:
            file.write(msgspec.json.encode((cell, figures)) + b"\n")

    results = {cell: figures for cell, figures in results.items() if cell.model in arguments.models}
    print(tables(results, measure_speeds(ablation, arguments.models)))
    draw(results, arguments.out / "transfer.svg")


if __name__ == "__main__":
    main()
