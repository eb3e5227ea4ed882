"""The schedule database: the best known program of each task, as a warm start for other tasks of its class."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Dict, Hashable, Iterable, List, Tuple

from tkd_agent.engines.protocol import SourceSchedule, Task
from tkd_agent.search.spaces.cpu.tilings import kernel_class, main_operation
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation
from tkd_core.records.logs import Record

SHIPPED_SCHEDULES = SHIPPED_STUDENTS["cpu"].with_name("cpu-library.json")

_SOURCES = 16
_OTHER_DEVICE, _OTHER_VECTORS = 2.0, 2.0  # each as far away as a task with one axis seven times as long


def _distance(one: Computation, other: Computation) -> float:
    mains = [computation[main_operation(computation) or 0] for computation in (one, other)]
    return sum(abs(math.log(a / b)) for a, b in zip(*(main.spatial + main.reduction for main in mains)))


_class_of = lru_cache(maxsize=1024)(kernel_class)


class ScheduleDatabase:
    """Holds the fastest record of each task on each device of one kind, from the package and from earlier jobs."""

    def __init__(self, device: Device, records: Iterable[Record] = ()) -> None:
        self._device = device
        self._fastest: Dict[Tuple[Device, str], Record] = {}
        for record in records:
            has_class = record.computation and _class_of(record.computation)
            if has_class and record.latency and record.device.kind == device.kind:
                known = self._fastest.setdefault(self._owner(record), record)
                if record.latency < (known.latency or 0):
                    self._fastest[self._owner(record)] = record

    def _owner(self, record: Record) -> Tuple[Device, str]:
        return self._device if record.device.may_be(self._device) else record.device, record.task

    @property
    def records(self) -> List[Record]:
        """These are grouped by class, in the order in which the classes were met."""
        classes: Dict[Hashable, List[Record]] = {}
        for record in self._fastest.values():
            classes.setdefault(_class_of(record.computation), []).append(record)
        return [record for records in classes.values() for record in records]

    def sources(self, task: Task, winners: Iterable[Record] = ()) -> List[SourceSchedule]:
        """Returns the schedules of the tasks of its class that are nearest in shape. `winners` are this job's."""

        def distance(record: Record) -> float:
            abroad = 0 if record.device.may_be(self._device) else _OTHER_DEVICE
            abroad += 0 if record.device.vector_bytes == self._device.vector_bytes else _OTHER_VECTORS
            return _distance(task.computation, record.computation or ()) + abroad

        fastest = {**self._fastest, **{self._owner(winner): winner for winner in winners}}
        fastest.pop((self._device, task.key), None)
        wanted = _class_of(task.computation)
        alike = [each for each in fastest.values() if wanted and _class_of(each.computation or ()) == wanted]
        nearest = sorted(alike, key=distance)[:_SOURCES]
        return [SourceSchedule(each.computation or (), each.program, each.device.vector_bytes) for each in nearest]
