"""What a running job needs from the outside, whether that is a host or nobody."""

from __future__ import annotations

import hashlib
import threading
from pathlib import Path
from typing import Collection, Iterable, List, NamedTuple, Optional, Protocol, Sequence, Set

from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import Progress
from tkd_core.records.logs import Record
from tkd_core.system.files import write_file


class WarmStart(NamedTuple):
    """From the host's schedule database, for one device."""

    records: Sequence[Record] = ()  # all that it has of the job's tasks, and the best of each other task
    settled: Collection[str] = ()  # the tasks that an earlier job tuned, with as large a budget


class Team(NamedTuple):
    """The boards that share a job's tasks. That of rank 0 compiles."""

    rank: int = 0
    size: int = 1
    news: Sequence[Record] = ()  # what the others have measured since the last call
    others_rest: bool = True


class Link(Protocol):
    stop: threading.Event

    @property
    def leads(self) -> bool:
        """It is this board that will compile, unless the team changes."""
        return True

    def team(self, resting: bool) -> Team:
        """`resting`: it has nothing left to do, in the team that the last call gave."""
        return Team()

    def begin(self, device: Device) -> None:
        """Say what the job runs on."""

    def warm_start(self, tasks: Sequence[str]) -> WarmStart: ...

    def offer(self, pool: Sequence[Record]) -> None:
        """Pass on unmeasured programs, on which a teacher can show its scores to a student."""

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        """The newest bundle, or None to search by chance. `retrained` waits for one that has seen every batch."""

    def report(self, records: Sequence[Record]) -> None: ...

    def progress(self, progress: Progress) -> None: ...


def report_all(link: Link, measured: Iterable[Record]) -> List[Record]:
    """Pass on a round as one batch, or as much of it as was measured before an interruption."""
    batch = []
    try:
        for record in measured:
            batch.append(record)
    finally:
        if batch:
            link.report(batch)
    return batch


class StudentFiles:
    """Puts the link's students where workers can load them."""

    def __init__(self, link: Link, folder: Path) -> None:
        self._link = link
        self._folder = folder
        self._used: Set[Path] = set()

    @property
    def used(self) -> int:
        return len(self._used)

    def newest(self) -> Optional[str]:
        bundle = self._link.student()
        if bundle is None:
            return None
        path = self._folder / f"student-{hashlib.sha256(bundle).hexdigest()[:16]}.onnx"
        for old in self._used - {path}:
            old.unlink(missing_ok=True)
        if not path.exists():
            write_file(path, bundle)
        self._used.add(path)
        return str(path)
