"""Measures pools of the training workloads, with the agent's own search, builder and runner.

Keep the machine idle. A run that is stopped resumes from its log.
"""

from __future__ import annotations

import argparse
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from pools import PoolEffort, collect
from tkd_agent.frontend.inputs import sample_inputs
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.jobs.workloads import training_model
from tkd_agent.measure.pool import WorkerPool
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.ir.computation import Computation

_EFFORT = PoolEffort(programs=36, trials=21, passes=2)  # one search by the student, and one by chance


def in_int8(model: bytes, folder: Path) -> bytes:
    """Has ONNX Runtime quantise the workloads. Their scales do not matter, so one input is enough."""
    from onnxruntime import quantization

    (network,) = store_networks(["workloads"], [model], {}, folder)
    path = folder / "int8.onnx"
    path.write_bytes(model)
    reader = SimpleNamespace(get_next=partial(next, iter([sample_inputs(network.inputs, 0)]), None))
    quantization.quantize_static(path, path, reader, per_channel=True)
    return path.read_bytes()


def is_wanted_in_int8(computation: Computation) -> bool:
    """Any picture is one word deep, which would make two workloads twins of the MobileNets' first layers."""
    is_twin = any(nest.reduction == (3, 3, 1) and nest.spatial[-1] <= 32 for nest in computation)
    return "int8" in computation[-1].dtype and not is_twin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("log", type=Path)
    add("--target", default="cpu", help="as for `tkd tune`")
    add("--threads", type=int, help="as for `tkd tune`")
    add("--part", nargs=2, type=int, default=(1, 1), metavar=("K", "N"), help="take the Kth of every N tasks")
    add("--int8", action="store_true", help="measure the workloads' quantised tasks instead")
    given = parser.parse_args()

    folder, (first, every) = given.log.with_suffix(".work"), given.part
    folder.mkdir(parents=True, exist_ok=True)
    with WorkerPool(folder, given.target, given.threads, threading.Event()) as workers:
        model = in_int8(training_model(), folder) if given.int8 else training_model()
        tasks = distinct_tasks(workers, store_networks(["training workloads"], [model], {}, folder))
        tasks = [task for task in tasks if task.tiled and (not given.int8 or is_wanted_in_int8(task.computation))]
        collect(workers, tasks[first - 1 :: every], SHIPPED_STUDENTS["cpu"].read_bytes(), _EFFORT, given.log)


if __name__ == "__main__":
    main()
