"""Stock Ansor on one task, at its defaults: its time a trial, and its scoring rate beside the student's."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Dict, List, Tuple

import msgspec
import numpy as np
from tvm import auto_scheduler

from guarded import guard_features
from tkd_agent.engines.ansor import StudentModel
from tkd_agent.engines.ansor.evolution import search_task
from tkd_agent.engines.protocol import Task
from tkd_core.hardware.device import Device
from tkd_core.system import lock

_CANDIDATES, _TURNS = 1024, 3


def measure(task: Task, device: Device, trials: int) -> Dict[str, float]:
    guard_features()
    ansor_task, model = search_task(task, device), auto_scheduler.XGBModel(num_warmup_sample=1)
    with tempfile.NamedTemporaryFile() as log:
        options = auto_scheduler.TuningOptions(
            num_measure_trials=trials,
            runner=auto_scheduler.LocalRunner(repeat=10, enable_cpu_cache_flush=True),  # as in its x86 tutorial
            measure_callbacks=[auto_scheduler.RecordToFile(log.name)],
            verbose=0,
        )
        start = time.perf_counter()
        ansor_task.tune(options, auto_scheduler.SketchPolicy(ansor_task, model, verbose=0))
        seconds = time.perf_counter() - start
        inputs, results = auto_scheduler.RecordReader(log.name).read_lines()
    figures = {"seconds": seconds, "trials": len(inputs), "valid": sum(result.error_no == 0 for result in results)}

    # The search trains its model before a round, so after a single round there are no trees yet.
    if model.bst is None:
        model.update(inputs, results)
    student = StudentModel()
    sampler = auto_scheduler.SketchPolicy(ansor_task, student, {"sample_init_min_population": _CANDIDATES}, verbose=0)
    states = list(sampler.sample_initial_population())[:_CANDIDATES]
    scorers = {"xgboost_rate": model, "student_rate": student}
    rates: Dict[str, List[float]] = {name: [] for name in scorers}
    for _ in range(_TURNS):
        for name, scorer in scorers.items():
            start = time.perf_counter()
            scorer.predict(ansor_task, states)
            rates[name].append(len(states) / (time.perf_counter() - start))
    return {**figures, **{name: float(np.median(found)) for name, found in rates.items()}}


if __name__ == "__main__":
    with lock.timing():
        measured = measure(*msgspec.json.decode(sys.stdin.buffer.read(), type=Tuple[Task, Device, int]))
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(measured))
