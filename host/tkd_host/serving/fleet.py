"""Which board works on which job."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass, field, replace
from typing import Collection, Dict, List, Optional

from tkd_core.errors import InputError
from tkd_core.hardware.board import Board, Conditions
from tkd_core.jobs.specs import Progress, TuneJob
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_host.storage.job_store import JobStore, StoredJob

SILENCE_SECONDS = 30.0  # after which a board's work goes to another
LARGEST_TEAM = 8  # each board reads all that the others measure
_MOST_BARRED = 2  # boards that a job has failed on, before the fault is taken for its own

_log = logging.getLogger(__name__)


@dataclass
class Member:
    """A member is a board as it described itself in its last hello."""

    description: Board
    heard: float = -math.inf
    agent: Optional[str] = None
    conditions: Conditions = field(default_factory=Conditions)
    work: Optional[m.Work] = None
    spooled: int = 0

    def work_on(self, job: StoredJob) -> Optional[m.Work]:
        """Return what the board said of its work, if that work is on this job."""
        return self.work if self.work and self.work.job == job.id else None


class Fleet:
    """The fleet holds the open jobs and the boards in memory, seats boards in jobs' teams, and stores each change.

    Only the server's thread calls it, inside a transaction. `agent_wait` is how many seconds an impatient job waits for
    a board that is not connected.
    """

    def __init__(self, job_store: JobStore, agent_wait: float) -> None:
        self._job_store, self._agent_wait = job_store, agent_wait
        self.clock = 0.0  # seconds spent listening: a host that was suspended must not blame its boards
        self.boards: Dict[str, Member] = {}
        self._homeless: Dict[str, float] = {}  # since when a job has found no board
        self.reload()
        for name in self.seats:  # they may well be working still
            self.boards[name].heard = self.clock

    def reload(self) -> None:
        """Read the jobs and boards from the store, and so forget what a failed transaction had changed."""
        descriptions, jobs = self._job_store.boards(), self._job_store.open_jobs()  # first, since either may fail
        heard, self.boards = self.boards, {}
        for name, description in descriptions.items():
            self.boards[name] = replace(heard.get(name) or Member(description), description=description)
        self.jobs = {job.id: job for job in jobs}
        self.seats = {name: job for job in self.jobs.values() for name in job.team}

    def is_online(self, name: str) -> bool:
        """Return whether a known board has said hello lately."""
        return self.clock <= self.boards[name].heard + SILENCE_SECONDS

    def hear(self, hello: m.Hello) -> None:
        """Take note of a board's hello, or refuse it if another agent is connected under that name."""
        name, last = hello.board, self.boards.get(hello.board)
        known = last is not None and self.is_online(name)
        if last and known and last.agent not in (None, hello.agent):
            raise Refused("forbidden", f"another agent is connected as {name!r}; give this one its own --name or key")
        changed = last is None or last.description != hello.description
        if changed:
            self._job_store.describe(name, hello.description)
        heard = -math.inf if hello.leaving else self.clock
        self.boards[name] = Member(hello.description, heard, hello.agent, hello.conditions, hello.work, hello.spooled)
        if not known:
            _log.info("agent %r is connected", name)
        job = self.seats.get(name)
        if job and job.leader == name and (work := self.boards[name].work_on(job)):
            job.seconds = max(job.seconds, work.seconds)
        # Otherwise it would be told to stop work that is about to be its own again.
        if (hello.work and (changed or not job)) or hello.leaving or (job and job.state == "cancelling"):
            self.dispatch()

    def searchers(self, job: StoredJob) -> List[str]:
        """Return the boards that share the job's tasks: its leader, and each helper that has imported the network."""
        searching = {name for name in job.team if (work := self.boards[name].work_on(job)) and work.searching}
        return [name for name in job.team if name == job.leader or name in searching]

    def progress(self, job: StoredJob) -> Optional[Progress]:
        """Return the progress of the job's leader, or else what the job is waiting for, if anything."""
        if job.leader:
            work = self.boards[job.leader].work_on(job)
            return work.progress if work else None
        if job.state in m.ENDED or not (job.kind or job.patient):
            return None
        stranger = job.wanted and job.wanted not in self.boards
        return Progress(f"waiting for {job.wanted!r}, which has never connected" if stranger else "waiting for a board")

    def add(self, job: StoredJob) -> None:
        """Store and queue a new job, and give it a board if one is free."""
        self._job_store.add(job)
        self.jobs[job.id] = job
        self.dispatch()

    def cancel(self, job: StoredJob) -> None:
        """Tell an open job's boards to stop. A later `dispatch` ends it, once they have passed on their batches."""
        job.state = "cancelling"
        self._job_store.save(job)

    def cancel_revoked(self, keys: Collection[str]) -> None:
        """Cancel the open jobs that were submitted with a public key which is not among these."""
        for job in self.jobs.values():
            if job.owner_key and job.owner_key not in keys and job.state != "cancelling":
                self._job_store.notify(job, "the job is cancelled, because the key that submitted it was revoked")
                self.cancel(job)

    def end(self, job: StoredJob, state: m.State, outcome: m.JobResult) -> None:
        """Store an open job's last state and its result, and free its boards."""
        _log.info("job %s is %s", job.id, state)
        for name in job.team:
            del self.seats[name]
        job.state, job.outcome, job.team = state, outcome, []
        self._job_store.save(job)
        del self.jobs[job.id]
        self._homeless.pop(job.id, None)

    def fail(self, job: StoredJob, exit_code: int, message: str) -> None:
        """End an open job as failed, with the exit code and the message that its command will give."""
        self.end(job, "failed", m.JobResult(failure=m.Failure(exit_code, message[: m.LONGEST_TEXT])))

    def note_failure(self, job: StoredJob, name: str, failure: m.Failure) -> None:
        """Take the board of this name off a job that failed on it, or end the job if no other could do better.

        The fault may be the board's alone, and it would then fail job after job while the others are busy.
        """
        is_leader = job.leader in (name, None)
        if name in job.barred and name not in job.team:  # said twice
            return
        others = [
            other
            for other, board in self.boards.items()
            if board.description.kind == job.kind and self.is_online(other) and other not in (name, *job.barred)
        ]
        hopeless = failure.exit_code == InputError.exit_code or job.is_pinned or len(job.barred) >= _MOST_BARRED
        if is_leader and (hopeless or not others):
            self.end(job, "failed", m.JobResult(failure=failure))
            return
        job.barred.append(name)
        self._job_store.notify(job, f"the job goes on without the board {name}: {failure.message}")
        if name in job.team:
            self.dismiss(name)
        self._job_store.save(job)

    def dismiss(self, name: str) -> None:
        """Take a board out of its job's team."""
        job = self.seats.pop(name)
        job.team.remove(name)
        self._job_store.save(job)

    def dispatch(self) -> None:
        """Dismiss the boards that have left, end the cancelled jobs, and seat the free boards.

        Every job gets a board, in the order in which they came, before any gets a second.
        """
        for name, job in list(self.seats.items()):
            board = self.boards[name]
            if job.state == "cancelling" and not board.work_on(job) and not board.spooled:
                self.dismiss(name)
            elif not self.is_online(name) or board.description.kind != job.kind:
                self.dismiss(name)
                self._job_store.notify(
                    job, f"the board {name} has left the job, and its tasks go to the next of its kind"
                )
        online: Dict[str, List[str]] = {}
        for name in filter(self.is_online, self.boards):
            online.setdefault(self.boards[name].description.kind, []).append(name)
        for job in list(self.jobs.values()):
            if job.state == "cancelling" and not job.team:
                self.end(job, "cancelled", m.JobResult())
            elif job.kind is None:
                self._choose_kind(job, online)
        for returning in (True, False):
            for job in [job for job in self.jobs.values() if not job.team]:
                self._find_leader(job, online.get(job.kind or "", []), returning)
        for job in filter(self._wants_help, self.jobs.values()):
            free = [
                name for name in online.get(job.kind or "", []) if name not in self.seats and name not in job.barred
            ]
            for name in free[: LARGEST_TEAM - len(job.team)]:
                self._seat(name, job)

    def _choose_kind(self, job: StoredJob, online: Dict[str, List[str]]) -> None:
        wanted = job.wanted
        if wanted in self.boards and (job.patient or self.is_online(str(wanted))):
            job.kind = self.boards[str(wanted)].description.kind
        elif wanted is None and len(online) == 1:
            (job.kind,) = online
        else:
            names = ", ".join(sorted(name for some in online.values() for name in some))
            waited = self.clock - self._homeless.setdefault(job.id, self.clock)
            if wanted is None and online:
                self.fail(
                    job, InputError.exit_code, f"the host has several kinds of board; add --device and one of {names}"
                )
            elif waited > self._agent_wait and not job.patient:
                remedy = f"choose from {names}" if names else "start one with `tkd-agent serve`"
                which = f" named {wanted!r}" if wanted else ""
                self.fail(job, InputError.exit_code, f"the host has no agent{which}; {remedy}")
            return
        self._job_store.save(job)

    def _find_leader(self, job: StoredJob, alike: List[str], returning: bool) -> None:
        """A board that only helps another job is taken from it."""
        alike = [name for name in alike if name not in job.barred] or alike
        able = [name for name in alike if name not in self.seats or self.seats[name].leader != name]
        if returning:
            able = [name for name in able if self.boards[name].work_on(job)]
        if job.is_pinned:
            able = [name for name in able if name == job.wanted]
        if able:
            name = min(able, key=lambda name: (name != job.wanted, name in self.seats))
            if name in self.seats:
                self.dismiss(name)
            if job.state == "queued" and not job.patient:
                job.seconds = max(time.time() - job.submitted, 0)
            job.state = "running"
            self._seat(name, job)

    def _wants_help(self, job: StoredJob) -> bool:
        if job.state != "running" or not 0 < len(job.team) < LARGEST_TEAM or job.alone:
            return False
        progress = self.progress(job)
        searches = isinstance(job.spec, TuneJob) and job.spec.trials != 0
        return searches and not (progress and progress.closing)

    def _seat(self, name: str, job: StoredJob) -> None:
        _log.info("job %s goes to agent %r", job.id, name)
        self.seats[name] = job
        job.team.append(name)
        job.joined = list(dict.fromkeys([*job.joined, name]))
        self._job_store.save(job)
