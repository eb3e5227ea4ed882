"""How fast TKD and stock Ansor score candidates and make trials. Keep the machine idle; a stopped run resumes.

It takes a network's heaviest direct convolution, and its heaviest Winograd product.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Callable, Dict, Tuple

import msgspec

from tkd_agent.engines.protocol import Algorithm, Extraction, Task
from tkd_agent.hardware.cpu import tvm_environment
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.tuner import Tuner
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import Techniques

Figures = Dict[str, float]

_ROUND = 64  # trials: one round of stock Ansor
_FOOTPRINT = 64 << 20  # stock Ansor flushes the caches


class Benchmark:
    def __init__(self, model: Path, folder: Path) -> None:
        self._model, self._folder, self._work = model, folder, folder / "work"
        self._work.mkdir(parents=True, exist_ok=True)
        (self._network,) = store_networks([model.name], [model.read_bytes()], {}, self._work)

    def cached(self, name: str, measure: Callable[[], Figures]) -> Figures:
        path = self._folder / f"{name}.json"
        if not path.exists():
            print(f"measuring {name}", file=sys.stderr)
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def _workers(self) -> WorkerPool:
        return WorkerPool(self._work, "cpu", None, threading.Event())

    def heaviest_tasks(self) -> Tuple[Dict[str, Task], Device]:
        with self._workers() as workers:
            tasks = sorted(distinct_tasks(workers, [self._network]), key=lambda task: task.points)
        kinds = {"direct": "conv2d", "winograd": "winograd"}
        heaviest = {kind: task for kind, word in kinds.items() for task in tasks if word in task.name}
        return heaviest, workers.device

    def stock(self, task: Task, device: Device) -> Figures:
        report = self._work / "stock.json"
        with (self._work / "stock.log").open("ab") as log:
            subprocess.run(
                [sys.executable, str(Path(__file__).with_name("stock_task.py")), str(report)],
                input=msgspec.json.encode([task, device, _ROUND]),
                env={**os.environ, **tvm_environment(device.cores)},
                stdout=log,
                stderr=log,
                check=True,
            )
        return json.loads(report.read_text())

    def ours(self, task: Task) -> Figures:
        """Starting the workers counts, as stock Ansor's does."""
        start, records = time.perf_counter(), []  # type: float, list
        with self._workers() as workers:
            link = StandaloneLink(SHIPPED_STUDENTS["cpu"].read_bytes(), records.extend)
            extraction = Extraction([task], [], {task.key: [Algorithm("", {task.key: 1}, {})]}, 1, _FOOTPRINT)
            Tuner(workers, extraction, link, techniques=Techniques(budget=False)).run(_ROUND)
        valid = sum(record.latency is not None for record in records)
        return {"seconds": time.perf_counter() - start, "trials": len(records), "valid": valid}


def single_tasks(benchmark: Benchmark) -> None:
    tasks, device = benchmark.heaviest_tasks()
    print(f"{device.target}\n\n{'':34}{'TKD':>9}{'stock':>9}{'ratio':>8}")
    for kind, task in tasks.items():
        stock = benchmark.cached(f"stock-{kind}", partial(benchmark.stock, task, device))
        ours = benchmark.cached(f"tkd-{kind}", partial(benchmark.ours, task))
        fast, slow = stock["student_rate"], stock["xgboost_rate"]
        print(f"{kind + ', candidates a second':34}{fast:9.0f}{slow:9.0f}{fast / slow:7.1f}x")
        fast, slow = (run["seconds"] / run["trials"] for run in (ours, stock))
        print(f"{kind + ', seconds a trial':34}{fast:9.2f}{slow:9.2f}{slow / fast:7.1f}x")
        print(f"{kind + ', valid trials':34}" + "".join(f"{run['valid']:6}/{run['trials']}" for run in (ours, stock)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="delete it to measure again")
    given = parser.parse_args()
    single_tasks(Benchmark(given.model, given.out))
