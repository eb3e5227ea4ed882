"""Whatever answers how long a program takes: this machine, or the replay of a recorded log."""

from __future__ import annotations

from typing import Callable, List, Protocol, Sequence

from tkd_core.hardware.device import Device
from tkd_core.records.logs import Record


class Testbed(Protocol):
    """An adapting job draws its pools from this, and then asks it to measure the programs that the filter picks."""

    device: Device

    def pools(self) -> List[List[Record]]:
        """Returns some distinct programs of each task, as records that are not measured."""

    def measure(self, programs: Sequence[Record], keep: Callable[[Record], None], deadline: float) -> None:
        """Measures programs of the pools, and gives `keep` each record as it is made. None begins after `deadline`."""
