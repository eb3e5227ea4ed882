"""A job's Link to its host. The job has a thread of its own, and no call of its search waits for the host."""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Deque, Iterator, List, NamedTuple, Optional, Sequence, Set

from msgspec.structs import replace

from tkd_agent.engines.installed import tvm_version
from tkd_agent.hardware.board import read_conditions
from tkd_agent.jobs.link import Team, WarmStart
from tkd_agent.remote.session import Dial, Session, TooOld
from tkd_agent.service.spool import Entry, Spool
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError, Interrupted
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AnyJob, Progress, less_spent
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection, Unreachable
from tkd_core.protocol.frames import Refused
from tkd_core.records.logs import Record, decode_records, encode_records
from tkd_core.system.files import read_file, write_pieces

_NOT_NOW = "unknown", "forbidden", "unavailable"  # the job is no longer this board's, or the host is in trouble


class Inputs(NamedTuple):
    """A job starts from these, which it has downloaded from the host."""

    spec: AnyJob  # with what is left of its budget
    models: List[Path]  # in the job's folder
    history: List[Record]  # the client's, and all that the job has measured so far


class _Delivered(NamedTuple):
    student: m.Student
    bundle: bytes


class HostLink:
    """This is the `Link` of a host's job, through which the job's thread and the service's thread talk.

    What the job sends goes into the spool, and the service passes it on. What the host sends, the service leaves here
    for the job to find. The job calls the host itself only for its inputs, its warm start and, if it
    `may_borrow` them, the host's builders.
    """

    def __init__(self, board: str, job: str, spool: Spool, dial: Dial, may_borrow: bool = False) -> None:
        self.job, self.stop = job, threading.Event()
        self.orders = m.Orders(job, [board])  # the service's thread sets these three
        self.delivered: Optional[_Delivered] = None
        self.host_is_away = False
        self.records_read: Optional[int] = None  # of the job's, once it has its inputs
        self.is_waiting = False  # for a student
        self.progressed = time.monotonic()  # when the job last got on, or was waiting for a good reason
        self._board, self._spool, self._dial, self._may_borrow = board, spool, dial, may_borrow
        self._began: Optional[float] = None
        self._device: Optional[Device] = None
        self._tasks: List[str] = []
        self._progress: Optional[Progress] = None
        self._news: Deque[bytes] = deque()
        self._lines: Set[str] = set()
        self._team: List[str] = []  # that the search last heard of
        self._resting = False
        self._want, self._tried, self._bundle = "", b"", b""

    # For the service's thread.

    def work(self) -> m.Work:
        """Return what the next hello says of the job. A board rests only once the host has all that it measured."""
        resting = self._team if self._resting and not self._spool else []
        return m.Work(self.job, self._seconds, self._progress, bool(self._team), resting)

    def deliver(self, student: m.Student, bundle: bytes) -> None:
        """Leave a new student for the job, which checks it before it uses it."""
        self.delivered = _Delivered(student, bundle)

    def tell_news(self, log: bytes) -> None:
        """Leave a log of the team's newest records for the job."""
        self._news.append(log)

    # For the job's thread.

    @property
    def _seconds(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    def _wait(self) -> None:
        self.progressed = time.monotonic()
        if self.stop.is_set():
            raise Interrupted

    @contextmanager
    def _connected(self, persist: bool) -> Iterator[Connection]:
        with closing(self._dial(self._wait)) as connection:
            connection.persist = persist
            yield connection

    @contextmanager
    def _starting(self) -> Iterator[Connection]:
        with self._connected(persist=True) as host:
            try:
                yield host
            except Refused as refusal:
                if refusal.code in _NOT_NOW:
                    raise Interrupted from None
                raise  # which fails the job, since it would else be begun again and again

    def take(self) -> m.Assignment:
        """Take the job from the host, waiting while that is away, and start the job's clock. It is called first."""
        with self._starting() as host:
            given = host.ask(m.Take(board=self._board, job=self.job, token=uuid.uuid4().hex), m.Assignment)
        self._began = time.monotonic() - given.seconds
        return given

    def inputs(self, given: m.Assignment, folder: Path) -> Inputs:
        """Download the job's models into `folder`, a chunk at a time, and its records."""
        with self._starting() as host:
            models = [folder / f"given-{number}" for number in range(len(given.models))]
            for path, file in zip(models, given.models):
                write_pieces(path, host.chunks(file))
            earlier = host.download(given.history)
            measured, self.records_read = host.records(self.job)
        return Inputs(less_spent(given.spec, self._seconds), models, self._unseen(earlier) + self._unseen(measured))

    def _unseen(self, log: bytes) -> List[Record]:
        records = [record for record in decode_records(log) if record.line not in self._lines]
        self._lines.update(record.line for record in records)
        return records

    @property
    def is_abandoned(self) -> bool:
        """The job has been told to stop, or is about to be, because its spool was deleted."""
        return self._spool.is_gone or self.stop.is_set()

    @property
    def is_leader(self) -> bool:
        """This board is the first of its team, and so will compile."""
        return self.orders.team[:1] == [self._board]

    def builders(self) -> Optional[Session]:
        """Return a session if the host has builders. A board with no TVM waits for some, at no cost to the budget."""
        if not self._may_borrow:
            return None
        session, spent = Session(self._dial, self._board, self.stop, self._waiting_for_builders), self._seconds
        self._began = None
        try:
            while not session.look():
                if tvm_version():
                    return None
                session.pause(session.lack)
        except TooOld:
            return None
        finally:
            self._began = time.monotonic() - spent
        return session

    def _waiting_for_builders(self, cause: str) -> None:
        self.progress(Progress(f"waiting for a builder ({cause})"))

    def begin(self, device: Device) -> None:
        """Tell the host which device the job runs on."""
        self._device = device
        self._spool.put(Entry(m.Started(board=self._board, job=self.job, device=device)))

    def warm_start(self, tasks: Sequence[str]) -> WarmStart:
        """Return what the host's schedule database has for these tasks, or nothing if the host is away."""
        assert self._device
        self._tasks = list(tasks)
        try:
            with self._connected(persist=False) as host:
                sources = host.ask(
                    m.Borrow(board=self._board, job=self.job, device=self._device, tasks=self._tasks), m.SourceSchedules
                )
                return WarmStart(decode_records(host.download(sources.file)), sources.settled)
        except (Unreachable, Refused) as error:
            self.notify(f"the search starts without the host's schedule database: {error}")
            return WarmStart()

    def offer(self, pool: Sequence[Record]) -> None:
        """Spool an adapting job's unmeasured programs."""
        self._spool.put(Entry(m.Pool(board=self._board, job=self.job), encode_records(pool)))

    def student(self, *, retrained: bool = False) -> bytes:
        """Return the newest bundle that has passed its check, or else the shipped one.

        It waits for the first student unless the host is away. With `retrained`, it waits in any case, for one that has
        seen every batch.
        """
        assert self._device
        if retrained:
            self._want = uuid.uuid4().hex
            self._spool.put(Entry(m.Want(board=self._board, job=self.job, token=self._want)))
        while not self._is_answered() and (retrained or not self.host_is_away):
            self.is_waiting = True
            if self.stop.wait(0.02):
                raise Interrupted
            if self.host_is_away:  # else the wait counts as a stall: a restart asks for the student again
                self._wait()
        self.is_waiting = False
        if self.delivered and self.delivered.bundle is not self._tried:
            self._try(self.delivered.bundle, self._device)
        return self._bundle or read_file(SHIPPED_STUDENTS[self._device.kind])

    def _is_answered(self) -> bool:
        return self.delivered is not None and self._want in ("", self.delivered.student.answers)

    def _try(self, bundle: bytes, device: Device) -> None:
        from tkd_agent.predictor import Predictor

        self._tried = bundle
        try:
            Predictor(bundle).info.require_kind(device.kind)
        except InputError as error:
            self.notify(f"the board refuses a student, and keeps {'the last' if self._bundle else 'its own'}: {error}")
        else:
            self._bundle = bundle

    def team(self, resting: bool) -> Team:
        """Return this board's place in its team and the others' new records, and note whether it is `resting`."""
        self._wait()
        orders = self.orders  # before the news, which is told first
        names = orders.team if self._board in orders.team else [*orders.team, self._board]
        news = [record for _ in range(len(self._news)) for record in self._unseen(self._news.popleft())]
        self._resting, self._team = resting and names == self._team, names
        return Team(names.index(self._board), len(names), news, orders.resting or len(names) == 1)

    def report(self, records: Sequence[Record]) -> None:
        """Spool measured records with the board's clocks and heat, in as many batches as their size needs."""
        log = encode_records(records)
        if len(log) > frames.FRAME_BYTES and len(records) > 1:
            try:
                self.report(records[: len(records) // 2])
            finally:
                self.report(records[len(records) // 2 :])
            return
        self._lines.update(record.line for record in records)
        self.progressed = time.monotonic()
        token, conditions = uuid.uuid4().hex, read_conditions()
        batch = m.Batch(board=self._board, job=self.job, token=token, seconds=self._seconds, conditions=conditions)
        self._spool.put(Entry(batch, log))

    def progress(self, progress: Progress) -> None:
        """Keep the progress for the next hello, or spool it if it is a notice."""
        self.progressed = time.monotonic()
        if progress.notice:
            self.notify(progress.notice)
        else:
            self._progress = progress

    def notify(self, text: str) -> None:
        """Spool a line for the job's user."""
        text = text.encode(errors="replace").decode()[: m.LONGEST_TEXT]  # it may name a file that is not valid text
        self._spool.put(Entry(m.Note(board=self._board, job=self.job, token=uuid.uuid4().hex, text=text)))

    def finish(self, outcome: m.JobResult, content: bytes = b"") -> None:
        """Spool the job's last message: its failure, or its result with the library or the bundle."""
        if outcome.tuned:
            outcome = replace(outcome, tuned=replace(outcome.tuned, seconds=self._seconds))
        self._spool.put(Entry(m.Finish(board=self._board, job=self.job, outcome=outcome, tasks=self._tasks), content))
