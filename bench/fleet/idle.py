"""The memory of an agent that waits for work, before its first job and after each, beside a bare Python's."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from rig import Rig
from waiting import wait_until


def megabytes(rig: Rig, name: str) -> float:
    """Return the resident memory of one of the rig's processes, with all its children."""
    time.sleep(3)
    process = psutil.Process(rig.processes[name].pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 1e6


def main() -> None:
    """Print the agent's memory before the first job, and after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=16)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        rig.start("python", "-c", "import time; time.sleep(3600)")
        rig.start_host()
        rig.start_agent("board")
        with rig.client() as client:
            wait_until(lambda: client.status().boards)
            print(f"a bare Python: {megabytes(rig, 'python'):.0f} MB")
            print(f"before its first job: {megabytes(rig, 'board'):.0f} MB", flush=True)
            for number, model in enumerate(given.models):
                client.collect(client.tune(model, trials=given.trials), rig.folder / f"out-{number}")
                print(f"after {model.name}: {megabytes(rig, 'board'):.0f} MB", flush=True)


if __name__ == "__main__":
    main()
