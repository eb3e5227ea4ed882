"""The one owner of each task's fastest programs, and of how long they and the fixed kernels really take."""

from __future__ import annotations

import math
from typing import Dict, Iterable, List, Optional, Union

from tkd_core.records.logs import Record
from tkd_core.records.program import Program

Timeable = Union[Program, str]  # a program, or the key of a fixed kernel

# A record is scaled for the machine's drift, but never to less than this share of a real reading of its program.
LEAST_SCALE = 0.75

_REMEMBERED = 8  # programs of a task


class BestPrograms:
    """Ranks each task's programs by their records, unless a real reading has since shown a record to be too good."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._ranked: Dict[str, List[Record]] = {}
        self._chosen: Dict[str, Record] = {}
        self._quickest: Dict[Timeable, float] = {}  # seconds, as really timed when the machine was at its best
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record.latency:
            self._ranked[record.task] = sorted([*self.of(record.task), record], key=self.latency)[:_REMEMBERED]

    def note_reading(self, timed: Timeable, seconds: float) -> None:
        """Takes a real time on this machine. It is infinite for a kernel that failed."""
        if isinstance(timed, str) or seconds < math.inf:
            self._quickest[timed] = min(self._quickest.get(timed, math.inf), seconds)
        elif ranked := self._ranked.get(timed.heading.task):
            # A program that ran before and fails now gives way. The last one stays, for the final check to judge.
            self._ranked[timed.heading.task] = [record for record in ranked if record.program != timed] or ranked

    def choose(self, record: Record) -> None:
        """Makes this the task's winner, after a closer comparison than the records hold."""
        self._chosen[record.task] = record

    def of(self, task: str) -> List[Record]:
        """Returns the task's few fastest records, best first."""
        chosen = self._chosen.get(task)
        return sorted(self._ranked.get(task, []), key=lambda record: (record is not chosen, self.latency(record)))

    def winner(self, task: str) -> Optional[Record]:
        return next(iter(self.of(task)), None)

    @property
    def winners(self) -> List[Record]:
        return list(filter(None, map(self.winner, self._ranked)))

    def latency(self, record: Record) -> float:
        """Returns the seconds by which a record is ranked."""
        return max(record.latency or math.inf, LEAST_SCALE * self._quickest.get(record.program, 0))

    def quickest(self, timed: Timeable) -> Optional[float]:
        """Returns the least real time, if it has been timed in this run."""
        return self._quickest.get(timed)

    def seconds(self, key: str) -> Optional[float]:
        """Returns the time of a task's winner, or of a fixed kernel. Only a fixed kernel's can be infinite."""
        winner = self.winner(key)
        return self._quickest.get(winner.program, winner.latency) if winner else self._quickest.get(key)
