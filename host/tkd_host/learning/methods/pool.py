"""A new device's unmeasured programs. They also stand in for the teacher's own records, which a host does not have."""

from __future__ import annotations

import dataclasses
from typing import List, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from tkd_core.costmodel.bundle import ModelInfo
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.records.logs import Record
from tkd_host.data.examples import Examples, unmeasured_examples

_DEVICES_A_TASK = 3  # which bounds the work, however many devices the teacher knows


class Pool(NamedTuple):
    """These are the unmeasured programs, as examples of the new device and of the teacher's earlier ones."""

    here: List[Examples]
    earlier: List[Examples]  # with the features that they would have on the teacher's devices

    @classmethod
    def of(cls, programs: Sequence[Record], teacher: ModelInfo) -> Pool:
        """Compute the programs' features for their own device, and for a few of those that the teacher knows."""
        here = unmeasured_examples(programs, teacher)
        devices = _earlier_devices(teacher, programs[0].device) if here else []
        earlier: List[Examples] = []
        for turn in range(min(len(devices), _DEVICES_A_TASK)):
            chosen = {task.group.task: devices[(n + turn) % len(devices)] for n, task in enumerate(here)}
            moved = [dataclasses.replace(each, device=chosen[each.task]) for each in programs if each.task in chosen]
            earlier += unmeasured_examples(moved, teacher)
        return cls(here, earlier or here)

    @property
    def distinguishable(self) -> List[Examples]:
        """These are the tasks of `earlier` that a model can tell from the new device's, and so may score otherwise."""
        here = {task.group.task: task.all_features() for task in self.here}
        return [task for task in self.earlier if not np.array_equal(task.all_features(), here[task.group.task])]


def _earlier_devices(teacher: ModelInfo, new: Device) -> List[Device]:
    """List the teacher's other devices. Two may have one name, and older model files have only the names."""
    names = sorted({*teacher.devices} - {device.name for device in teacher.hardware})
    guessed = [replace(new, name=name, **known_limits(name)) for name in names]
    return [device for device in (*teacher.hardware, *guessed) if device != new]
