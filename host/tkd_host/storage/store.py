"""What the host knows of each device: every record, how long each task was tuned, and its student."""

from __future__ import annotations

import itertools
from functools import lru_cache
from pathlib import Path
from typing import Collection, Iterable, List, NamedTuple, Optional, Sequence, Tuple

import msgspec

from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation
from tkd_core.protocol.messages import DeviceStatus, File
from tkd_core.records.logs import Record, record_from_line
from tkd_core.records.peak import PeakFilter, shortest_latency
from tkd_host.storage.database import Database, as_text, line_digest

_OF_A_TASK, _OTHER_TASKS = 400, 2000  # the most records in a job's warm start
_PAGE = 500
_MOST = 1 << 62  # that SQLite holds
_SLACK = 1.1  # two jobs of one budget lose different times to their start
_DESCRIBED = (
    "SELECT description, computation, line FROM records "
    "JOIN devices ON devices.id = device LEFT JOIN tasks ON key = task "
)
# It takes a device's number, and the ids of its false records as JSON.
_TRUE_OF_DEVICE = "device = ? AND records.id NOT IN (SELECT value FROM json_each(?))"


class Students(NamedTuple):
    """These are one device's students. An empty file stands for the shipped student."""

    best: File
    adapted: File  # from which tuning jobs train theirs


