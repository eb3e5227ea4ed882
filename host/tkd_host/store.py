"""The host's memory: every record that its agents measured, in SQLite."""

from __future__ import annotations

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Optional

import msgspec

from tkd_core.computation import Computation
from tkd_core.device import Device
from tkd_core.errors import InputError, TkdError, check_version
from tkd_core.records import Record, record_from_line

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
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
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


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
                if not version:
                    database.executescript(_SCHEMA)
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
                    "INSERT OR IGNORE INTO records (device, task, line, digest) VALUES (?, ?, ?, ?)",
                    [devices[record.device], record.task, record.line, _digest(record.line)],
                )

    def newest(self, device: Device, limit: int) -> List[Record]:
        """A device's last records, oldest first."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT computation, line FROM records LEFT JOIN tasks ON key = task "
                "WHERE device = ? ORDER BY id DESC LIMIT ?",
                [_devices(database).get(device), limit],
            ).fetchall()
        computations = {text: _computation(text) for text in {text for text, _ in rows}}
        return [record_from_line(device, computations[text], line) for text, line in reversed(rows)]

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


def _digest(line: str) -> bytes:
    return hashlib.sha256(line.encode()).digest()[:16]


def _computation(text: Optional[str]) -> Optional[Computation]:
    return msgspec.json.decode(text, type=Computation) if text else None
