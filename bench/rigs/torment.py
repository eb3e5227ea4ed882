"""Kills a host and a replaying agent at seeded moments, cuts the link between them, and then counts the store."""

from __future__ import annotations

import random
import select
import socket
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Dict, NamedTuple, Set

from replayer import JOB, serial_of
from rig import REPLAYER, Rig
from tkd_agent.service.spool import read_entry
from tkd_core.protocol.messages import Batch
from tkd_core.records.logs import decode_records
from waiting import wait_until

_RATE, _BATCH = 150, 3


class Cable:
    """A cable relays one port to another. Before a cut it swallows the replies, so that stored batches come again."""

    def __init__(self, port: int) -> None:
        self._port, self._server = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self._deaf_until, self._closed = 0.0, False
        self._thread = threading.Thread(target=self._relay)
        self._thread.start()

    def cut(self) -> None:
        """Swallow the host's replies for a moment, and then drop every connection."""
        self._deaf_until = time.monotonic() + 0.2

    def close(self) -> None:
        """Stop relaying."""
        self._closed = True
        self._thread.join()
        self._server.close()

    def _relay(self) -> None:
        other: Dict[socket.socket, socket.socket] = {}

        def unplug(end: socket.socket) -> None:
            if far := other.pop(end, None):
                del other[far]
                end.close()
                far.close()

        while not self._closed:
            for end in select.select([self._server, *other], [], [], 0.02)[0]:
                if end is self._server:
                    with suppress(OSError), end.accept()[0] as near:
                        far = socket.create_connection(("127.0.0.1", self._port))
                        other[far] = near.dup()
                        other[other[far]] = far
                elif end in other:
                    data = b""
                    with suppress(OSError):
                        data = end.recv(1 << 16)
                        if not (self._deaf_until and end.getpeername()[1] == self._port):
                            other[end].sendall(data)
                    if not data:
                        unplug(end)
            if 0 < self._deaf_until < time.monotonic():
                self._deaf_until = 0.0
                for end in list(other):
                    unplug(end)
        for end in other:
            end.close()


class Tally(NamedTuple):
    """A tally counts the faults of one run, and the records that they affected."""

    host_kills: int
    agent_kills: int
    cuts: int
    spooled: int
    left_in_spool: int  # by a killed agent
    lost: int
    twice: int  # in the store, or in the job's log
    job: str  # its state at the end


def _in_spool(folder: Path) -> Set[int]:
    entries = map(read_entry, folder.glob("[0-9]*.spooled"))
    return {serial_of(r.line) for e in entries if isinstance(e.message, Batch) for r in decode_records(e.content)}


def torment(folder: Path, kills: int, seed: int) -> Tally:
    """Run one job through so many kills and some cuts, and compare the host's store with what the agent spooled."""
    rng, left = random.Random(seed), set()
    done: Counter[str] = Counter()
    with Rig(folder) as rig, closing(Cable(rig.port)) as cable:
        batch_log, spool = rig.folder / "board.batches", rig.folder / "board" / "spool"

        def start_agent() -> None:
            rig.start("board", REPLAYER, cable.address, rig.folder, _RATE, _BATCH, "board")

        rig.key("board")
        rig.start_host()
        start_agent()
        with rig.client() as client:
            job = client.submit(JOB, [b"no model"])
            wait_until(lambda: client.job(job).records)
            while done["host"] + done["board"] < kills:
                if rng.random() < 0.7:  # most faults should meet both ends at work, and not starting
                    before = client.job(job).records
                    wait_until(lambda: client.job(job).records > before)  # noqa: B023
                time.sleep(rng.uniform(0, 0.4))
                fault = rng.choice([["host"], ["board"], ["host", "board"], ["cut"]])
                done.update(fault)
                if "cut" in fault:
                    cable.cut()
                    time.sleep(0.25)
                if "host" in fault:
                    rig.kill("host")
                    rig.start_host()
                if "board" in fault:
                    rig.kill("board")
                    left |= _in_spool(spool)
                    start_agent()
            before = client.job(job).records
            wait_until(lambda: client.job(job).records > before)
            (rig.folder / "enough").touch()
            time.sleep(0.3)
            wait_until(lambda: not list(spool.glob("[0-9]*.spooled")))
            state = client.job(job).state
    spooled = left | set(map(int, batch_log.read_text().split()))
    with closing(sqlite3.connect(rig.state / "host.sqlite")) as store:
        counts = [
            Counter(serial_of(line) for (line,) in store.execute(f"SELECT line FROM records {joined}"))
            for joined in ("", "JOIN job_records ON record = id")
        ]
    lost = sum(any(not count[serial] for count in counts) for serial in spooled)
    twice = len({serial for count in counts for serial in count if count[serial] > 1})
    return Tally(done["host"], done["board"], done["cut"], len(spooled), len(left), lost, twice, state)