class Store:
    """The store is the host's schedule database. The server and the trainer each open their own, on one file."""

    def __init__(self, path: Path) -> None:
        self.database = Database(path)
        self._run = self.database.run

    def add(self, records: Iterable[Record]) -> None:
        """Store records. One that is already there is left out, so that a resumed job may send its whole log."""
        with self.database.transaction() as database:
            for device, group in itertools.groupby(records, lambda record: record.device):
                number, some = self._enrol(device), list(group)
                for task, computation in {r.task: r.computation for r in some if r.computation}.items():
                    database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", [task, as_text(computation)])
                added = database.executemany(
                    "INSERT OR IGNORE INTO records (device, task, line, digest, latency) VALUES (?, ?, ?, ?, ?)",
                    [(number, r.task, r.line, line_digest(r.line), None if r.throttled else r.latency) for r in some],
                ).rowcount
                database.execute("UPDATE devices SET records = records + ? WHERE id = ?", [added, number])

    def credit(self, job: int, before: int, records: Sequence[Record]) -> None:
        """Append records that are already stored to the log of a job, by its number. That log has `before` so far."""
        numbers = {device: self._number(device) for device in {record.device for record in records}}
        with self.database.transaction() as database:
            database.executemany(
                "INSERT INTO job_records SELECT ?, ?, id FROM records WHERE device = ? AND digest = ?",
                [(job, n, numbers[r.device], line_digest(r.line)) for n, r in enumerate(records, before + 1)],
            )

    def of_job(self, job: int, after: int) -> List[Record]:
        """Return one page of a job's records: those that follow its first `after`."""
        page = "JOIN job_records ON record = records.id WHERE job = ? AND position > ? ORDER BY position LIMIT ?"
        return _records(self._run(_DESCRIBED + page, job, after, _PAGE))

    def newest(self, device: Device, limit: int) -> List[Record]:
        """Return a device's last records, oldest first."""
        last = f"WHERE {_TRUE_OF_DEVICE} ORDER BY records.id DESC LIMIT ?"
        rows = self._run(_DESCRIBED + last, self._number(device), self._false_records(device), limit)
        return _records(rows[::-1], device)

    def source_schedules(self, device: Device, tasks: Sequence[str]) -> List[Record]:
        """Return a job's warm start: the fastest record of each other task, and then the history of `tasks`."""
        described, number = _DESCRIBED + "WHERE records.id IN ({}) ORDER BY records.id", self._number(device)
        fastest = (
            f"SELECT id FROM (SELECT id, MIN(latency) AS best FROM records WHERE {_TRUE_OF_DEVICE} GROUP BY task) "
            "WHERE best IS NOT NULL ORDER BY id DESC LIMIT ?"
        )
        history = (
            f"SELECT id FROM records WHERE {_TRUE_OF_DEVICE} AND task = ? ORDER BY latency IS NULL, latency LIMIT ?"
        )
        false = self._false_records(device)
        best = self._run(described.format(fastest), number, false, _OTHER_TASKS)
        own = [row for task in tasks for row in self._run(described.format(history), number, false, task, _OF_A_TASK)]
        lines = {line for *_, line in own}
        others = [(stored, computation, line) for stored, computation, line in best if line not in lines]
        return _records(others + own, device)

    def _false_records(self, device: Device) -> str:
        """List, as JSON, the ids of the false records that an earlier release stored. Newer ones never get in."""
        number = self._number(device)
        fastest = self._run(
            "SELECT task, computation, best FROM (SELECT task, MIN(latency) AS best FROM records WHERE device = ? "
            "GROUP BY task) LEFT JOIN tasks ON key = task WHERE best IS NOT NULL",
            number,
        )
        false = []
        for task, described, best in fastest:
            computation = _computation(described)
            if best < shortest_latency(computation, device):
                rows = self._run("SELECT id, line FROM records WHERE device = ? AND task = ?", number, task)
                records = [record_from_line(device, computation, line) for _, line in rows]
                true = {record.line for record in PeakFilter().true_records(records)}
                false += [row for row, line in rows if line not in true]
        return as_text(false)

    def note_budget(
        self, device: Device, tasks: Sequence[str], seconds: float, trials: int, without: Collection[str] = ()
    ) -> None:
        """Credit each task with an equal part of a finished job's budget. `without` is what the job switched off."""
        number, switched_off = self._number(device), " ".join(sorted({*without}))
        if number is None:
            return
        with self.database.transaction():
            for task in tasks:
                self._run("INSERT OR IGNORE INTO budgets VALUES (?, ?, ?, 0, 0)", number, task, switched_off)
                self._run(
                    "UPDATE budgets SET seconds = MAX(seconds, ?), trials = MAX(trials, ?) "
                    "WHERE device = ? AND task = ? AND switched_off = ?",
                    *(seconds / len(tasks), min(max(trials, 0), _MOST) / len(tasks), number, task, switched_off),
                )

    def settled(
        self,
        device: Device,
        tasks: Sequence[str],
        seconds: Optional[float],
        trials: Optional[int],
        without: Collection[str] = (),
    ) -> List[str]:
        """Return those of a job's `tasks` that it need not search.

        An earlier job has tuned them with as many seconds for each, or as many trials, and with every technique that
        this one has.
        """
        rows = self._run(
            "SELECT task, switched_off FROM budgets WHERE device = ?1 AND (seconds * ?2 >= ?3 OR trials * ?2 >= ?4)",
            *(self._number(device), _SLACK * len(tasks), seconds, trials and min(trials, _MOST)),
        )
        tuned = {task for task, switched_off in rows if {*switched_off.split()} <= {*without}}
        return sorted(tuned & {*tasks})

    def students(self, device: Device) -> Students:
        """Return the device's best student, and the last that an adapting job made."""
        rows = self._run("SELECT file, adapted_file FROM students WHERE device = ?", self._number(device))
        return Students(*map(msgspec.json.decode, rows[0])) if rows else Students([], [])

    def promote(self, device: Device, student: File, adapted: bool) -> None:
        """Make a student the device's best. If it is `adapted`, tuning jobs train theirs from it too."""
        with self.database.transaction():
            number = self._enrol(device)
            self._run("INSERT OR IGNORE INTO students VALUES (?, 0, '[]', '[]')", number)
            self._run(
                "UPDATE students SET version = version + (file != ?1), file = ?1, "
                "adapted_file = CASE WHEN ?2 THEN ?1 ELSE adapted_file END WHERE device = ?3",
                *(as_text(student), adapted, number),
            )

    def forget_students(self, device: Device) -> None:
        """Go back to the shipped student, for a device whose own have been lost."""
        self._run("DELETE FROM students WHERE device = ?", self._number(device))

    def student_files(self) -> List[File]:
        """Return the files of every device's students, which a sweep must spare."""
        return [
            msgspec.json.decode(file) for row in self._run("SELECT file, adapted_file FROM students") for file in row
        ]

    def devices(self) -> List[DeviceStatus]:
        """Return each device with its number of records and its student's version."""
        rows = self._run("SELECT description, records, version FROM devices LEFT JOIN students ON device = id")
        return [DeviceStatus(_device(description), records, version or 0) for description, records, version in rows]

    def _number(self, device: Device) -> Optional[int]:
        """A device is found by what its description means, since the text lacks what later releases added."""
        for (number,) in self._run("SELECT id FROM devices WHERE description = ?", as_text(device)):
            return int(number)
        rows = self._run("SELECT description, id FROM devices ORDER BY id")
        return next((number for description, number in rows if device.may_be(_device(description))), None)

    def _enrol(self, device: Device) -> int:
        """The first platform that fits a device of unknown platform takes over its records."""
        number, text = self._number(device), as_text(device)
        if number is None:
            self._run("INSERT OR IGNORE INTO devices (description) VALUES (?)", text)
            return self._enrol(device)
        if device.platform:
            self._run("UPDATE devices SET description = ?1 WHERE id = ?2 AND description != ?1", text, number)
        return number


def _records(rows: Sequence[Tuple[str, Optional[str], str]], device: Optional[Device] = None) -> List[Record]:
    return [record_from_line(device or _device(stored), _computation(text), line) for stored, text, line in rows]


@lru_cache(maxsize=1024)
def _device(text: str) -> Device:
    return msgspec.json.decode(text, type=Device)


@lru_cache(maxsize=1024)
def _computation(text: Optional[str]) -> Optional[Computation]:
    return msgspec.json.decode(text, type=Computation) if text else None
