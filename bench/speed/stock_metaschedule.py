"""Stock MetaSchedule on a whole network, in NHWC and with packed weights. Only its builder is repaired.

It saves nothing until every task has had a round; after that, a stopped run resumes, with a new cost model.
Once its time is up, it compiles the library.
"""

from __future__ import annotations

import argparse
import datetime
import os
import time
from pathlib import Path
from typing import Any, Set

import msgspec
import onnx
import psutil
import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.relax import transform
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule

from stock_runs import Run, read_run
from tkd_agent.engines.metaschedule import quick_builder
from tkd_agent.hardware.cpu import choose_threads, tvm_environment
from tkd_core.system import lock
from tkd_core.system.files import write_file

_TIME_IS_UP = "the time is up"
_THREADS, _ROUND = choose_threads(None), 64
_TARGET = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": _THREADS})


@derived_object
class _Clock(meta_schedule.measure_callback.PyMeasureCallback):
    def __init__(self, run: Run, folder: Path, seconds: float) -> None:
        super().__init__()
        self._measured: Set[int] = set()
        self._run, self._folder, self._seconds, self._since = run, folder, seconds, psutil.Process().create_time()

    def apply(self, scheduler: Any, task: int, candidates: Any, built: Any, results: Any) -> None:
        (before, trials), now = self._run.rounds[-1] if self._run.rounds else (0, 0), time.time()
        self._run.rounds.append((round(before + now - self._since, 1), trials + len(candidates)))
        self._since = now
        self._measured.add(task)
        write_file(self._folder / "run.json", msgspec.json.encode(self._run) + b"\n")
        if self._run.rounds[-1][0] >= self._seconds and len(self._measured) == self._run.tasks:
            raise RuntimeError(_TIME_IS_UP)  # the scheduler has no other way to stop


def _import(model: Path) -> Any:
    passes = tvm.transform.Sequential([
        transform.DecomposeOpsForInference(), transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}),
        transform.CanonicalizeBindings(), relax.get_pipeline("zero"), transform.AttachAttrLayoutFreeBuffers(),
        transform.DeadCodeElimination(),
    ])  # fmt: skip
    with _TARGET, tvm.transform.PassContext(opt_level=3):
        return passes(from_onnx(onnx.load(model), sanitize_input_names=False))


def tune(module: Any, folder: Path, minutes: float) -> None:
    extracted = meta_schedule.relax_integration.extract_tasks(module, _TARGET)
    run = read_run(folder) or Run(datetime.date.today().isoformat(), str(_TARGET), len(extracted), _ROUND, [])
    if run.rounds and run.rounds[-1][0] >= 60 * minutes:
        return
    tasks, weights = meta_schedule.relax_integration.extracted_tasks_to_tune_contexts(
        extracted, str(folder), num_threads=_THREADS, seed=len(run.rounds)
    )
    callbacks = [*meta_schedule.MeasureCallback.create("default"), _Clock(run, folder, 60 * minutes)]
    try:
        with lock.timing():
            meta_schedule.tune_tasks(
                tasks=tasks, task_weights=weights, work_dir=str(folder), max_trials_global=20000,
                num_trials_per_iter=_ROUND, builder=quick_builder(max_workers=_THREADS), measure_callbacks=callbacks,
            )  # fmt: skip
    except RuntimeError as error:
        if _TIME_IS_UP not in str(error):
            raise


def compile_from(module: Any, folder: Path, library: Path) -> None:
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    for task in meta_schedule.relax_integration.extract_tasks(module, _TARGET):
        assert database.query_tuning_record(task.dispatched[0], _TARGET, task.task_name), (
            f"{task.task_name} is not tuned"
        )
    with _TARGET, tvm.transform.PassContext(opt_level=3):
        applied = transform.MetaScheduleApplyDatabase(str(folder))(module)
        tuned = transform.DeadCodeElimination()(
            transform.FoldConstant()(transform.SplitLayoutRewritePreproc()(applied))
        )
        assert "weight_prepack" not in tuned["main"].script(), "weights would be packed at every run"
        tvm.compile(tuned, _TARGET).export_library(library)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("run", type=Path, help="a folder for its database")
    parser.add_argument("library", type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="it goes on until every task has had a round")
    given = parser.parse_args()
    os.environ.update(tvm_environment(_THREADS))
    given.run.mkdir(parents=True, exist_ok=True)
    imported = _import(given.model)
    tune(imported, given.run, given.minutes)
    compile_from(imported, given.run, given.library)
