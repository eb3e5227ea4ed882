"""What a running job needs from the outside, whether that is a host or nobody."""

from __future__ import annotations

import hashlib
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Collection, Iterator, List, NamedTuple, Optional, Protocol, Sequence, Set

from tkd_agent.remote.session import Session
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import Progress
from tkd_core.records.logs import Record
from tkd_core.system.files import write_file


class WarmStart(NamedTuple):
    """What the host's schedule database holds for one device."""

    records: Sequence[Record] = ()  # all that it has of the job's tasks, and the best of each other task
    settled: Collection[str] = ()  # the tasks that an earlier job tuned, with as large a budget


class Team(NamedTuple):
    """The boards that share a job's tasks. That of rank 0 compiles."""

    rank: int = 0
    size: int = 1
    news: Sequence[Record] = ()  # what the others have measured since the last call
    others_rest: bool = True


class Link(Protocol):
    """A job calls these from its own thread. It ends with Interrupted once `stop` is set."""

    stop: threading.Event

    @property
    def is_leader(self) -> bool:
        """It is this board that will compile, unless the team changes."""
        return True

    def team(self, resting: bool) -> Team:
        """Is asked before each round. `resting` means that this board has nothing left to do in the last team."""
        return Team()

    def builders(self) -> Optional[Session]:
        """Returns the job's builders, or None for this machine's own. It is asked first, and may wait for some."""
        return None

    def begin(self, device: Device) -> None:
        """Is told the device that the job runs on, before anything else is asked."""

    def warm_start(self, tasks: Sequence[str]) -> WarmStart:
        """Returns what earlier jobs found out about the tasks with these keys, and about others like them."""

    def offer(self, pool: Sequence[Record]) -> None:
        """Passes on unmeasured programs, on which a teacher can show its scores to a student."""

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        """Returns the newest bundle, or None to search by chance. `retrained` waits for one that saw every batch."""

    def report(self, records: Sequence[Record]) -> None:
        """Takes a batch of measurements, and stores it before it returns."""

    def progress(self, progress: Progress) -> None:
        """Shows the user how far the job has come, or a notice."""


@contextmanager
def reported_batch(link: Link) -> Iterator[List[Record]]:
    """Gives a list for a round's records, and passes it on as one batch, even if the round is interrupted."""
    batch: List[Record] = []
    try:
        yield batch
    finally:
        if batch:
            link.report(batch)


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
        """Returns the path of the newest student, and deletes the older ones."""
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
