"""The host's answer to each request: those of anyone, of clients, of boards, and of builders."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple, Type, Union

from msgspec.structs import replace

from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import TkdError
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AdaptJob, TuneJob, TuneResult
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.records.logs import encode_records, parse_log
from tkd_core.system.files import read_file
from tkd_host.serving.authentication import Call
from tkd_host.serving.broker import Broker
from tkd_host.serving.fleet import Fleet
from tkd_host.serving.keyring import HOST
from tkd_host.storage.chunks import Chunks
from tkd_host.storage.job_store import JobStore, StoredJob
from tkd_host.storage.store import Store
from tkd_host.storage.uploads import Uploads

Answer = Union[m.Message, Tuple[m.Message, bytes]]

OPEN_JOBS = 1000
MOST_STARTS = 10  # with nothing measured in between: the job is what kills its agent
_ENDED_SHOWN = 20
_ANYONE = m.Ping, m.Have, m.Put, m.Get, m.Records
_STORING = m.Put, m.Submit, m.Borrow, m.Batch, m.Pool


@dataclass
class State:
    """The handlers and the server's loop share these parts of the host."""

    folder: Path
    store: Store
    job_store: JobStore
    chunks: Chunks
    uploads: Uploads
    fleet: Fleet
    broker: Broker
    trouble: Optional[str] = None  # why no work can go on

    def find(self, job: str) -> Optional[StoredJob]:
        """Return the job with this id, whether it is open or has ended."""
        return self.fleet.jobs.get(job) or self.job_store.job(job)


def answer(state: State, call: Call) -> Answer:
    """Carry out one request and return its reply, or raise Refused. The caller commits before it sends the reply."""
    request, holder = call.request, call.holder
    name = str(request.__struct_config__.tag)
    handler: Type[_Handler]
    if isinstance(request, _ANYONE):
        handler, role = _CommonHandler, None
    elif isinstance(request, m.FromBoard):
        handler, role = _BoardHandler, "board"
    elif isinstance(request, m.FromBuilder):
        handler, role = _BuilderHandler, "builder"
    else:
        handler, role = _ClientHandler, "client"
    if holder and role and holder.role != role:
        raise Refused("forbidden", f"a {holder.role}'s key may not send `{name}`; use a key of the role {role}")
    if holder and role in ("board", "builder") and (sender := getattr(request, role)) != holder.name:
        raise Refused("forbidden", f"the key of {holder.name!r} may not report as {sender!r}; leave out --name")
    if state.trouble and isinstance(request, _STORING):
        raise Refused("unavailable", state.trouble)
    return getattr(handler(state, call), name)(request)


class _Handler:
    """A handler has a method for each request that it takes, named as that request is on the wire."""

    def __init__(self, state: State, call: Call) -> None:
        self._state, self._key, self._holder, self._data = state, call.key, call.holder, call.data
        self._store, self._job_store, self._fleet = state.store, state.job_store, state.fleet
        self._chunks, self._uploads = state.chunks, state.uploads

    def _own(self, name: str) -> StoredJob:
        job = self._state.find(name)
        if job is None:
            raise Refused("unknown", f"the host has no job {name}; see `tkd status`")
        if not self._may_see(job):
            raise Refused("forbidden", f"job {name} is not of this key; use the key that submitted it")
        return job

    def _may_see(self, job: StoredJob) -> bool:
        holder = self._holder
        if holder is None or holder.name == HOST:
            return True
        if holder.role == "board":  # whose name may pass to another key
            return holder.name in job.joined and job.state not in m.ENDED
        return job.owner_key == self._key


class _CommonHandler(_Handler):
    def ping(self, _: m.Ping) -> Answer:
        """Tell the sender the name and the role of its key."""
        return m.Welcome(self._holder.name, self._holder.role) if self._holder else m.Welcome(None, None)

    def have(self, request: m.Have) -> Answer:
        """Say which chunks of a file the host lacks."""
        return m.Missing(self._chunks.missing(request.file))

    def put(self, request: m.Put) -> Answer:
        """Store a chunk, and count it against the sender's key."""
        if self._key:
            self._uploads.require_room(self._key, request.sha256, len(self._data))
        self._chunks.put(request.sha256, self._data)
        if self._key:
            self._uploads.charge(self._key, request.sha256, len(self._data))
        return m.Ok()

    def get(self, request: m.Get) -> Answer:
        """Send a chunk."""
        return m.Chunk(), self._chunks.get(request.sha256)

    def records(self, request: m.Records) -> Answer:
        """Send the next page of a job's log."""
        records = self._store.of_job(self._own(request.job).number, request.after)
        return m.Page(request.after + len(records)), encode_records(records)


