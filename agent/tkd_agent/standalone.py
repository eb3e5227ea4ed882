"""Working with no host: one fixed student, and records that go straight to a file."""

from __future__ import annotations

import threading
from typing import Callable, Optional, Sequence

from tkd_core.device import Device
from tkd_core.jobs import Progress
from tkd_core.records import Record


class StandaloneLink:
    def __init__(
        self,
        bundle: Optional[bytes],
        report: Callable[[Sequence[Record]], None],
        progress: Callable[[Progress], None] = lambda _: None,
        stop: Optional[threading.Event] = None,
    ) -> None:
        self._bundle = bundle
        self._report = report
        self._progress = progress
        self.stop = stop or threading.Event()

    def begin(self, device: Device) -> None:
        pass

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        return self._bundle

    def report(self, records: Sequence[Record]) -> None:
        self._report(records)

    def progress(self, progress: Progress) -> None:
        self._progress(progress)
