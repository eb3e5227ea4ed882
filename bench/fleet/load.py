"""One host under many replaying agents, all on this machine. Keep it otherwise idle."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from replayer import JOB, numbered
from rig import REPLAYER, Rig
from tkd_agent.search.database import SHIPPED_SCHEDULES
from tkd_core.records.logs import decode_records, encode_records, read_logs
from tkd_host.storage.store import Store
from waiting import wait_until

_BATCH, _AGENTS_A_PROCESS, _PARTS = 28, 100, 4


def store_alone(folder: Path, count: int = 20_000) -> float:
    """Return how many records a second one core parses and commits, with no socket and no agent."""
    records, store = read_logs([SHIPPED_SCHEDULES["cpu"]]).records, Store(folder / "alone.sqlite")
    every = [numbered(records[n // 7 % len(records)], n) for n in range(count)]
    logs, start = [encode_records(every[n : n + 10 * _BATCH]) for n in range(0, count, 10 * _BATCH)], time.monotonic()
    for log in logs:
        store.add(decode_records(log))
    return count / (time.monotonic() - start)


def watch(rig: Rig, seconds: float) -> None:
    """Print a line for each part of the run. `tkd status` is the whole command, Python's start included."""
    host = psutil.Process(rig.processes["host"].pid)
    command = [sys.executable, "-m", "tkd_host", "status", "--json", "--host", rig.address, "--state", str(rig.state)]
    print(
        "| Seconds | Boards at work | Records a second | Host's MB | Slowest `tkd status` |", "|---" * 5 + "|", sep="\n"
    )
    with rig.client() as client:
        for part in range(1, _PARTS + 1):
            before, start, waits, boards = client.status().devices[0].records, time.monotonic(), [], []
            while (asked := time.monotonic()) < start + seconds / _PARTS:
                status = json.loads(subprocess.check_output(command))
                waits.append(time.monotonic() - asked)
                boards.append(sum(bool(board["online"] and board["job"]) for board in status["boards"]))
                time.sleep(4)
            rate = (client.status().devices[0].records - before) / (time.monotonic() - start)
            cells = f"{part * seconds / _PARTS:.0f}", min(boards), f"{rate:,.0f}", f"{host.memory_info().rss / 1e6:.0f}"
            print(f"| {' | '.join(map(str, cells))} | {max(waits):.2f} s |", flush=True)


def main() -> None:
    """Start the host and its agents, and print how the host keeps up."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--rate", type=float, default=6000, help="records a second that they offer, in all")
    parser.add_argument("--seconds", type=float, default=120)
    given = parser.parse_args()
    names = [f"board-{number}" for number in range(given.agents)]
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        print(f"the store alone takes {store_alone(rig.folder):,.0f} records a second")
        for name in names:
            rig.key(name)
        rig.start_host()
        with rig.client() as client:
            for name in names:
                client.submit(JOB, [b"no model"], device=name, alone=True)
            for first in range(0, len(names), _AGENTS_A_PROCESS):
                options = rig.address, rig.folder, given.rate / len(names), _BATCH
                rig.start(names[first], REPLAYER, *options, *names[first : first + _AGENTS_A_PROCESS])
            wait_until(lambda: all(job.records for job in client.status().jobs), pause=1)
        watch(rig, given.seconds)


if __name__ == "__main__":
    main()
