"""Writes a MetaSchedule database of unguided programs, timed on this machine. Keep it idle; a stopped run resumes.

The sketches, the passes and the timing are stock TVM's. It needs the `metaschedule` extra.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

import numpy as np
import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule

from tkd_agent.engines.metaschedule.evolution import make_context
from tkd_agent.hardware.cpu import choose_threads, tvm_environment

THREADS = choose_threads(None)


def convolution(size: int, inputs: int, outputs: int, window: int, stride: int) -> List[Any]:
    """Define a convolution for MetaSchedule to sample."""
    image, filters = te.placeholder((1, size, size, inputs)), te.placeholder((window, window, inputs, outputs))
    return [image, filters, topi.nn.relu(topi.nn.conv2d_nhwc(image, filters, stride, window // 2, 1))]


def depthwise(size: int, channels: int, window: int) -> List[Any]:
    """Define a depthwise convolution for MetaSchedule to sample."""
    image, filters = te.placeholder((1, size, size, channels)), te.placeholder((window, window, channels, 1))
    return [image, filters, topi.nn.depthwise_conv2d_nhwc(image, filters, 1, window // 2, 1)]


def product(rows: int, inner: int, columns: int) -> List[Any]:
    """Define a matrix product for MetaSchedule to sample."""
    data, weights = te.placeholder((rows, inner)), te.placeholder((inner, columns))
    return [data, weights, topi.matmul(data, weights)]


# Shapes that nothing shipped has seen.
TASKS: List[Callable[[], List[Any]]] = [
    *(partial(convolution, *shape) for shape in [(18, 48, 80, 3, 1), (36, 32, 48, 3, 2), (12, 80, 112, 3, 1)]),
    *(partial(convolution, *shape) for shape in [(36, 48, 160, 1, 1), (18, 224, 80, 1, 1), (60, 8, 32, 5, 2)]),
    *(partial(depthwise, *shape) for shape in [(36, 160, 3), (18, 224, 5), (60, 48, 3)]),
    *(partial(product, *shape) for shape in [(72, 320, 448), (160, 224, 96), (24, 640, 320)]),
]


def _build(work: Any) -> Optional[str]:
    module, target, path = work
    try:
        tvm.compile(tvm.ir.load_json(module), tvm.target.Target(target)).export_library(path)
    except Exception:  # a program that does not build is a failed record
        return None
    return str(path)


def _time(path: Optional[str], tensors: List[Any]) -> List[float]:
    if path is None:
        return [1e10]
    rng = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(rng.random([int(size) for size in each.shape], "f4")) for each in tensors]
    timer = tvm.runtime.load_module(path).time_evaluator("main", tvm.cpu(), number=1, repeat=5, min_repeat_ms=4)
    return list(timer(*arrays).results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--programs", type=int, default=40, help="of each task")
    parser.add_argument("--tasks", type=int, nargs="+", default=range(len(TASKS)), metavar="N")
    parser.add_argument("--cuda", action="store_true", help="sample for a GPU, and measure nothing")
    given = parser.parse_args()
    os.environ.update(tvm_environment(THREADS))
    given.out.mkdir(parents=True, exist_ok=True)
    cpu: Dict[str, Any] = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": THREADS}
    target = tvm.target.Target("nvidia/nvidia-a100" if given.cuda else cpu)
    database = meta_schedule.database.JSONDatabase(work_dir=str(given.out))
    with multiprocessing.get_context("spawn").Pool(THREADS) as pool:
        for number in given.tasks:
            tensors = TASKS[number]()
            module = tvm.IRModule({"main": te.create_prim_func(tensors)})
            if database.has_workload(module):
                continue
            print(f"task {number}", file=sys.stderr)
            context = make_context(module, target, search_strategy="replay-trace", rand_state=1 + number)
            context.pre_tuning(given.programs, given.programs, context.generate_design_space())
            candidates = context.generate_measure_candidates()
            with tempfile.TemporaryDirectory() as scratch:
                work = [(tvm.ir.save_json(c.sch.mod), cpu, f"{scratch}/{n}.so") for n, c in enumerate(candidates)]
                costs = (
                    [None] * len(work) if given.cuda else [_time(path, tensors) for path in pool.map(_build, work, 1)]
                )
            workload = database.commit_workload(module)
            for each, seconds in zip(candidates, costs):
                record = meta_schedule.database.TuningRecord(each.sch.trace, workload, seconds, target, each.args_info)
                database.commit_tuning_record(record)


if __name__ == "__main__":
    main()
