"""Measures the yardstick's pools: a few hundred good programs for tasks that no shipped model has seen.

It does so on this machine, and on this machine held to one core and 128-bit vectors. Keep it idle; a stopped run
resumes. Settings are chosen on the pools of --validation, and the others are reported on.
"""

from __future__ import annotations

import argparse
import gzip
import threading
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import numpy as np
import onnx

import networks
from pools import PoolEffort, collect
from tkd_agent.engines.protocol import Task
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.measure.pool import WorkerPool
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS

STORED = Path(__file__).with_name("stored")
DEVICES: Dict[str, Tuple[str, Optional[int]]] = {"whole": ("cpu", None), "one-core": ("llvm -mcpu=x86-64-v2", 1)}

# How many tasks each network gives.
_REPORTED = {"resnet18": 3, "mobilenet-v2": 4, "mobilenet-v3": 3, "minilm": 2}
_VALIDATION = {"squeezenet": 3, "inception_v2": 3, "shufflenet": 2}
_LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def tasks_of(workers: WorkerPool, name: str, count: int) -> List[Task]:
    """Takes a network's products at even steps through the larger two thirds, where its time is."""
    model = networks.NETWORKS[name]() if name in _REPORTED else (_LIGHT / f"light_{name}.onnx").read_bytes()
    (folder := workers.folder / name).mkdir(exist_ok=True)
    tasks = distinct_tasks(workers, store_networks([name], [model], {"": (1, 128)} if name == "minilm" else {}, folder))
    products = sorted((task for task in tasks if task.tiled and "pool" not in task.name), key=lambda task: -task.points)
    return [products[int(place)] for place in (np.arange(count) + 0.5) / count * len(products) * 2 / 3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--validation", action="store_true", help="smaller pools, of other networks")
    add("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    add("--work", type=Path, default=Path("build/pools"), help="delete it to measure again")
    add("--out", type=Path, default=STORED, help="(default: beside this script, in the place of the project's)")
    given = parser.parse_args()
    wanted, effort = (_VALIDATION, PoolEffort(140, 42, 2)) if given.validation else (_REPORTED, PoolEffort(200, 56, 3))
    given.out.mkdir(parents=True, exist_ok=True)
    for device in given.devices:
        name = f"{device}-validation" if given.validation else device
        (folder := given.work / name).mkdir(parents=True, exist_ok=True)
        log = folder / f"{name}.json"
        with WorkerPool(folder, *DEVICES[device], threading.Event()) as workers:
            tasks = [task for each in wanted.items() for task in tasks_of(workers, *each)]
            collect(workers, tasks, SHIPPED_STUDENTS["cpu"].read_bytes(), effort, log)
        (given.out / f"{name}.json.gz").write_bytes(gzip.compress(log.read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
