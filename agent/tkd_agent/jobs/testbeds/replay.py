"""A recorded log in the place of a device."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, List, Sequence

import msgspec

from tkd_core.costmodel.metrics import pools
from tkd_core.errors import InputError
from tkd_core.records.logs import Record
from tkd_core.system.garbage import without_collection


class Replay:
    """This testbed looks latencies up in one device's records, and only `measure` gives one away.

    The device's name marks all that is learned from it as replayed.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        devices = {record.device for record in records}
        if len(devices) != 1:
            raise InputError(f"--replay got logs of {len(devices)} devices; give the logs of one")
        (recorded,) = devices
        self.device = msgspec.structs.replace(recorded, name=f"{recorded.name} (replayed)")
        self._pools = [[replace(record, device=self.device) for record in pool] for pool in pools(records)]
        self._results = {(record.task, record.identity): record for pool in self._pools for record in pool}

    @without_collection()
    def pools(self) -> List[List[Record]]:
        """Give each task's first distinct valid programs, without their results."""
        return [[record.unmeasured() for record in pool] for pool in self._pools]

    def measure(self, programs: Sequence[Record], keep: Callable[[Record], None], deadline: float) -> None:
        """Give `keep` each program's recorded result, until the deadline."""
        for program in programs:
            if time.monotonic() <= deadline:
                keep(self._results[program.task, program.identity])
