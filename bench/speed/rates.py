"""What the student and the workers are worth on one network. Keep the machine idle; a stopped run resumes.

1. On its heaviest direct convolution and Winograd product: candidates scored a second, and wall time a trial,
   for TKD and for stock Ansor.
2. On the whole network: the latency that `tkd tune` reaches, beside the same loop with a random cost model
   at the same number of trials, and the peak memory of the agent with its workers.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, Dict, List, Tuple

import msgspec
import psutil

from tkd_agent.engines.protocol import Algorithm, Extraction, Task
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.hardware.cpu import tvm_environment
from tkd_agent.jobs.preparing import compile_untuned, distinct_tasks, store_networks
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.tune import tune
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import compare
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import Techniques, TuneJob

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
        kinds = {"direct": "conv2d", "winograd": "batch_matmul"}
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

    def guided(self, trials: int, seed: int, library: Path) -> Figures:
        out, peak = self._work / library.stem, 0
        shutil.rmtree(out, ignore_errors=True)
        options = ["--out", str(out), "--trials", str(trials), "--seed", str(seed)]
        command = subprocess.Popen([sys.executable, "-m", "tkd_host", "tune", self._model, *options], stdout=sys.stderr)
        while command.poll() is None:
            with suppress(psutil.Error):  # the host is in the command's own process; all others are the agent's
                peak = max(peak, sum(child.memory_info().rss for child in psutil.Process(command.pid).children(True)))
            time.sleep(0.2)
        (out / "model.so").replace(library)
        result = json.loads((out / "result.json").read_text())
        return {"trials": result["trials"], "tasks_tuned": result["tasks_tuned"], "peak_bytes": peak}

    def unguided(self, trials: int, seed: int, library: Path) -> Figures:
        job = TuneJob(names=(self._model.name,), trials=trials, seed=seed)
        link = StandaloneLink(None, lambda _: None)
        result, content, _ = tune(job, [self._model], [], link, self._work)
        library.write_bytes(content)
        return {"trials": result.trials, "tasks_tuned": result.tasks_tuned}

    def in_turn(self, libraries: List[Path]) -> Figures:
        with self._workers() as workers:
            facts = self._network, workers.device, Artifacts.beside(self._network, workers.device)
            untuned = workers.meanwhile(lambda builder: compile_untuned(builder, *facts))
            paths = {path.stem: str(path.resolve()) for path in libraries}
            paths["untuned"] = str(untuned.result())
            arguments = self._network, list(paths.values()), workers.device.cores, 0
            with workers.runner() as runner:
                rounds = [runner.call(compare, *arguments, timeout=600) for _ in range(9)]
        times = {name: [found.libraries[n].ms for found in rounds] for n, name in enumerate(paths)}
        times["ONNX Runtime"] = [found.onnxruntime_ms for found in rounds]
        return {name: sorted(found)[len(found) // 2] for name, found in times.items()}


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


def whole_network(benchmark: Benchmark, folder: Path, trials: int, seeds: int) -> None:
    runs = {}
    for seed in range(seeds):
        for name, arm in (("student", benchmark.guided), ("random", benchmark.unguided)):
            library = folder / f"{name}-{trials}-trials-seed-{seed}.so"
            runs[library] = benchmark.cached(library.stem, partial(arm, trials, seed, library))
    print()
    for name, ms in benchmark.in_turn(list(runs)).items():
        print(f"{name:34}{ms:9.1f} ms")
    print(
        f"\npeak memory of the agent and its workers: {max(r.get('peak_bytes', 0) for r in runs.values()) / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="delete it to measure again")
    parser.add_argument("--trials", type=int, default=150, help="on the whole network")
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    bench = Benchmark(given.model, given.out)
    single_tasks(bench)
    whole_network(bench, given.out, given.trials, given.seeds)
