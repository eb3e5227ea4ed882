"""Agents that replay a log instead of tuning. All else is the real service: spool, keys, sockets and hellos.

python bench/rigs/replayer.py ADDRESS FOLDER RATE BATCH NAME...

Each NAME is an agent with the key FOLDER/NAME.key. It makes RATE records a second, each unlike any other, and once a
batch is spooled it writes their serial numbers in FOLDER/NAME.batches. It stops measuring when FOLDER/enough exists.
"""

from __future__ import annotations

import dataclasses
import itertools
import random
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import List, Tuple

from tkd_agent.search.database import SHIPPED_SCHEDULES
from tkd_agent.service.host_link import HostLink, Inputs
from tkd_agent.service.service import Service
from tkd_core.errors import Interrupted
from tkd_core.jobs.specs import Progress, TuneJob
from tkd_core.protocol.keys import read_key
from tkd_core.protocol.messages import JobResult
from tkd_core.records.logs import Record, read_logs

JOB = TuneJob(names=("replayed",), seconds=3600, without=("updates",))


def numbered(record: Record, serial: int) -> Record:
    """Return the record with a serial number in the place of its time stamp."""
    head, _, tail = record.line.rpartition('], "v"')
    return dataclasses.replace(record, line=f'{head.rpartition(",")[0]}, {serial}], "v"{tail}')


def serial_of(line: str) -> int:
    """Return the serial number in a numbered record's line."""
    return int(line.rpartition('], "v"')[0].rpartition(",")[2])


def replay(
    records: List[Record], batch_log: Path, rate: float, size: int, inputs: Inputs, link: HostLink, folder: Path
) -> Tuple[JobResult, bytes]:
    """Stand in for a job, and report `rate` numbered records a second, in batches of `size`, until it is stopped."""
    link.begin(records[0].device)
    link.progress(Progress("replaying"))
    serials, due = itertools.count(random.getrandbits(52)), time.monotonic() + random.random() * size / rate
    with batch_log.open("ab", buffering=0) as written:
        while not link.stop.wait(max(due - time.monotonic(), 0)):
            due += size / rate
            if not (batch_log.parent / "enough").exists():
                # A round measures several programs of a few tasks.
                tasks = random.sample(records, -(-size // 7))
                batch = [numbered(tasks[n // 7], next(serials)) for n in range(size)]
                link.report(batch)
                written.write("".join(f"{serial_of(record.line)}\n" for record in batch).encode())
    raise Interrupted


def main(address: str, folder: Path, rate: float, size: int, names: List[str]) -> None:
    """Start a service for each name, each in a thread of its own."""
    records = read_logs([SHIPPED_SCHEDULES["cpu"]]).records
    for name in names:
        perform = partial(replay, records, folder / f"{name}.batches", rate, size)
        service = Service(address, name, folder / name, read_key(folder / f"{name}.key"), perform=perform)
        threading.Thread(target=service.run, args=[threading.Event()]).start()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
