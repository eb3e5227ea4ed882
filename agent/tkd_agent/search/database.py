"""The schedule database: the best known program of each task, as a warm start for other tasks of its class."""

from __future__ import annotations

import math
from functools import lru_cache
from operator import ne
from typing import Dict, Hashable, Iterable, List, Optional, Sequence, Tuple

from tkd_agent.engines.protocol import SourceSchedule, Task
from tkd_agent.search.spaces.cpu import tilings as cpu
from tkd_agent.search.spaces.gpu import fitting as gpu
from tkd_agent.search.spaces.nests import apart
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device, Kind
from tkd_core.ir.computation import Computation
from tkd_core.records.logs import Record

SHIPPED_SCHEDULES = {kind: student.with_name(f"{kind}-library.json") for kind, student in SHIPPED_STUDENTS.items()}

_SOURCES = 16
_OTHER_DEVICE, _OTHER_VECTORS = 2.0, 2.0  # each as far away as a task with one axis seven times as long
_OTHER_TYPE = 3.0  # for the sums, and as much again for the result


@lru_cache(maxsize=1024)
def _place(computation: Optional[Computation], kind: Kind) -> Tuple[Optional[Hashable], Sequence[int], Sequence[str]]:
    """Returns a task's class, if it has one, and the sizes and types by which its tasks are near each other."""
    tilings = gpu if kind == "gpu" else cpu
    kernel_class = tilings.kernel_class(computation) if computation else None
    if not computation or not kernel_class:
        return None, (), ()
    return kernel_class, tilings.sizes_of(computation), cpu.types_of(computation) if kind == "cpu" else ()


class ScheduleDatabase:
    """Holds the fastest record of each task on each device of one kind, from the package and from earlier jobs.

    The package's GPU schedules have no latencies, and there is one for each task and device.
    """

    def __init__(self, device: Device, records: Iterable[Record] = (), shipped: Iterable[Record] = ()) -> None:
        self._device = device
        self._fastest: Dict[Tuple[Device, str], Record] = {self._owner(record): record for record in shipped}
        for record in records:
            if record.latency and record.device.kind == device.kind and self._class_of(record.computation):
                known = self._fastest.setdefault(self._owner(record), record)
                if record.latency < (known.latency or math.inf):
                    self._fastest[self._owner(record)] = record

    def _class_of(self, computation: Optional[Computation]) -> Optional[Hashable]:
        return _place(computation, self._device.kind)[0]

    def _owner(self, record: Record) -> Tuple[Device, str]:
        return self._device if record.device.may_be(self._device) else record.device, record.task

    @property
    def records(self) -> List[Record]:
        """These are grouped by class, in the order in which the classes were met."""
        classes: Dict[Hashable, List[Record]] = {}
        for record in self._fastest.values():
            classes.setdefault(self._class_of(record.computation), []).append(record)
        return [record for records in classes.values() for record in records]

    def sources(self, task: Task, winners: Iterable[Record] = ()) -> List[SourceSchedule]:
        """Returns the schedules of the tasks of its class that are nearest in shape. `winners` are this job's."""
        wanted, sizes, types = _place(task.computation, self._device.kind)

        def distance(record: Record) -> float:
            abroad = 0 if record.device.may_be(self._device) else _OTHER_DEVICE
            abroad += 0 if record.device.vector_bytes == self._device.vector_bytes else _OTHER_VECTORS
            _, its_sizes, its_types = _place(record.computation, self._device.kind)
            return sum(map(apart, sizes, its_sizes)) + abroad + _OTHER_TYPE * sum(map(ne, types, its_types))

        fastest = {**self._fastest, **{self._owner(winner): winner for winner in winners}}
        fastest.pop((self._device, task.key), None)
        alike = [each for each in fastest.values() if wanted and self._class_of(each.computation) == wanted]
        nearest = sorted(alike, key=distance)[:_SOURCES]
        return [SourceSchedule(each.computation or (), each.program, each.device.vector_bytes) for each in nearest]
