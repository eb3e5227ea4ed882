"""Which of Ansor's sampled programs the agent would give to a TX2's builder, beside the verdict of TVM's verifier.

For a program that gets through, the verdict is on the very lowering that would be compiled.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Dict

import tvm
from msgspec.structs import replace
from tqdm import tqdm

from picks import TX2, builders
from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.protocol import Task
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.planner import make_plan
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.search.spaces.gpu.sketches import likely_to_launch
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program

# From NVIDIA's table for compute capability 6.2, and Ansor's own two. On purpose, the agent's are not used.
_SM_62 = {
    "max_threads_per_block": 1024,
    "max_thread_z": 64,
    "max_shared_memory_per_block": 48 << 10,
    "max_vthread": 8,
    "max_vector_bytes": 16,
}


def fits_a_tx2(module: Any) -> bool:
    return all(tvm.tir.analysis.verify_gpu_code(function, _SM_62) for function in module.functions.values())


def sift(device: Device, count: int, task: Task) -> Counter[str]:
    programs: Dict[Program, None] = {}
    evolution = AnsorEvolution(task, device)
    for seed in range(4):
        if len(programs) < count:
            programs.update(dict.fromkeys(evolution.unguided(count, seed)))
    sampled, dag = list(programs)[:count], search_task(task, device).compute_dag
    fates: Counter[str] = Counter(sampled=len(sampled))
    for program, likely in zip(sampled, likely_to_launch(evolution, [program.steps for program in sampled])):
        valid = evolution.is_valid(program)
        if likely and valid:
            valid = fits_a_tx2(kernels.lower_program(dag, program, device, "main"))
            fate = "reach the builder"
        else:
            fate = "stopped after a quick lowering" if likely else "stopped by their steps"
        fates[f"{fate}, and the verifier {'accepts' if valid else 'refuses'} them"] += 1
    return fates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--each", type=int, default=120, help="distinct programs of a task, if it has so many")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        contents = [model.read_bytes() for model in given.models]
        networks = store_networks(list(map(str, given.models)), contents, {}, Path(folder))
        extractions = [make_plan(network, TX2, Artifacts.beside(network, TX2)) for network in networks]
        tasks = {task.key: replace(task, tiled=False) for extraction in extractions for task in extraction.tasks}
    with builders() as pool:
        counts = list(tqdm(pool.map(partial(sift, TX2, given.each), tasks.values()), total=len(tasks), disable=None))
    print(f"{len(tasks)} tasks, for {TX2.target}")
    fates: Counter[str] = sum(counts, Counter())
    for fate in sorted({*fates, "reach the builder, and the verifier refuses them"}):
        print(f"{fates[fate]:6} {fate}")


if __name__ == "__main__":
    main()
