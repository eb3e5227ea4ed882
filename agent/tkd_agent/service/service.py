"""The service's loop: empty the spool, say hello, and do as the answer says."""

from __future__ import annotations

import logging
import math
import re
import shutil
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Callable, Optional

from msgspec.structs import replace

from tkd_agent.hardware.board import read_board, read_conditions
from tkd_agent.hardware.memory import release_memory
from tkd_agent.service.host_link import HostLink
from tkd_agent.service.spool import Entry, Spool
from tkd_agent.service.work import Perform, tune_or_adapt, work
from tkd_core.cli.console import describe_progress
from tkd_core.errors import Interrupted, TkdError
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.keys import Key
from tkd_core.system.files import make_writable_folder, sole_use, write_file
from tkd_core.system.folders import Watch
from tkd_core.system.systemd import Notifier

HELLO_SECONDS, EAGER_SECONDS = 1.0, 0.1
_RETRY_SECONDS, _PARTING_SECONDS = 1.0, 2.0
_IDENTITY = "agent.id"
_FOR_GOOD = "malformed", "too_large", "invalid", "failed"  # it would be refused again

_log = logging.getLogger(__name__)


class Service:
    """The service works for one host as the board `name`, and runs one job at a time, by `perform`.

    A `private` one serves one command on this machine, and says hello often so that the command shows no delay. A job
    that makes no progress for `stall_minutes` stops the feeding of systemd's watchdog. One that `may_borrow` has the
    host's builders build, if there are any.
    """

    def __init__(
        self,
        host: str,
        name: str,
        state: Path,
        key: Optional[Key] = None,
        *,
        private: bool = False,
        may_borrow: bool = True,
        stall_minutes: float = math.inf,
        perform: Perform = tune_or_adapt,
    ) -> None:
        make_writable_folder(state)
        self._address, self._name, self._state, self._key = host, name, state, key
        self._private, self._stall_seconds, self._perform = private, 60 * stall_minutes, perform
        self._may_borrow = may_borrow and not private
        self._link: Optional[HostLink] = None
        self._thread: Optional[threading.Thread] = None
        self._trouble = ""  # with the host
        self._greeted, self._parting = -math.inf, math.inf

    def run(self, stop: threading.Event, notifier: Optional[Notifier] = None) -> None:
        """Work until `stop` is set. An unfinished job is then the host's to give out again."""
        self._stop, self._notifier = stop, notifier
        with ExitStack() as self._held:
            self._hold_state()
            self._agent, self._spool = _identity(self._state / _IDENTITY), Spool(self._state / "spool")
            with closing(self._dial(self._waiting)) as self._host:
                _log.info("agent %r works for the host at %s", self._name, self._address)
                if notifier:
                    notifier.ready()
                try:
                    with suppress(Interrupted):
                        while True:
                            self._turn()
                finally:
                    self._part()

    def _hold_state(self) -> None:
        lock = self._state / "agent.lock"
        self._held.enter_context(sole_use(lock, 10, "stop that agent, or give this one its own --state"))
        self._lock = self._held.enter_context(closing(Watch(lock)))

    def _restore_state(self) -> None:
        """The job begins again from what the host has, since the spool may have held messages that it waits on."""
        if self._private:  # its command says why, and its folder is not to be brought back
            raise Interrupted
        _log.warning("%s was deleted, with any batches that the host lacked; the agent makes it again", self._state)
        if self._link:
            self._link.stop.set()
        self._stop.wait(_RETRY_SECONDS)  # for the deleting to end
        self._held.close()
        make_writable_folder(self._state)
        self._hold_state()
        write_file(self._state / _IDENTITY, self._agent.encode(), durable=True)
        self._spool.restore()

    def _dial(self, waiting: Callable[[], None]) -> Connection:
        return Connection(self._address, self._key, waiting)

    def _waiting(self) -> None:
        link, now = self._link, time.monotonic()
        if self._notifier:
            stalled = link and now > link.progressed + self._stall_seconds
            if not stalled:
                self._notifier.alive()
            self._notifier.status("the job has stalled" if stalled else self._describe())
        if now > self._parting or (self._stop.is_set() and self._parting == math.inf):
            raise Interrupted

    def _describe(self) -> str:
        if self._link is None:
            doing = "idle"
        elif progress := self._link.work().progress:
            doing = describe_progress(progress)
        else:
            doing = "starting a job"
        return f"{doing}; {self._trouble}" if self._trouble else doing

    def _turn(self) -> None:
        self._waiting()
        if self._lock.is_gone or self._spool.is_gone:
            self._restore_state()
        self._spool.filled.clear()
        if self._thread and not self._thread.is_alive():
            self._link = self._thread = None
            release_memory()
        try:
            eager = self._private or (self._link and self._link.is_waiting)
            if time.monotonic() >= self._greeted + (EAGER_SECONDS if eager else HELLO_SECONDS):
                self._greet()
            if not self._send_first(self._greet_if_due):
                self._spool.filled.wait(EAGER_SECONDS)
            self._note_trouble("")
        except Interrupted:
            raise
        except TkdError as error:
            self._note_trouble(str(error))
            self._greeted = -math.inf
            self._stop.wait(_RETRY_SECONDS)

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self._trouble:
            _log.warning("%s", f"{trouble}; the agent carries on" if trouble else "the host answers again")
        self._trouble = trouble
        if self._link:
            self._link.host_is_away = bool(trouble)

    def _send_first(self, meanwhile: Callable[[], None]) -> bool:
        """Send the spool's first entry, and return False if it has none."""
        entry = self._spool.first()
        if entry:
            try:
                skipped = self._send(entry, meanwhile)
            except Refused as refusal:
                if refusal.code not in _FOR_GOOD:
                    raise
                self._host.ask(m.Ping(), m.Welcome)  # a host of another version refuses this too
                self._spool.set_aside(str(refusal))
                if isinstance(entry.message, m.Finish) and not entry.message.outcome.failure:
                    self._fail_instead(entry.message, refusal)
            else:
                if skipped:
                    self._spool.set_aside(f"the host has stored all of it but {skipped} lines that it cannot read")
                else:
                    self._spool.remove()
        return entry is not None

    def _fail_instead(self, finish: m.Finish, refusal: Refused) -> None:
        """Report a refused result as a failure, or the host would give out the job again for ever."""
        failure = m.Failure(TkdError.exit_code, f"the host refused the result: {refusal}")
        self._host.ask(replace(finish, board=self._name, outcome=m.JobResult(failure=failure), tasks=[]), m.Ok)

    def _send(self, entry: Entry, meanwhile: Callable[[], None]) -> int:
        """Send an entry, and return how many of its lines the host skipped."""
        message = replace(entry.message, board=self._name)
        if isinstance(message, m.Batch):
            return self._host.ask(message, m.Stored, entry.content).skipped_lines
        file, chunks = frames.split(entry.content)
        self._host.ask_with_files(replace(message, file=file) if file else message, m.Ok, chunks, meanwhile)
        return 0

    def _hello(self, leaving: bool = False) -> m.Orders:
        self._greeted = time.monotonic()
        doing = self._link.work() if self._link else None
        hello = m.Hello(
            board=self._name, agent=self._agent, description=read_board(), conditions=read_conditions(),
            work=doing, spooled=len(self._spool), leaving=leaving,
        )  # fmt: skip
        return self._host.ask(hello, m.Orders)

    def _greet_if_due(self) -> None:
        """Say hello during a long transfer, so that it is not taken for silence."""
        if time.monotonic() >= self._greeted + HELLO_SECONDS:
            self._hello()

    def _greet(self) -> None:
        """A job starts only on an empty spool, which might else hold that very job's end."""
        link, settled = self._link, not self._spool
        orders = self._hello()
        if link and orders.job != link.job:
            link.stop.set()
        elif link:
            self._pass_on(orders, link)
        elif orders.job and settled:
            self._start(orders)

    def _pass_on(self, orders: m.Orders, link: HostLink) -> None:
        if orders.shared and link.records_read is not None:
            log, link.records_read = self._host.records(link.job, link.records_read)
            if log:
                link.tell_news(log)
        link.orders = orders
        student, last = orders.student, link.delivered
        if student and not (last and last.student == student):
            same = last and last.student.file == student.file
            try:
                link.deliver(student, last.bundle if last and same else self._host.download(student.file))
            except Refused as refusal:
                if refusal.code != "missing":
                    raise
                link.deliver(student, b"lost")  # which the job refuses, and says so

    def _start(self, orders: m.Orders) -> None:
        assert orders.job
        _log.info("job %s begins", orders.job)
        folder = self._state / "work"
        if not self._private:  # whose command resumes under a new id
            _clear_for(orders.job, folder)
        self._link = link = HostLink(self._name, orders.job, self._spool, self._dial, self._may_borrow)
        link.orders = orders
        self._thread = threading.Thread(target=work, args=(self._perform, link, folder), daemon=True)
        self._thread.start()

    def _part(self) -> None:
        """What cannot be sent now is sent after the next start."""
        if self._notifier:
            self._notifier.stopping()
        if self._link and self._thread:
            self._link.stop.set()
            self._thread.join()
        self._link, self._parting = None, time.monotonic() + _PARTING_SECONDS
        with suppress(TkdError):
            while self._send_first(self._waiting):
                self._waiting()
        self._parting = time.monotonic() + _PARTING_SECONDS / 4
        with suppress(TkdError):
            self._hello(leaving=True)


def _identity(path: Path) -> str:
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{32}", known := path.read_text()):
            return known
    identity = uuid.uuid4().hex
    write_file(path, identity.encode(), durable=True)
    return identity


def _clear_for(job: str, folder: Path) -> None:
    """Another job's work files would pile up on a board that only ever helps."""
    mark = folder / "job"
    with suppress(OSError):
        if not (mark.exists() and mark.read_bytes() == job.encode()):
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        mark.write_text(job)
