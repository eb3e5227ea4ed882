"""Whole jobs for a Jetson TX2, through a host and an agent, with a STAND-IN for the CUDA compiler and for timing."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rig import HERE, Rig, wait_for
from sample_board import write_tx2
from tkd_core.records import read_logs


class Findings(NamedTuple):
    target: str
    trials: int
    failed_trials: int
    tasks: int
    tasks_measured: int  # with a program that was built
    tasks_applied: int  # in the whole network
    modules: int  # that reached the compiler: trials, probes and whole networks
    modules_refused: int  # by the verifier, or not for sm_62


def start_tx2(rig: Rig) -> None:
    root = {"TKD_SYSROOT": str(write_tx2(rig.folder / "root")), "STAND_IN_LOG": str(rig.folder / "compiled")}
    rig.start_host()
    rig.start("tx2", HERE / "stand_in.py", *rig.agent_options("tx2"), environment={**os.environ, **root})
    with rig.client() as client:
        wait_for(lambda: client.status().boards)


def tune_on_tx2(rig: Rig, model: Path, out: Path, *options: object) -> Findings:
    (rig.folder / "compiled").write_text("")
    command = "-m", "tkd_host", "tune", model, "--out", out, "--host", rig.address, "--key", rig.key("client"), *options
    subprocess.run([sys.executable, *map(str, command), "--target", "cuda"], stdout=subprocess.DEVNULL, check=True)
    result, records = json.loads((out / "result.json").read_text()), read_logs([out]).records
    compiled = Counter((rig.folder / "compiled").read_text().splitlines())
    return Findings(
        target=result["target"],
        trials=len(records),
        failed_trials=sum(record.failed for record in records),
        tasks=result["tasks"],
        tasks_measured=len({record.task for record in records if record.latency}),
        tasks_applied=result["tasks_tuned"],
        modules=sum(compiled.values()),
        modules_refused=sum(compiled.values()) - compiled["sm_62 valid"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=120)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        start_tx2(rig)
        for number, model in enumerate(given.models):
            found = tune_on_tx2(rig, model, rig.folder / f"out-{number}", "--trials", given.trials)
            print(f"{model.name}, with a stand-in for the GPU:")
            for name, value in found._asdict().items():
                print(f"  {name.replace('_', ' '):18}{value}", flush=True)


if __name__ == "__main__":
    main()
