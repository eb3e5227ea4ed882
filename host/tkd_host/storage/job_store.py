"""The host's jobs and boards, on disk. Only the server writes a job, and only the trainer its result."""

from __future__ import annotations

import time
from typing import Dict, List, Mapping, Optional

import msgspec
from msgspec import Struct

from tkd_core.hardware.board import Board
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AnyJob
from tkd_core.protocol import messages as m
from tkd_core.protocol.messages import File
from tkd_host.storage.database import Database, as_text

RETENTION_DAYS = 30  # an ended job, and its result
_NOTICES = 200  # of one job


class StoredJob(Struct, kw_only=True):
    id: str
    number: int = 0
    owner: Optional[str]  # the name of the key that submitted it
    owner_key: Optional[str] = None  # its public half, since a name may pass to another key
    submitted: float
    spec: AnyJob
    models: List[File]
    cost_model: File
    history: File
    wanted: Optional[str]  # the board that the client named
    alone: bool
    patient: bool
    state: m.State = "queued"
    kind: Optional[str] = None  # of the boards that may run it
    team: List[str] = []  # the first compiles
    joined: List[str] = []  # every board that was ever in the team
    barred: List[str] = []  # those that it failed on
    starts: int = 0  # by its first board, since the last batch
    taken: str = ""  # the token of the last of those
    seconds: float = 0.0  # of its budget that are spent
    records: int = 0
    device: Optional[Device] = None
    first_student: File = []  # of a job that needs no trainer to begin
    pool: File = []
    want: str = ""
    outcome: m.JobResult = m.JobResult()
    file: File = []

    @property
    def is_pinned(self) -> bool:
        return self.alone and self.wanted is not None

    @property
    def files(self) -> List[File]:
        """That it still needs."""
        inputs = [*self.models, self.cost_model, self.history, self.first_student, self.pool]
        return [self.file] if self.state in m.ENDED else inputs


class TrainingResult(Struct, frozen=True):
    """What the trainer has for a job."""

    student: Optional[m.Student] = None
    failure: Optional[m.Failure] = None


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.run

    def add(self, job: StoredJob) -> None:
        with self._database.transaction() as database:
            job.number = database.execute("INSERT INTO jobs (id, job) VALUES (?, '')", [job.id]).lastrowid or 0
            self.save(job)

    def save(self, job: StoredJob) -> None:
        ended = time.time() if job.state in m.ENDED else None
        self._run("UPDATE jobs SET job = ?, ended = IFNULL(ended, ?) WHERE number = ?", as_text(job), ended, job.number)

    def _jobs(self, where: str, *values: object) -> List[StoredJob]:
        return [
            msgspec.json.decode(text, type=StoredJob) for (text,) in self._run(f"SELECT job FROM jobs {where}", *values)
        ]

    def job(self, job: str) -> Optional[StoredJob]:
        return next(iter(self._jobs("WHERE id = ?", job)), None)

    def open_jobs(self) -> List[StoredJob]:
        return self._jobs("WHERE ended IS NULL ORDER BY number")

    def ended_jobs(self, most: int = -1) -> List[StoredJob]:
        return self._jobs("WHERE ended IS NOT NULL ORDER BY ended DESC LIMIT ?", most)[::-1]

    def bind_owners(self, keys: Mapping[str, str]) -> None:
        """Give each job that knows only its owner's name, as an earlier release's do, the key that has that name."""
        for job in self._jobs(""):
            if job.owner and job.owner_key is None:
                job.owner_key = keys.get(job.owner, "revoked")
                self.save(job)

    def forget_old_jobs(self) -> None:
        """Their records stay in the store."""
        before = time.time() - RETENTION_DAYS * 86400
        with self._database.transaction():
            for table in ("job_records", "notices", "lessons"):
                self._run(f"DELETE FROM {table} WHERE job IN (SELECT number FROM jobs WHERE ended < ?)", before)
            self._run("DELETE FROM jobs WHERE ended < ?", before)

    def training_result(self, job: StoredJob) -> TrainingResult:
        rows = self._run("SELECT lesson FROM lessons WHERE job = ?", job.number)
        return msgspec.json.decode(rows[0][0], type=TrainingResult) if rows else TrainingResult()

    def save_training_result(self, job: StoredJob, training_result: TrainingResult) -> None:
        self._run("INSERT OR REPLACE INTO lessons VALUES (?, ?)", job.number, as_text(training_result))

    def notify(self, job: StoredJob, text: str, token: Optional[str] = None) -> None:
        self._run(
            "INSERT OR IGNORE INTO notices SELECT ?1, ?2, ?3 WHERE (SELECT COUNT(*) FROM notices WHERE job = ?1) < ?4",
            *(job.number, token, text, _NOTICES),
        )

    def notices(self, job: StoredJob) -> List[str]:
        return [text for (text,) in self._run("SELECT text FROM notices WHERE job = ? ORDER BY rowid", job.number)]

    def is_new(self, batch: m.Batch) -> bool:
        """And notes that it has come."""
        with self._database.transaction() as database:
            row = batch.board, batch.token, batch.job, time.time(), as_text(batch.conditions)
            return database.execute("INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?, ?)", row).rowcount > 0

    def boards(self) -> Dict[str, Board]:
        return {name: msgspec.json.decode(text, type=Board) for name, text in self._run("SELECT * FROM boards")}

    def describe(self, name: str, board: Board) -> None:
        self._run("INSERT OR REPLACE INTO boards VALUES (?, ?)", name, as_text(board))
