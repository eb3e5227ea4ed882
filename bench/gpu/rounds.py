"""Times the proposal of a round for a TX2, beside the engine's evolution, on one core of this machine."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import List

from msgspec.structs import replace

from picks import NETWORKS, TX2, model_file, request_for
from tkd_agent.engines.protocol import SearchRequest, Task, load_compiler
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.planner import make_plan
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.search.tuner import FIRST_TRIALS, ROUND_TRIALS
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.program import Program

_EVOLVED = 3  # of a network's tasks, since each takes seconds


def timed(task: Task, request: SearchRequest, seconds: List[float]) -> List[Program]:
    began = time.perf_counter()
    found = load_compiler().search(task, TX2, str(SHIPPED_STUDENTS["gpu"]), request)
    seconds.append(time.perf_counter() - began)
    return [candidate.program for candidate in found.best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="names, or ONNX files")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"))
    given = parser.parse_args()
    print("| Seconds for one task, as median and most | Tasks | Its first round | A later round | Evolution |")
    for name in given.networks:
        model, shapes = model_file(name, given.work)
        with tempfile.TemporaryDirectory() as folder:
            (network,) = store_networks([name], [model.read_bytes()], shapes, Path(folder))
            tasks = make_plan(network, TX2, Artifacts.beside(network, TX2)).tasks
        columns: List[List[float]] = [[], [], []]
        for task in tasks:
            measured = timed(task, request_for(task, TX2, FIRST_TRIALS), columns[0])[:FIRST_TRIALS]
            timed(task, request_for(task, TX2, ROUND_TRIALS, measured), columns[1])
        for task in tasks[:_EVOLVED]:
            timed(replace(task, tiled=False), SearchRequest(wanted=ROUND_TRIALS), columns[2])
        cells = (f"{statistics.median(seconds):.2f}, {max(seconds):.2f}" for seconds in columns)
        print(f"| {name} | {len(tasks)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
