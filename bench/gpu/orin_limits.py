"""The limit test's estimates for an Orin, beside what ptxas reports. It needs the MetaSchedule engine, and no GPU.

Programs are the student's top picks from evolution, and unguided ones that TVM's verifier accepts. It resumes.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import List

import msgspec
import numpy as np
from tqdm import tqdm

from picks import PORTABLE, builders
from tkd_agent.engines.protocol import ENTRY, SearchRequest, Task, load_compiler
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.planner import make_plan
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.runtime.cuda_text import cuda_text
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.features.gpu_tiles import demands, likely_to_launch
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.ir.ansor import parse_steps
from tkd_core.records.program import Program

ORIN = Device("orin", "gpu", "cuda -arch=sm_87 -max_num_threads=256", warp=32, max_threads=1024)
ORIN = msgspec.structs.replace(ORIN, **known_limits("orin"))


class Report(msgspec.Struct):
    """Of a program with one kernel."""

    program: Program
    picked: bool
    threads: int
    registers: int
    shared: int
    local: int  # bytes of a thread's values that did not fit its registers


def compile_program(task: Task, program: Program, picked: bool) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        as_text = msgspec.structs.replace(ORIN, target=PORTABLE.target)
        code = load_compiler().lower(task.definition, (task, program), as_text, ENTRY, f"{folder}/kernel").code
        source = cuda_text(Path(code.path).read_text(), code.launches)
        Path(folder, "kernel.cu").write_text(source)
        command = ["nvcc", "--cubin", "-O3", "-arch=sm_87", "-Xptxas=-v", "kernel.cu"]
        said = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr

    def most(pattern: str, text: str = said) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    counts = (most(rf"(\d+) {unit}") for unit in ("registers", "bytes smem", "bytes stack frame"))
    return Report(program, picked, most(r"__launch_bounds__\((\d+)", source), *counts)


def reports_of(folder: Path, picks: int, samples: int, task: Task) -> List[Report]:
    cached = folder / f"{task.key}.reports.json"
    if not cached.exists():
        engine = load_compiler()
        from tkd_agent.engines.metaschedule.evolution import evolution_of

        best = engine.search(task, ORIN, str(SHIPPED_STUDENTS["gpu"]), SearchRequest(wanted=picks)).best
        evolution = evolution_of(task, ORIN)
        unguided = islice(filter(evolution.is_valid, evolution.unguided(12 * samples, 1)), samples)
        programs = {**dict.fromkeys(unguided, False), **{candidate.program: True for candidate in best}}
        cached.write_bytes(msgspec.json.encode([compile_program(task, *each) for each in programs.items()]))
    return msgspec.json.decode(cached.read_bytes(), type=List[Report])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/orin"), help="delete it to compile again")
    parser.add_argument("--picks", type=int, default=4, help="of each task")
    parser.add_argument("--samples", type=int, default=6, help="of each task")
    given = parser.parse_args()
    if shutil.which("nvcc") is None:
        sys.exit(print("skipped: nvcc is not on the PATH"))
    given.out.mkdir(parents=True, exist_ok=True)
    (network,) = store_networks([given.model.name], [given.model.read_bytes()], {}, given.out)
    extraction = make_plan(network, ORIN, Artifacts.beside(network, ORIN))
    direct = {key for algorithms in extraction.groups.values() for key in algorithms[0].tasks}
    tasks = [msgspec.structs.replace(task, tiled=False) for task in extraction.tasks if task.key in direct]
    with builders() as pool:
        work = pool.map(partial(reports_of, given.out, given.picks, given.samples), tasks)
        reports = [
            (task, each) for task, some in zip(tasks, tqdm(work, total=len(tasks), disable=None)) for each in some
        ]

    print(f"{len(tasks)} tasks, for {ORIN.target}")
    for picked in (True, False):
        chosen = [(parse_steps(r.program.steps, t.computation), r) for t, r in reports if r.picked == picked]
        expected = np.array([max(demands(schedule, ORIN)) for schedule, _ in chosen])
        threads, registers, shared, local = np.array([msgspec.structs.astuple(report)[2:] for _, report in chosen]).T
        passed = likely_to_launch([schedule for schedule, _ in chosen], ORIN)
        launches = (shared <= ORIN.shared_bytes) & (registers * -(-threads // 32) * 32 <= ORIN.block_registers)
        print(f"\n{len(chosen)} {'top picks' if picked else 'unguided programs'}, of which {launches.sum()} can launch")
        print(f"threads are exact for {(expected[:, 0] == threads).sum()}")
        for name, ratios in (("shared memory", shared / expected[:, 2]), ("registers", registers / expected[:, 1])):
            print(f"{name}, reported over expected: least, median, most", np.percentile(ratios, [0, 50, 100]).round(2))
        for verdict, some in (("passes", passed), ("stops", ~passed)):
            print(f"the test {verdict} {some.sum()}, of which {(local[some] > 0).sum()} use local memory")


if __name__ == "__main__":
    main()
