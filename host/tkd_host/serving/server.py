"""The host's loop: answer what is quick at once, commit batches together, and look after the jobs."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Deque, List, Optional, Sequence, Tuple

from tkd_core.errors import InputError, TkdError, gist
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.system.files import lack_of_room, make_writable_folder, sole_use
from tkd_core.system.folders import Watch
from tkd_core.system.garbage import without_collection
from tkd_core.system.systemd import Notifier
from tkd_host.serving import handlers
from tkd_host.serving.authentication import Authenticator, Call
from tkd_host.serving.broker import Broker
from tkd_host.serving.fleet import Fleet
from tkd_host.serving.training import Training
from tkd_host.storage.chunks import Chunks
from tkd_host.storage.database import DatabaseFailed
from tkd_host.storage.job_store import JobStore
from tkd_host.storage.store import Store
from tkd_host.storage.uploads import Uploads

BACKLOG, BACKLOG_BYTES = 2000, 64 << 20  # of requests that wait for their turn
_STORE = "host.sqlite"
_SLOW = m.Batch, m.Borrow
_PATIENT, _PATIENCE_SECONDS = (m.Collect, m.Fetch), 1.0  # these wait for news, so that their senders need not poll
_GROUP_BYTES = 1 << 18  # of batches in one commit, during which nothing else is answered
_ROUND_SECONDS, _SAVE_SECONDS, _SWEEP_SECONDS = 0.1, 5.0, 600.0
_UPLOAD_SECONDS = 3600  # that a chunk is kept before a job names it

_log = logging.getLogger(__name__)


class Host:
    """A host listens at `address` from the moment that it is made, and keeps all that it knows in `folder`.

    `agent_wait` is how many seconds an impatient job waits for a board that is not connected.
    """

    def __init__(self, address: str, folder: Path, agent_wait: float = 5.0) -> None:
        with ExitStack() as opened:
            self._authenticator = Authenticator(address, folder)
            opened.callback(self._authenticator.close)
            make_writable_folder(folder)
            opened.enter_context(sole_use(folder / "host.lock", 3, "stop that host, or give this one its own --state"))
            store = Store(folder / _STORE)
            opened.callback(store.database.close)
            self._watch = opened.enter_context(closing(Watch(folder / _STORE)))
            job_store = JobStore(store.database)
            with store.database.transaction():
                if keys := self._authenticator.allowed_keys():
                    job_store.bind_owners(keys)
                fleet = Fleet(job_store, agent_wait)
            chunks, uploads = Chunks(folder / "chunks"), Uploads(store.database)
            self._state = handlers.State(folder, store, job_store, chunks, uploads, fleet, Broker(lambda: fleet.clock))
            self._training = Training(folder, job_store, self._state.fleet)
            opened.callback(self._training.close)
            self._opened = opened.pop_all()
        self.address = self._authenticator.address
        self._backlog: Deque[Call] = deque()
        self._backlog_bytes = 0
        self._waiting: List[Tuple[Call, float]] = []  # each with when it is answered in any case
        self._looked = self._saved = self._swept = 0.0

    def run(self, stop: threading.Event, notifier: Optional[Notifier] = None, private: bool = False) -> None:
        """Answer requests until `stop` is set, and then close the host. It can be called once.

        A `private` host has no upload to wait for when it stops, and so deletes all that no job needs. It has no next
        job either, so its trainer gives its memory back as soon as the search is over.
        """
        if private:
            self._training.idle_seconds = 0
        fleet, last = self._state.fleet, time.monotonic()
        with self._opened:
            while not stop.is_set():
                for call in self._authenticator.calls(0 if self._backlog else _ROUND_SECONDS / 2):
                    self._take(call)
                self._serve(self._next_group())
                self._serve_waiting()
                now = time.monotonic()
                fleet.clock, last = fleet.clock + min(now - last, 1.0), now
                if fleet.clock >= self._looked + _ROUND_SECONDS:
                    self._look_round(notifier)
            with suppress(DatabaseFailed):
                self._save_clocks()
                if private:
                    self._sweep(0)

    def _take(self, call: Call) -> None:
        if isinstance(call.request, _PATIENT) and len(self._waiting) < BACKLOG:
            self._waiting.append((call, self._state.fleet.clock + _PATIENCE_SECONDS))
        elif not isinstance(call.request, _SLOW):
            self._serve([call])
        elif len(self._backlog) < BACKLOG and self._backlog_bytes < BACKLOG_BYTES:
            self._backlog.append(call)
            self._backlog_bytes += len(call.data)
        else:
            self._authenticator.answer(call, m.Error("busy", "the host has too much to store; wait, and send it again"))

    def _serve_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for call, due in waiting:
            assert isinstance(call.request, _PATIENT)
            if self._state.fleet.clock >= due or self._state.broker.has_news(call.request):
                self._serve([call])
            else:
                self._waiting.append((call, due))

    def _next_group(self) -> List[Call]:
        group, size = [], 0
        while self._backlog and size < _GROUP_BYTES:
            call = self._backlog.popleft()
            group.append(call)
            size += len(call.data) or _GROUP_BYTES  # a warm start has no data, and is as slow as a whole group
            self._backlog_bytes -= len(call.data)
        return group

    @without_collection()
    def _serve(self, calls: Sequence[Call]) -> None:
        """Answer the calls in one transaction. Nobody hears anything before it is committed."""
        try:
            with self._state.store.database.transaction():
                answers = list(map(self._answer, calls))
        except Exception as error:  # the host outlives any request
            self._reload()
            if len(calls) > 1:  # find the one at fault
                for call in calls:
                    self._serve([call])
                return
            if isinstance(error, DatabaseFailed):
                answers = [(m.Error("unavailable", str(error)), b"")]
            else:
                _log.exception("a request failed")
                answers = [(m.Error("failed", f"the host failed: {gist(error)}"), b"")]
        for call, answer in zip(calls, answers):
            self._authenticator.answer(call, *answer)

    def _answer(self, call: Call) -> Tuple[m.Message, bytes]:
        try:
            answer = handlers.answer(self._state, call)
        except Refused as refusal:
            return m.Error(refusal.code, str(refusal)), b""
        except InputError as error:
            return m.Error("invalid", str(error)), b""
        return answer if isinstance(answer, tuple) else (answer, b"")

    def _look_round(self, notifier: Optional[Notifier]) -> None:
        state, fleet = self._state, self._state.fleet
        self._looked = fleet.clock
        state.broker.look_round()
        lasting = self._trouble_with_store()
        trouble = lasting or lack_of_room(state.folder, "host")
        if not lasting:
            try:
                self._look_after_jobs()
            except (TkdError, OSError) as error:
                trouble = trouble or str(error)
                self._reload()
        if lasting or not trouble or not state.trouble:  # a passing trouble keeps its first words
            if trouble and trouble != state.trouble:
                _log.error("%s", trouble)
            state.trouble = trouble
        if notifier:
            notifier.alive()
            notifier.status(trouble or f"{sum(map(fleet.is_online, fleet.boards))} boards, {len(fleet.jobs)} jobs")

    def _trouble_with_store(self) -> Optional[str]:
        """Return what stops all work until the host is started again, if anything does."""
        if self._watch.is_gone:
            return f"the host's store {self._state.folder / _STORE} was deleted; start the host again, for a new one"
        return self._state.store.database.damage

    def _look_after_jobs(self) -> None:
        fleet = self._state.fleet
        with self._state.store.database.transaction():
            if keys := self._authenticator.allowed_keys():
                fleet.cancel_revoked({*keys.values()})
            fleet.dispatch()
            self._training.look_after()
            if fleet.clock >= self._saved + _SAVE_SECONDS:
                self._save_clocks()
        if fleet.clock >= self._swept + _SWEEP_SECONDS:
            self._sweep(_UPLOAD_SECONDS)

    def _reload(self) -> None:
        with suppress(DatabaseFailed), self._state.store.database.transaction():
            self._state.fleet.reload()

    def _save_clocks(self) -> None:
        self._saved = self._state.fleet.clock
        with self._state.store.database.transaction():
            for job in self._state.fleet.jobs.values():
                if job.team:
                    self._state.job_store.save(job)

    def _sweep(self, age: float) -> None:
        state = self._state
        self._swept = state.fleet.clock
        with state.store.database.transaction():
            state.job_store.forget_old_jobs()
            needed = state.store.student_files()
            for job in (*state.fleet.jobs.values(), *state.job_store.ended_jobs()):
                needed += job.files
            for job in state.fleet.jobs.values():
                if student := state.job_store.training_result(job).student:
                    needed.append(student.file)
        held = state.chunks.sweep(needed, age)
        with state.store.database.transaction():
            state.uploads.forget_all_but(held)
