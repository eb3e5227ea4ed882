"""Whatever answers how long a program takes: this machine, or the replay of a recorded log."""

from __future__ import annotations

from typing import Iterator, List, Protocol, Sequence

from tkd_core.hardware.device import Device
from tkd_core.records.logs import Record


class Testbed(Protocol):
    device: Device

    def pools(self) -> List[List[Record]]:
        """Distinct programs of each task, unmeasured."""

    def measure(self, programs: Sequence[Record], deadline: float) -> Iterator[Record]:
        """Yields each as it is measured. None begins after `deadline`."""
