"""The schedule database: the best known program of each task, as a warm start for other tasks of its class."""

from __future__ import annotations

import math
from typing import Dict, Hashable, Iterable, List, Tuple

from tkd_agent.engines.protocol import SourceSchedule, Task
from tkd_agent.search.spaces.cpu.tilings import kernel_class, main_operation
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation
from tkd_core.records.logs import Record

SHIPPED_SCHEDULES = SHIPPED_STUDENTS["cpu"].with_name("cpu-library.json")

_SOURCES = 16
_OTHER_DEVICE = 2.0  # as far away as a task with one axis seven times as long


def _distance(one: Computation, other: Computation) -> float:
    mains = [computation[main_operation(computation) or 0] for computation in (one, other)]
    return sum(abs(math.log(a / b)) for a, b in zip(*(main.spatial + main.reduction for main in mains)))


class ScheduleDatabase:
    def __init__(self, device: Device, records: Iterable[Record] = ()) -> None:
        self._device = device
        self._by_class: Dict[Hashable, Dict[Tuple[Device, str], Record]] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        kind = record.computation and record.device.kind == self._device.kind and kernel_class(record.computation)
        if kind and record.latency:
            fastest = self._by_class.setdefault(kind, {})
            owner = self._device if record.device.may_be(self._device) else record.device, record.task
            if record.latency < (fastest.setdefault(owner, record).latency or 0):
                fastest[owner] = record

    @property
    def records(self) -> List[Record]:
        return [record for fastest in self._by_class.values() for record in fastest.values()]

    def sources(self, task: Task) -> List[SourceSchedule]:
        """The nearest in shape."""

        def distance(record: Record) -> float:
            foreign = not record.device.may_be(self._device)
            return _distance(task.computation, record.computation or ()) + _OTHER_DEVICE * foreign

        fastest = self._by_class.get(kernel_class(task.computation), {})
        others = [record for owner, record in fastest.items() if owner != (self._device, task.key)]
        nearest = sorted(others, key=distance)[:_SOURCES]
        return [
            SourceSchedule(record.computation or (), record.program, record.device.vector_bytes) for record in nearest
        ]
