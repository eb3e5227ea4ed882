"""The disk and the memory that an agent takes: the light one with a builder, beside the whole one building for itself.

Both run on this machine. Memory is the peak sum of the proportional set sizes of the agent and its workers.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from arm import ROOT
from rig import Rig
from tkd_core.protocol.messages import ENDED


def install(kind: str, venv: Path, python: str) -> int:
    """Returns the bytes of disk that it takes."""
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([ROOT / "deploy/packages", kind, venv, python], env=alone, stdout=subprocess.DEVNULL, check=True)
    return int(subprocess.check_output(["du", "-sB1", venv]).split()[0])


def peak_memory(venv: Path, with_builder: bool, model: Path, trials: int) -> int:
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        rig.start_host()
        rig.start_agent("board", python=venv / "bin/python")
        if with_builder:
            rig.start_builder("desk")
        agent, peak = psutil.Process(rig.processes["board"].pid), 0
        with rig.client() as client:
            job = client.tune(model, trials=trials)
            while (status := client.job(job)).state not in ENDED:
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in [agent, *agent.children(True)]))
                time.sleep(0.05)
        if not (status.outcome.tuned and status.outcome.tuned.tasks_tuned):
            sys.exit(f"the job shipped no tuned library: {status.outcome.failure}, {status.notices}")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--python", default="python3.8", help="for the light agent")
    parser.add_argument("--trials", type=int, default=220, help="over 200 make a long job, which links more libraries")
    parser.add_argument("--agents", nargs="+", default=["light", "whole"])
    given = parser.parse_args()
    print("| Agent | Disk, MB | Peak memory, MB |\n|---|---|---|")
    for kind in given.agents:
        with tempfile.TemporaryDirectory() as folder:
            size = install(kind, Path(folder), given.python if kind == "light" else sys.executable)
            peak = peak_memory(Path(folder), kind == "light", given.model, given.trials)
        print(f"| {kind} | {size / 1e6:.0f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
