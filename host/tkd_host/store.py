"""The host's memory: every record that its agents measured, in SQLite."""

from __future__ import annotations

import hashlib
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Iterable, Iterator, List, Optional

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
            for record in records:
                device = _text(record.device)
                database.execute("INSERT OR IGNORE INTO devices (description) VALUES (?)", [device])
                if record.computation:
                    database.execute(
                        "INSERT OR IGNORE INTO tasks VALUES (?, ?)", [record.task, _text(record.computation)]
                    )
                database.execute(
                    "INSERT OR IGNORE INTO records (device, task, line, digest) "
                    "SELECT id, ?, ?, ? FROM devices WHERE description = ?",
                    [record.task, record.line, hashlib.sha256(record.line.encode()).digest()[:16], device],
                )

    def newest(self, device: Device, limit: int) -> List[Record]:
        """A device's last records, oldest first."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT computation, line FROM records JOIN devices ON devices.id = device "
                "LEFT JOIN tasks ON key = task WHERE description = ? ORDER BY records.id DESC LIMIT ?",
                [_text(device), limit],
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


def _computation(text: Optional[str]) -> Optional[Computation]:
    return msgspec.json.decode(text, type=Computation) if text else None
