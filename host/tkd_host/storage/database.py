"""The host's SQLite file, and its schema in every release."""

from __future__ import annotations

import hashlib
import sqlite3
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence

import msgspec

from tkd_core.errors import InputError, TkdError, check_version, gist
from tkd_core.records.logs import line_latency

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
_SCHEDULE_DATABASE = """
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
_FLEET = """
ALTER TABLE devices ADD COLUMN records INTEGER NOT NULL DEFAULT 0;
UPDATE devices SET records = (SELECT COUNT(*) FROM records WHERE device = devices.id);
UPDATE records SET digest = line_digest(line);
CREATE INDEX newest ON records (device);
CREATE TABLE students (
    device INTEGER PRIMARY KEY REFERENCES devices,
    version INTEGER NOT NULL,
    file TEXT NOT NULL,
    adapted_file TEXT NOT NULL
);
CREATE TABLE boards (name TEXT PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE jobs (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, ended REAL, job TEXT NOT NULL);
CREATE INDEX ending ON jobs (ended);
CREATE TABLE lessons (job INTEGER PRIMARY KEY REFERENCES jobs, lesson TEXT NOT NULL);
CREATE TABLE notices (job INTEGER NOT NULL REFERENCES jobs, token TEXT UNIQUE, text TEXT NOT NULL);
CREATE INDEX noticed ON notices (job);
CREATE TABLE batches (
    board TEXT NOT NULL,
    token TEXT NOT NULL,
    job TEXT NOT NULL,
    received REAL NOT NULL,
    conditions TEXT NOT NULL,
    PRIMARY KEY (board, token)
);
CREATE TABLE job_records (
    job INTEGER NOT NULL REFERENCES jobs,
    position INTEGER NOT NULL,
    record INTEGER NOT NULL REFERENCES records,
    PRIMARY KEY (job, position)
) WITHOUT ROWID;
"""
# An earlier budget does not say what its job had switched off. It stays only where the jobs that the host still knows
# show that its task was measured with every technique on. To lose one costs a search, and no record.
_BUDGETS_BY_TECHNIQUE = """
CREATE TEMP TABLE reduced AS SELECT number FROM jobs WHERE has_without(job);
ALTER TABLE budgets RENAME TO earlier_budgets;
CREATE TABLE budgets (
    device INTEGER NOT NULL REFERENCES devices,
    task TEXT NOT NULL,
    switched_off TEXT NOT NULL,
    seconds REAL NOT NULL,
    trials REAL NOT NULL,
    PRIMARY KEY (device, task, switched_off)
);
INSERT INTO budgets SELECT device, task, '', seconds, trials FROM earlier_budgets NATURAL JOIN (
    SELECT device, task FROM job_records JOIN records ON record = id
    GROUP BY device, task HAVING NOT MAX(job IN reduced)
);
DROP TABLE earlier_budgets;
DROP TABLE reduced;
"""
_UPLOADS = """
CREATE TABLE uploads (
    key TEXT NOT NULL, chunk TEXT NOT NULL, bytes INTEGER NOT NULL, PRIMARY KEY (key, chunk)
) WITHOUT ROWID;
"""
_MIGRATIONS = _FIRST_SCHEMA, _SCHEDULE_DATABASE, _FLEET, _BUDGETS_BY_TECHNIQUE + _UPLOADS
SCHEMA_VERSION = len(_MIGRATIONS)
_STAMP_CHARACTERS, _HASH_BYTES = 20, 16  # of a record's digest
_REMEDIES = {
    "is full": "make room on that disk",
    "disk I/O error": "check that disk, and that it has room",
    "is locked": "stop the other program that has it open",
    "readonly": "let the host's user write it and its folder",
    "unable to open": "let the host's user write it and its folder",
}


class DatabaseFailed(TkdError):
    """A transaction has failed, and what it had written is undone."""


def as_text(value: object) -> str:
    """Return a value as the JSON that a column holds."""
    return msgspec.json.encode(value).decode()


def line_digest(line: str) -> bytes:
    """Return the key by which a record that comes twice is known.

    It begins with the record's time, so that a commit rewrites a few pages of the index, not one for each record.
    """
    up_to_stamp, _, _ = line.rpartition("]")
    _, _, stamp = up_to_stamp.rpartition(",")
    return stamp.strip()[:_STAMP_CHARACTERS].encode() + hashlib.sha256(line.encode()).digest()[:_HASH_BYTES]


def _has_without(job: str) -> bool:
    return bool(msgspec.json.decode(job)["spec"].get("without"))


def _shows_damage(error: Exception) -> bool:
    """Python raises the plain DatabaseError only for a corrupt file, and for one that is no database."""
    if type(error) is sqlite3.DatabaseError or isinstance(error, msgspec.DecodeError):
        return True
    return str(error).startswith(("no such table", "no such column", "Could not decode"))


def _remedy_for_surroundings(error: Exception) -> Optional[str]:
    """Return the remedy for a failure that is not the file's own, for which moving the file away would not help."""
    return next((remedy for words, remedy in _REMEDIES.items() if words in str(error)), None)


class Database:
    """A connection opens the host's SQLite file, and upgrades its schema. One thread at a time may use it.

    The file has a write-ahead log, so that the trainer's reading holds up no commit.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._depth = path, 0
        self.damage: Optional[str] = None  # what was first found wrong with the file, and the remedy
        try:
            self._connection = database = sqlite3.connect(path, timeout=20, check_same_thread=False)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            check_version(str(path), version, SCHEMA_VERSION)
            if version < SCHEMA_VERSION:
                database.create_function("line_latency", 1, line_latency)
                database.create_function("line_digest", 1, line_digest)
                database.create_function("has_without", 1, _has_without)
                steps = "".join(_MIGRATIONS[version:])
                database.executescript(f"BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
            database.executescript(
                "SELECT digest FROM records LIMIT 1; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 67108864;"
            )
        except (sqlite3.Error, UnicodeError) as error:
            remedy = _remedy_for_surroundings(error) or self._remedy_for_damage()
            raise InputError(f"cannot open the host's store {path} ({gist(error)}); {remedy}") from None

    def _remedy_for_damage(self) -> str:
        return f"stop the host, and restore that file from a backup, or move {self._path.name}* away to start a new one"

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Run a block as one transaction, or as a part of the one that is open. The outermost one commits.

        A failure of SQLite, or stored JSON that the block cannot decode, is raised as DatabaseFailed.
        """
        self._depth += 1
        try:
            if self._depth > 1:
                yield self._connection
            else:
                with self._connection:
                    yield self._connection
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise DatabaseFailed(self._explain(error)) from None
        finally:
            self._depth -= 1

    def _explain(self, error: Exception) -> str:
        if _shows_damage(error):
            damage = f"the host's store {self._path} is damaged ({gist(error)}); {self._remedy_for_damage()}"
            self.damage = self.damage or damage
            return damage
        remedy = _remedy_for_surroundings(error) or "see the host's log"
        return f"the host's store {self._path} failed ({gist(error)}); {remedy}"

    def run(self, statement: str, *values: object) -> Sequence[Any]:
        """Run one statement with these values for its parameters, and return its rows."""
        with self.transaction() as database:
            return database.execute(statement, values).fetchall()