class _ClientHandler(_Handler):
    def submit(self, request: m.Submit) -> Answer:
        """Queue a job whose files have been put, unless it has come before."""
        if self._state.find(request.job):
            job = self._own(request.job)
            if (job.spec, job.models) != (request.spec, request.models):
                raise Refused("invalid", f"another job has the id {job.id}; choose a new one")
            return self._status(job)
        if len(request.models) != request.spec.file_count:
            raise Refused(
                "invalid", "`models` does not fit the spec; give a file for each of its `names` and `samples`"
            )
        if len(self._fleet.jobs) >= OPEN_JOBS:
            raise Refused("unavailable", f"the host has {OPEN_JOBS} open jobs; submit this one when some have ended")
        self._chunks.require(request.cost_model, request.history, *request.models)
        job = StoredJob(
            id=request.job, owner=self._holder.name if self._holder else None, owner_key=self._key,
            submitted=time.time(), spec=request.spec, models=request.models, cost_model=request.cost_model,
            history=request.history, wanted=request.device, alone=request.alone, patient=request.patient,
        )  # fmt: skip
        self._fleet.add(job)
        return self._status(job)

    def follow(self, request: m.Follow) -> Answer:
        """Say how a job stands."""
        return self._status(self._own(request.job))

    def cancel(self, request: m.Cancel) -> Answer:
        """Stop a job, unless it has ended."""
        job = self._own(request.job)
        if job.state not in m.ENDED:
            self._fleet.cancel(job)
            self._fleet.dispatch()
        return self._status(job)

    def release(self, request: m.Release) -> Answer:
        """Let the next sweep delete an ended job's library or bundle."""
        job = self._own(request.job)
        if job.state not in m.ENDED:
            raise Refused("invalid", f"job {job.id} is {job.state}; cancel it, or wait for its end")
        job.file = []
        self._job_store.save(job)
        return self._status(job)

    def status(self, _: m.Status) -> Answer:
        """List the boards, the devices, the open jobs and the last that ended."""
        fleet, boards = self._fleet, []
        for name, board in sorted(fleet.boards.items()):
            job, kind = fleet.seats.get(name), board.description.kind
            facts = board.description, board.conditions, job.id if job else None, board.spooled
            boards.append(m.BoardStatus(name, kind, fleet.is_online(name), *facts))
        jobs = [
            self._status(job, brief=True) for job in (*self._job_store.ended_jobs(_ENDED_SHOWN), *fleet.jobs.values())
        ]
        return m.HostStatus(boards, jobs, self._store.devices(), self._state.trouble, self._state.broker.builders())

    def _status(self, job: StoredJob, brief: bool = False) -> m.JobStatus:
        """To know a file's chunks is to be able to read it, so only its owner is told them."""
        outcome = job.outcome if self._may_see(job) else m.JobResult()
        outcome = replace(outcome, account=None) if brief else outcome
        notices, file = ([], []) if brief else (self._job_store.notices(job), job.file)
        return m.JobStatus(
            job.id, job.owner, job.spec, job.state, list(job.team), job.seconds, job.records,
            self._fleet.progress(job), notices, outcome, file, self._state.trouble, job.submitted,
        )  # fmt: skip


