"""Runs a benchmark's cells side by side, and keeps each result, so that a stopped run resumes."""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Sequence, Tuple

import msgspec
import torch
from tqdm import tqdm

from cells import CHANCE, SOURCE, TARGETS, TREES, Ablation, Cell
from tkd_core.costmodel.metrics import Evaluation
from tkd_core.system.files import write_file

# For the workers. glibc would hand a training step's memory back to the kernel, and fault it in again for the next.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def _read(path: Path, key: Any, result: Any) -> Dict[Any, Any]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    whole = [line for line in lines if line.endswith(b"\n")]
    if whole != lines:
        path.write_bytes(b"".join(whole))
    return dict(msgspec.json.decode(line, type=Tuple[key, result]) for line in whole)


def _digest(records: Path) -> bytes:
    """Names count, because they put a log in its fold."""
    logs = sorted(file for device in (SOURCE, *TARGETS) for file in (records / device).glob("*.json.gz"))
    digest = hashlib.sha256()
    for file in [records / "folds.json", *logs]:
        digest.update(os.fsencode(file.relative_to(records)) + b"\0" + file.read_bytes())
    return digest.hexdigest().encode()


def _begin_worker() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


class Runner:
    """A runner adds the arguments that all these benchmarks take to a parser, and leaves their values in `given`."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("records", type=Path, metavar="RECORDS", help="folds.json, and a folder of Ansor logs for each device")
        add("--out", type=Path, default=Path("build/transfer"), help="for teachers and results")
        add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="(default: one for each core)")
        self.given = given = parser.parse_args()
        if not (given.records / "folds.json").exists():
            parser.error(f"{given.records} has no folds.json; docs/shipped-models.md says what the folder holds")
        given.out.mkdir(parents=True, exist_ok=True)
        stamp, digest = given.out / "records.sha256", _digest(given.records)
        begun = any(file.suffix in (".jsonl", ".safetensors") for file in given.out.iterdir())
        if begun and not (stamp.exists() and stamp.read_bytes() == digest):
            parser.error(f"{given.out} has results of other or unknown records; move it away, or give another --out")
        write_file(stamp, digest)
        self.ablation = Ablation(given.records, given.out)

    def teachers(self, wanted: Iterable[Tuple[str, int]]) -> None:
        """Train those of the wanted teachers that have no file yet."""
        missing = [teacher for teacher in sorted({*wanted}) if not self.ablation.teacher_path(*teacher).exists()]
        list(self._in_parallel(self.ablation.train_teacher, missing, "teachers"))

    def cells(self, cells: Sequence[Cell]) -> Dict[Cell, Evaluation]:
        """Give each cell's figures, and first train the teachers that they need."""
        self.teachers((cell.model, cell.fold) for cell in cells if cell.method not in (CHANCE, TREES))
        return self.results("results", self.ablation.run, cells, Evaluation)

    def results(self, name: str, work: Callable[..., Any], keys: Sequence[Any], result: Any) -> Dict[Any, Any]:
        """Give `work(key)` for each key. Results have the type `result`, and are saved under `name` as they come."""
        path = self.given.out / f"{name}.jsonl"
        results = _read(path, type(keys[0]), result)
        for key, figures in self._in_parallel(work, [key for key in dict.fromkeys(keys) if key not in results], name):
            results[key] = figures
            with path.open("ab") as file:
                file.write(msgspec.json.encode((key, figures)) + b"\n")
        return {key: results[key] for key in keys}

    def _in_parallel(self, work: Callable[..., Any], items: Sequence[Any], what: str) -> Iterator[Tuple[Any, Any]]:
        os.environ.update(_KEEP_MEMORY)
        pool = ProcessPoolExecutor(self.given.jobs, multiprocessing.get_context("spawn"), _begin_worker)
        try:
            futures = {pool.submit(work, item): item for item in items}
            for future in tqdm(as_completed(futures), what, len(items), mininterval=10, disable=not items):
                yield futures[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)
