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
    """The host keeps this for each job: what the client submitted, and how far the boards have come with it."""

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
    def leader(self) -> Optional[str]:
        """This is the board that compiles, or None while the job has no board."""
        return self.team[0] if self.team else None

    @property
    def is_pinned(self) -> bool:
        """Only the board that the client named may run the job."""
        return self.alone and self.wanted is not None

    @property
    def files(self) -> List[File]:
        """These are the files that the job still needs: its inputs while it is open, and then its result."""
        inputs = [*self.models, self.cost_model, self.history, self.first_student, self.pool]
        return [self.file] if self.state in m.ENDED else inputs


class TrainingResult(Struct, frozen=True):
    """The trainer leaves this for a job: its newest student, or the reason why it has none."""

    student: Optional[m.Student] = None
    failure: Optional[m.Failure] = None


class JobStore:
    """The job store reads and writes jobs, their notices and training results, and the boards' descriptions."""

    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.run

    def add(self, job: StoredJob) -> None:
        """Store a new job, and give it its `number`."""
        with self._database.transaction() as database:
            job.number = database.execute("INSERT INTO jobs (id, job) VALUES (?, '')", [job.id]).lastrowid or 0
            self.save(job)

    def save(self, job: StoredJob) -> None:
        """Store a job's changes. The first save of an ended job starts the days for which it is retained."""
        ended = time.time() if job.state in m.ENDED else None
        self._run("UPDATE jobs SET job = ?, ended = IFNULL(ended, ?) WHERE number = ?", as_text(job), ended, job.number)

    def _jobs(self, where: str, *values: object) -> List[StoredJob]:
        return [
            msgspec.json.decode(text, type=StoredJob) for (text,) in self._run(f"SELECT job FROM jobs {where}", *values)
        ]

    def job(self, job: str) -> Optional[StoredJob]:
        """Return the job with this id, or None."""
        return next(iter(self._jobs("WHERE id = ?", job)), None)

    def open_jobs(self) -> List[StoredJob]:
        """Return the jobs that have not ended, in the order in which they came."""
        return self._jobs("WHERE ended IS NULL ORDER BY number")

    def ended_jobs(self, most: int = -1) -> List[StoredJob]:
        """Return the `most` jobs that ended last, or by default all, in the order in which they ended."""
        return self._jobs("WHERE ended IS NOT NULL ORDER BY ended DESC LIMIT ?", most)[::-1]

    def bind_owners(self, keys: Mapping[str, str]) -> None:
        """Give each job that knows only its owner's name, as an earlier release's do, the key that has that name."""
        for job in self._jobs(""):
            if job.owner and job.owner_key is None:
                job.owner_key = keys.get(job.owner, "revoked")
                self.save(job)

    def forget_old_jobs(self) -> None:
        """Delete the jobs that ended over RETENTION_DAYS ago. Their records stay in the store."""
        before = time.time() - RETENTION_DAYS * 86400
        with self._database.transaction():
            for table in ("job_records", "notices", "lessons"):
                self._run(f"DELETE FROM {table} WHERE job IN (SELECT number FROM jobs WHERE ended < ?)", before)
            self._run("DELETE FROM jobs WHERE ended < ?", before)

    def training_result(self, job: StoredJob) -> TrainingResult:
        """Return what the trainer last left for the job, which is empty at first."""
        rows = self._run("SELECT lesson FROM lessons WHERE job = ?", job.number)
        return msgspec.json.decode(rows[0][0], type=TrainingResult) if rows else TrainingResult()

    def save_training_result(self, job: StoredJob, training_result: TrainingResult) -> None:
        """Replace what the trainer has left for the job."""
        self._run("INSERT OR REPLACE INTO lessons VALUES (?, ?)", job.number, as_text(training_result))

    def notify(self, job: StoredJob, text: str, token: Optional[str] = None) -> None:
        """Add a line for the job's user, unless the job has too many, or one with this token has come before."""
        self._run(
            "INSERT OR IGNORE INTO notices SELECT ?1, ?2, ?3 WHERE (SELECT COUNT(*) FROM notices WHERE job = ?1) < ?4",
            *(job.number, token, text, _NOTICES),
        )

    def notices(self, job: StoredJob) -> List[str]:
        """Return the lines for the job's user, oldest first."""
        return [text for (text,) in self._run("SELECT text FROM notices WHERE job = ? ORDER BY rowid", job.number)]

    def is_new(self, batch: m.Batch) -> bool:
        """Return whether the batch comes for the first time, and note that it has come."""
        with self._database.transaction() as database:
            row = batch.board, batch.token, batch.job, time.time(), as_text(batch.conditions)
            return database.execute("INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?, ?)", row).rowcount > 0

    def boards(self) -> Dict[str, Board]:
        """Return the description of every board that has ever connected, by name."""
        return {name: msgspec.json.decode(text, type=Board) for name, text in self._run("SELECT * FROM boards")}

    def describe(self, name: str, board: Board) -> None:
        """Store a board's description, in place of its last."""
        self._run("INSERT OR REPLACE INTO boards VALUES (?, ?)", name, as_text(board))
