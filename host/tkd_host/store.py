"""The host's memory, in SQLite: every record that its agents measured, and how long each task was tuned."""

from __future__ import annotations

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

import msgspec

from tkd_core.computation import Computation
from tkd_core.device import Device
from tkd_core.errors import InputError, TkdError, check_version
from tkd_core.records import Record, line_latency, record_from_line

_FIRST_SCHEMA = """
CREATE TABLE devices (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE);
CREATE TABLE tasks (key TEXT PRIMARY KEY, computation TEXT NOT NULL);
CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    device INTEGER NOT NULL REFERENCES devices,
    task TEXT NOT NULL,
    line TEXT NOT NULL,
    digest BLOB NOT NULL,
    UNIQUE (device, digest)
);
"""
_LIBRARY = """
ALTER TABLE records ADD COLUMN latency REAL;
UPDATE records SET latency = line_latency(line);
CREATE INDEX fastest ON records (device, task, latency);
CREATE TABLE budgets (
    device INTEGER NOT NULL REFERENCES devices,
    task TEXT NOT NULL,
    seconds REAL NOT NULL,
    trials REAL NOT NULL,
    PRIMARY KEY (device, task)
);
"""
_MIGRATIONS = _FIRST_SCHEMA, _LIBRARY
SCHEMA_VERSION = len(_MIGRATIONS)

_OF_A_TASK, _OTHER_TASKS = 400, 2000  # the most records that a job borrows
_MOST = 1 << 62  # that SQLite holds
_SLACK = 1.1  # two jobs of one budget lose different times to their start


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Store:
    """Any thread may call it: each call has a connection and a transaction of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with closing(sqlite3.connect(path)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                check_version(str(path), version, SCHEMA_VERSION)
                if version < SCHEMA_VERSION:
                    database.create_function("line_latency", 1, line_latency)
                    steps = "".join(_MIGRATIONS[version:])
                    database.executescript(f"BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
                database.execute("SELECT digest FROM records LIMIT 1")
        except sqlite3.Error as error:
            raise InputError(
                f"cannot open the host's store {path} ({error}); move it away to start a new one"
            ) from None

    def add(self, records: Iterable[Record]) -> None:
        """A record that is already there is left out, so that a resumed job may send its whole log."""
        with self._transaction() as database:
            devices = _devices(database)
            for record in records:
                if record.device not in devices:
                    database.execute("INSERT OR IGNORE INTO devices (description) VALUES (?)", [_text(record.device)])
                    devices = _devices(database)
                if record.computation:
                    database.execute(
                        "INSERT OR IGNORE INTO tasks VALUES (?, ?)", [record.task, _text(record.computation)]
                    )
                database.execute(
                    "INSERT OR IGNORE INTO records (device, task, line, digest, latency) VALUES (?, ?, ?, ?, ?)",
                    [devices[record.device], record.task, record.line, _digest(record.line), record.latency],
                )

    def newest(self, device: Device, limit: int) -> List[Record]:
        """A device's last records, oldest first."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT computation, line FROM records LEFT JOIN tasks ON key = task "
                "WHERE device = ? ORDER BY id DESC LIMIT ?",
                [_devices(database).get(device), limit],
            ).fetchall()
        return _records(device, rows[::-1])

    def library(self, device: Device, tasks: Sequence[str]) -> List[Record]:
        """The fastest record of each of a device's tasks, and then the history of `tasks`, oldest first."""
        described = "SELECT computation, line FROM records LEFT JOIN tasks ON key = task WHERE id IN ({}) ORDER BY id"
        fastest = (
            "SELECT id FROM (SELECT id, MIN(latency) AS best FROM records WHERE device = ? GROUP BY task) "
            "WHERE best IS NOT NULL ORDER BY id DESC LIMIT ?"
        )
        history = "SELECT id FROM records WHERE device = ? AND task = ? ORDER BY latency IS NULL, latency LIMIT ?"
        with self._transaction() as database:
            number = _devices(database).get(device)
            best = database.execute(described.format(fastest), [number, _OTHER_TASKS]).fetchall()
            own = [row for t in tasks for row in database.execute(described.format(history), [number, t, _OF_A_TASK])]
        lines = {line for _, line in own}
        return _records(device, [row for row in best if row[1] not in lines] + own)

    def note_budget(self, device: Device, tasks: Sequence[str], seconds: float, trials: int) -> None:
        """Of a job that ran to its end. Each task is credited with an equal part."""
        with self._transaction() as database:
            number = _devices(database).get(device)
            for task in tasks if number else ():
                database.execute("INSERT OR IGNORE INTO budgets VALUES (?, ?, 0, 0)", [number, task])
                database.execute(
                    "UPDATE budgets SET seconds = MAX(seconds, ?), trials = MAX(trials, ?) "
                    "WHERE device = ? AND task = ?",
                    [seconds / len(tasks), min(trials, _MOST) / len(tasks), number, task],
                )

    def settled(
        self, device: Device, tasks: Sequence[str], seconds: Optional[float], trials: Optional[int]
    ) -> List[str]:
        """Those of `tasks` that a job has tuned with as many seconds for each, or as many trials."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT task FROM budgets WHERE device = ? AND (seconds * ? >= ? OR trials * ? >= ?)",
                [
                    _devices(database).get(device),
                    _SLACK * len(tasks),
                    seconds,
                    _SLACK * len(tasks),
                    trials and min(trials, _MOST),
                ],
            )
            return sorted({task for (task,) in rows} & {*tasks})

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise TkdError(f"the host's store {self._path} failed: {error}") from None


def _devices(database: sqlite3.Connection) -> Dict[Device, int]:
    """By what a description means, not by its text, which lacks the limits that later releases added."""
    rows = database.execute("SELECT description, id FROM devices")
    return {msgspec.json.decode(description, type=Device): number for description, number in rows}


def _records(device: Device, rows: Sequence[Tuple[Optional[str], str]]) -> List[Record]:
    computations = {text: _computation(text) for text in {text for text, _ in rows}}
    return [record_from_line(device, computations[text], line) for text, line in rows]


def _digest(line: str) -> bytes:
    return hashlib.sha256(line.encode()).digest()[:16]


def _computation(text: Optional[str]) -> Optional[Computation]:
    return msgspec.json.decode(text, type=Computation) if text else None
