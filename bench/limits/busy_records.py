"""Are the records of a busy machine true? It tunes beside busy processes, and then times each program on a quiet one.

Keep the machine otherwise idle. A record may be too slow, but one that is too fast would mislead every student.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Dict, List

import numpy as np
from tqdm import tqdm

from memory import environment_of
from tkd_agent.engines.protocol import Compiler
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.preparing import extract, store_networks
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import time_kernels
from tkd_core.records.logs import line_latency
from tkd_core.records.program import Program

_TURNS = 3
_AROUND = '{"i": ', ', "r": '  # what stands before and after the program in a record's line


def tune_beside(busy: int, model: Path, out: Path, trials: int, environment: Dict[str, str]) -> None:
    with ExitStack() as running:
        for _ in range(busy):
            running.callback(running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        command = sys.executable, "-m", "tkd_agent", "tune", str(model), "--out", str(out), "--trials", str(trials)
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def recorded(log: Path) -> Dict[Program, float]:
    """Reads the lines as they were written, since TKD's own reader would leave out the impossible ones."""
    start, end = _AROUND
    lines = [line for line in log.read_text().splitlines() if line.startswith(start)]
    latencies = {Program(line[len(start) : line.rindex(end)]): line_latency(line) for line in lines}
    return {program: latency for program, latency in latencies.items() if latency}


def quiet_seconds(model: Path, programs: List[Program], folder: Path) -> List[float]:
    """Times each program as a trial would, with nothing scaled."""
    folder.mkdir(exist_ok=True)
    (network,) = store_networks([model.name], [model.read_bytes()], {}, folder)
    with WorkerPool(folder, "cpu", None, threading.Event()) as workers:
        device = workers.device
        extraction = workers.build(lambda one: extract(one, network, device, Artifacts.beside(network, device)))
        tasks = {task.key: task for task in extraction.tasks}
        libraries = workers.share_out(
            lambda builder, program: builder.call(
                Compiler.build, tasks[program.heading.task], device, program, workers.new_kernel_path(), timeout=600
            ),
            programs,
        )
        with workers.runner() as runner:
            turns = [
                [
                    runner.call(time_kernels, [each], extraction.weight_bytes, False, timeout=600)[0]
                    for each in libraries
                ]
                for _ in tqdm(range(_TURNS), disable=None)
            ]
    for library in libraries:
        os.unlink(library.path)
    return [statistics.median(cost for costs in samples for cost in costs) for samples in zip(*turns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--busy", type=int, default=4, help="processes")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit, which is measured too")
    parser.add_argument("--work", type=Path, default=Path("build/limits"), help="delete it to tune again")
    given = parser.parse_args()
    print("| Version | Valid records | Record over quiet time: least | Median | Most | Under a half |")
    print("|---|---|---|---|---|---|")
    for version, environment in environment_of(given.baseline).items():
        out = given.work.resolve() / f"{given.model.stem}-busy-{version.replace(' ', '-')}"
        if not (out / "result.json").exists():
            tune_beside(given.busy, given.model, out, given.trials, environment)
        records = recorded(out / "records.json")
        ratios = np.array(list(records.values())) / quiet_seconds(given.model, list(records), out / "quiet")
        figures = " | ".join(f"{ratio:.3g}" for ratio in np.quantile(ratios, [0, 0.5, 1]))
        print(f"| {version} | {len(ratios)} | {figures} | {(ratios < 0.5).sum()} |", flush=True)


if __name__ == "__main__":
    main()
