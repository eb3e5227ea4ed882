"""Stock Ansor on one task, at its defaults: its time a trial, and its scoring rate beside the student's."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Dict, List, Sequence, Tuple

import msgspec
import numpy as np
from tvm import auto_scheduler
from tvm.auto_scheduler import feature
from tvm.auto_scheduler.cost_model import xgb_model

from tkd_agent.engines import Task
from tkd_agent.engines.ansor import StudentModel
from tkd_agent.engines.ansor.engine import search_task
from tkd_core import lock
from tkd_core.device import Device

_CHUNK, _CANDIDATES, _TURNS = 256, 1024, 3


def _guarded(states: Sequence[Any], task: Any) -> List[np.ndarray]:
    """TVM's feature code aborts on rare candidates, so it runs in a child, on all cores as usual."""
    with tempfile.TemporaryFile() as file:
        child = os.fork()
        if not child:
            try:
                found = feature.get_per_store_features_from_states(states, task)
                np.savez(file, np.concatenate(list(found)).astype(float), np.cumsum([len(rows) for rows in found]))
                file.flush()
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] == 0:
            file.seek(0)
            rows, ends = np.load(file).values()
            return np.split(rows, ends[:-1])
    if len(states) == 1:
        return [np.zeros((1, feature.DEFAULT_FEATURE_VEC_LEN))]  # which Ansor reads as invalid
    half = len(states) // 2
    return _guarded(states[:half], task) + _guarded(states[half:], task)


def _features(states: Sequence[Any], task: Any) -> np.ndarray:
    states, found = list(states), np.empty(len(states), object)
    for start in range(0, len(states), _CHUNK):
        for position, rows in enumerate(_guarded(states[start : start + _CHUNK], task), start):
            found[position] = rows
    return found


def measure(task: Task, device: Device, trials: int) -> Dict[str, float]:
    xgb_model.get_per_store_features_from_states = _features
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
