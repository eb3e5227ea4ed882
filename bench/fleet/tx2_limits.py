"""Which of Ansor's sampled programs the agent would give to a TX2's builder, beside the verdict of TVM's verifier.

For a program that gets through, the verdict is on the very lowering that would be compiled.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Dict

from tqdm import tqdm

import stand_in
from sample_board import write_tx2
from tkd_agent.engines import Task, load_engine
from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.shared import proposing
from tkd_agent.preparing import store_networks
from tkd_core.device import Device
from tkd_core.records import program_steps


def sift(device: Device, count: int, task: Task) -> Counter[str]:
    programs: Dict[str, None] = {}
    evolution = AnsorEvolution(task, device)
    for seed in range(4):
        if len(programs) < count:
            programs.update(dict.fromkeys(evolution.unguided(count, seed)))
    sampled, dag = list(programs)[:count], search_task(task, device).compute_dag
    fates: Counter[str] = Counter(sampled=len(sampled))
    for program, likely in zip(sampled, proposing.likely_to_launch(evolution, list(map(program_steps, sampled)))):
        valid = evolution.is_valid(program)
        if likely and valid:
            valid = stand_in.verifies(kernels.lower_program(dag, read_state(program), False, device.target, "main")[0])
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
        os.environ["TKD_SYSROOT"] = str(write_tx2(Path(folder, "root")))
        stand_in.install()
        engine, contents = load_engine(), [model.read_bytes() for model in given.models]
        device = engine.describe_device("cuda", 1)
        networks = store_networks(list(map(str, given.models)), contents, {}, Path(folder))
        tasks = {task.key: task for network in networks for task in engine.extract(network, device).tasks}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        counts = list(tqdm(pool.map(partial(sift, device, given.each), tasks.values()), total=len(tasks), disable=None))
    print(f"{len(tasks)} tasks, for {device.target}")
    fates: Counter[str] = sum(counts, Counter())
    for fate in sorted({*fates, "reach the builder, and the verifier refuses them"}):
        print(f"{fates[fate]:6} {fate}")


if __name__ == "__main__":
    main()
