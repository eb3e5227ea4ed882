"""Stock Ansor on a whole network, as its x86 tutorial runs it. Nothing of TKD's graph or search takes part.

A stopped run resumes, and only its first start-up counts as its time.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Dict, List, Optional, Set, Tuple

import onnx
import psutil
import tvm
from tvm import auto_scheduler, relay

from guarded import guard_features
from packed_dense import repair_dense
from stock_runs import Run, read_log, read_run, trials_by_task, write_run
from tkd_agent.hardware.cpu import choose_threads, tvm_environment
from tkd_core.system import lock

_TARGET = f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()} -num-cores={choose_threads(None)}"


class _TimeIsUp(Exception):
    pass


class _Clock(auto_scheduler.task_scheduler.TaskSchedulerCallback):
    """Each round holds the machine's lock. Waiting for it does not count."""

    def __init__(self, run: Run, folder: Path, log: Path, seconds: float) -> None:
        self._run, self._folder, self._log, self._seconds = run, folder, log, seconds
        self._held = ExitStack()
        self._since: Optional[float] = None if run.rounds else psutil.Process().create_time()

    def pre_tune(self, scheduler: Any, task: int) -> None:
        if all(scheduler.task_cts) and self._run.rounds[-1][0] >= self._seconds:
            raise _TimeIsUp
        asked = time.time()
        self._held.enter_context(lock.timing())
        self._since = (self._since or asked) + time.time() - asked

    def post_tune(self, scheduler: Any, task: int) -> None:
        assert self._since
        before, now, log = self._run.rounds[-1][0] if self._run.rounds else 0, time.time(), self._log.read_bytes()
        self._run.rounds.append((round(before + now - self._since, 1), log.count(b"\n")))
        self._since = now
        write_run(self._folder, self._run, log)
        self._held.close()


class _Applied(auto_scheduler.ApplyHistoryBest):
    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.asked: Set[str] = set()

    def query(self, target: Any, workload_key: str, *others: Any) -> Any:
        self.asked.add(workload_key)
        return super().query(target, workload_key, *others)


def _import(model: Path, shapes: Dict[str, List[int]]) -> Tuple[Any, Any]:
    module, weights = relay.frontend.from_onnx(onnx.load(model), shapes or None)
    passes = [relay.transform.DynamicToStatic(), relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]})]
    with tvm.transform.PassContext(opt_level=3):
        return tvm.transform.Sequential(passes)(module), weights


def _is_tuned(task: Any) -> bool:
    """A classifier's last layer, of one row, keeps TVM's own schedule."""
    return "dense" not in task.desc or int(task.compute_dag.tensors[0].shape[0]) > 1


def tune(model: Path, shapes: Dict[str, List[int]], folder: Path, minutes: float, round_trials: int) -> None:
    module, weights = _import(model, shapes)
    pairs = zip(*auto_scheduler.extract_tasks(module["main"], weights, _TARGET))
    tasks, counts = zip(*(pair for pair in pairs if _is_tuned(pair[0])))
    run = read_run(folder) or Run(datetime.date.today().isoformat(), _TARGET, len(tasks), round_trials, [])
    folder.mkdir(parents=True, exist_ok=True)
    guard_features()
    with tempfile.NamedTemporaryFile() as log:
        if run.rounds:
            Path(log.name).write_bytes(read_log(folder, run.rounds[-1][1]))
        callbacks = [auto_scheduler.task_scheduler.PrintTableInfo(), _Clock(run, folder, Path(log.name), minutes * 60)]
        scheduler = auto_scheduler.TaskScheduler(
            tasks, counts, load_log_file=log.name if run.rounds else None, callbacks=callbacks
        )
        options = auto_scheduler.TuningOptions(
            num_measure_trials=20000,
            num_measures_per_round=run.round_trials,
            runner=auto_scheduler.LocalRunner(repeat=10, enable_cpu_cache_flush=True),
            measure_callbacks=[auto_scheduler.RecordToFile(log.name)],
        )
        try:
            scheduler.tune(options)
        except _TimeIsUp:
            return


def compile_from(model: Path, shapes: Dict[str, List[int]], folder: Path, trials: int, library: Path) -> None:
    module, weights = _import(model, shapes)
    with tempfile.NamedTemporaryFile() as log:
        Path(log.name).write_bytes(read_log(folder, trials))
        passes = tvm.transform.PassContext(3, config={"relay.backend.use_auto_scheduler": True})
        with _Applied(log.name) as applied, passes:
            built = relay.build(module, _TARGET, params=weights)
    unused = trials_by_task(read_log(folder, trials)).keys() - applied.asked
    assert not unused, f"the log is of another network: {unused}"
    built.export_library(library)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--shapes", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--minutes", type=float, default=90, help="it goes on until every task has had a round")
    parser.add_argument("--round", type=int, default=16, help="trials a round")
    parser.add_argument("--compile", nargs=2, metavar=("TRIALS", "LIBRARY"), help="instead, from the first TRIALS")
    given = parser.parse_args()
    os.environ.update(tvm_environment(choose_threads(None)), TOPHUB_LOCATION="NONE")
    repair_dense()
    if given.compile:
        compile_from(given.model, given.shapes, given.run, int(given.compile[0]), Path(given.compile[1]))
    else:
        tune(given.model, given.shapes, given.run, given.minutes, given.round)