class _BoardHandler(_Handler):
    """What a board spooled may come long after its job has ended, and is then taken without effect."""

    def _open(self, request: m.OfJob) -> Optional[StoredJob]:
        job = self._fleet.jobs.get(request.job)
        return job if job and request.board in job.joined else None

    def hello(self, request: m.Hello) -> Answer:
        """Hear a board, and tell it which job to work on, with whom, and with which student."""
        fleet = self._fleet
        fleet.hear(request)
        job = fleet.seats.get(request.board)
        if job is None or job.state != "running" or self._state.trouble:
            return m.Orders()
        team = fleet.searchers(job)
        others = [fleet.boards[name].work_on(job) for name in team if name != request.board]
        resting = all(work and work.resting == team for work in others)
        student = self._job_store.training_result(job).student
        if student is None and job.first_student:
            student = m.Student(job.first_student)
        return m.Orders(job.id, team, resting, len(job.joined) > 1, student)

    def take(self, request: m.Take) -> Answer:
        """Give a board its job's inputs. A job that its leader takes too often with nothing measured fails."""
        job = self._open(request)
        if job and job.leader == request.board and job.taken != request.token:
            job.starts, job.taken = job.starts + 1, request.token
            self._job_store.save(job)
            if job.starts > MOST_STARTS:
                cause = f"the job was started {MOST_STARTS} times, and measured nothing"
                self._fleet.fail(job, TkdError.exit_code, f"{cause}; see the agent's log, and its memory limit")
        if job is None or request.board not in job.team:
            raise Refused("unknown", f"job {request.job} is not this board's")
        return m.Assignment(job.spec, job.models, job.history, job.seconds)

    def started(self, request: m.Started) -> Answer:
        """Note the job's device, and choose a first student for a job that needs no trainer to begin."""
        job = self._open(request)
        if job and job.device is None:
            if isinstance(job.spec, TuneJob) and not job.cost_model:
                job.first_student = self._best_student(request.device)
            job.device = request.device
            self._job_store.save(job)
        return m.Ok()

    def _best_student(self, device: Device) -> m.File:
        best, adapted = self._store.students(device)
        if self._chunks.missing([*best, *adapted]):  # the trainer would fail on them in every later job
            self._store.forget_students(device)
            best = []
        return best or self._chunks.write(read_file(SHIPPED_STUDENTS[device.kind]))

    def borrow(self, request: m.Borrow) -> Answer:
        """Send a job's warm start, and say which of its tasks need no search."""
        job = self._open(request)
        if job is None or not isinstance(job.spec, TuneJob):
            raise Refused("unknown", f"job {request.job} is not a tuning job of this board's")
        settled = self._store.settled(
            request.device, request.tasks, job.spec.seconds, job.spec.trials, job.spec.without
        )
        records = self._store.source_schedules(request.device, request.tasks)
        return m.SourceSchedules(self._chunks.write(encode_records(records)), settled)

    def batch(self, request: m.Batch) -> Answer:
        """Store a batch's records once, and add them to its job's log."""
        log = parse_log(self._data.decode(errors="replace").split("\n"), "a batch")
        if log.skipped_lines and not log.records:
            raise Refused("invalid", "a batch holds no record that can be read; send an Ansor log")
        if self._job_store.is_new(request):
            self._store.add(log.records)
            job = self._state.find(request.job)
            if job and request.board in job.joined:
                self._store.credit(job.number, job.records, log.records)
                job.records, job.starts = job.records + len(log.records), 0
                job.seconds = max(job.seconds, request.seconds)
                self._job_store.save(job)
        return m.Stored(log.skipped_lines)

    def note(self, request: m.Note) -> Answer:
        """Add a line for the job's user."""
        if job := self._open(request):
            self._job_store.notify(job, request.text, request.token)
        return m.Ok()

    def pool(self, request: m.Pool) -> Answer:
        """Leave an adapting job's unmeasured programs for the trainer."""
        if job := self._open(request):
            self._chunks.require(request.file)
            job.pool = request.file
            self._job_store.save(job)
        return m.Ok()

    def want(self, request: m.Want) -> Answer:
        """Ask the trainer for a student that has seen all of the job's batches."""
        if job := self._open(request):
            job.want = request.token
            self._job_store.save(job)
        return m.Ok()

    def finish(self, request: m.Finish) -> Answer:
        """End a job with its result, and note its budget or its student; or take note of its failure."""
        job, outcome = self._open(request), request.outcome
        if job and outcome.failure:
            self._fleet.note_failure(job, request.board, outcome.failure)
        elif job:
            if not (request.file and (outcome.tuned if isinstance(job.spec, TuneJob) else outcome.adapted)):
                raise Refused("invalid", "`finish` lacks the job's kind of result, or its file; see docs/protocol.md")
            self._chunks.require(request.file)
            job.file = request.file
            if self._key:  # a board is not to be held up by results that nobody has released
                self._uploads.forget(self._key, request.file)
            if job.device and job.records and isinstance(job.spec, TuneJob) and outcome.tuned:
                seconds, trials = _budget(job.spec, outcome.tuned)
                self._store.note_budget(job.device, request.tasks, seconds, trials, job.spec.without)
            if job.device and isinstance(job.spec, AdaptJob) and job.spec.transfer == "distill":
                student = self._job_store.training_result(job).student  # the trainer's own, not a board's word for it
                if student and student.file == request.file:
                    self._store.promote(job.device, student.file, adapted=True)
            if outcome.tuned:
                job.seconds = outcome.tuned.seconds
            self._fleet.end(job, "done", outcome)
        return m.Ok()

    def build(self, request: m.Build) -> Answer:
        """Queue a call for a builder."""
        self._chunks.require(request.call)
        self._state.broker.queue(request)
        return m.Ok()

    def collect(self, request: m.Collect) -> Answer:
        """Say how a board's builds stand."""
        return self._state.broker.collect(request)


class _BuilderHandler(_Handler):
    def offer(self, request: m.Offer) -> Answer:
        """Hear a builder, and tell it which of its leases are still wanted."""
        return self._state.broker.hear(request)

    def fetch(self, request: m.Fetch) -> Answer:
        """Lease a build to one of a builder's slots."""
        return self._state.broker.lease(request)

    def deliver(self, request: m.Deliver) -> Answer:
        """Leave a build's answer for its board. What a board has asked for does not count against the builder."""
        self._chunks.require(request.answer, *request.files)
        if self._state.broker.deliver(request) and self._key:
            self._uploads.forget(self._key, [chunk for file in (request.answer, *request.files) for chunk in file])
        return m.Ok()


def _budget(spec: TuneJob, result: TuneResult) -> Tuple[float, int]:
    """Return the seconds and trials that a job had. A limit that it did not need counts, if it was the only one."""
    seconds = spec.seconds if spec.seconds and spec.trials is None else result.seconds
    trials = spec.trials if spec.trials and spec.seconds is None else result.trials
    return seconds, trials
