"""The agent as a service: it says hello to a host, and runs the jobs that it is given, one at a time."""

from __future__ import annotations

import logging
import queue
import shutil
import threading
from contextlib import closing
from pathlib import Path
from typing import Optional, Sequence, Tuple

from tkd_agent.adapting import adapt
from tkd_agent.link import Loan
from tkd_agent.tuning import tune
from tkd_core import protocol
from tkd_core.device import Device
from tkd_core.errors import InputError, Interrupted, TkdError, gist
from tkd_core.files import make_writable_folder
from tkd_core.jobs import Progress, TuneJob
from tkd_core.protocol import Adapted, Assign, Batch, Cancel, Failed, Hello, Letter, Report, Started, Student, Tuned
from tkd_core.records import Record, decode_records, encode_records

_log = logging.getLogger(__name__)


class HostLink:
    """A job's Link. The job has a thread of its own, and the socket belongs to the service's."""

    def __init__(self, job: str, outbox: queue.Queue[Letter]) -> None:
        self.job = job
        self.stop = threading.Event()
        self._outbox = outbox
        self.loan: Optional[Loan] = None
        self._wants = 0
        self._newest = -1, b""  # the last Want that it answers, and the bundle

    def begin(self, device: Device) -> None:
        self._outbox.put(Letter(Started(self.job, device)))

    def borrow(self, tasks: Sequence[str]) -> Loan:
        self._outbox.put(Letter(protocol.Borrow(self.job, list(tasks))))
        while self.loan is None:
            if self.stop.wait(0.02):
                raise Interrupted
        return self.loan

    def offer(self, pool: Sequence[Record]) -> None:
        self._outbox.put(Letter(protocol.Pool(self.job), [encode_records(pool)]))

    def student(self, *, retrained: bool = False) -> bytes:
        if retrained:
            self._wants += 1
            self._outbox.put(Letter(protocol.Want(self.job, self._wants)))
        while self._newest[0] < self._wants:
            if self.stop.wait(0.05):
                raise Interrupted
        return self._newest[1]

    def report(self, records: Sequence[Record]) -> None:
        self._outbox.put(Letter(Batch(self.job), [encode_records(records)]))

    def progress(self, progress: Progress) -> None:
        self._outbox.put(Letter(Report(self.job, progress)))

    def receive_student(self, answers: int, bundle: bytes) -> None:
        self._newest = answers, bundle


def _run(assignment: Assign, files: Sequence[bytes], link: HostLink, folder: Path) -> Letter:
    """The job's last letter. Its folder is kept if it may help a resumed run, or explain a failure."""
    job, spec = assignment.job, assignment.spec
    try:
        make_writable_folder(folder)
        history, models = decode_records(files[0]), files[1:]
        if isinstance(spec, TuneJob):
            tuned, library = tune(spec, models[0], history, link, folder)
            last = Letter(Tuned(job, tuned), [library])
        else:
            adapted, bundle = adapt(spec, models, history, link, folder)
            last = Letter(Adapted(job, adapted), [bundle])
    except InputError as error:
        last = Letter(Failed(job, error.exit_code, str(error)))
    except TkdError as error:
        return Letter(Failed(job, error.exit_code, str(error)))
    except Exception as error:  # the service outlives any job
        _log.exception("job %s failed", job)
        return Letter(Failed(job, TkdError.exit_code, f"the agent failed: {gist(error)}"))
    shutil.rmtree(folder, ignore_errors=True)
    return last


class Service:
    def __init__(self, host: str, name: str, state: Path) -> None:
        make_writable_folder(state)
        self._host, self._name, self._folder = host, name, state / "work"
        self._outbox: queue.Queue[Letter] = queue.Queue()
        self._link: Optional[HostLink] = None  # of the running job
        self._next: Optional[Tuple[Assign, Sequence[bytes]]] = None

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set, and the running job has passed on what it measured."""
        with closing(protocol.Socket(self._host)) as socket:
            _log.info("agent %r works for the host at %s", self._name, socket.address)
            greeted = heard = -protocol.HEARTBEAT_SECONDS
            while self._link or not stop.is_set():
                if socket.clock >= greeted + protocol.HEARTBEAT_SECONDS:
                    socket.send(Letter(Hello(self._name, self._link.job if self._link else None)))
                    greeted = socket.clock
                while not self._outbox.empty():
                    letter = self._outbox.get()
                    socket.send(letter)
                    if isinstance(letter.message, (Tuned, Adapted, Failed)):
                        self._link = None
                try:
                    received = socket.receive()
                except InputError as error:
                    _log.warning("%s", error)
                    continue
                if received:
                    heard = socket.clock
                    self._handle(received)
                if self._next and not self._link:
                    self._start(*self._next)
                if self._link and (stop.is_set() or socket.clock > heard + protocol.SILENCE_SECONDS):
                    self._link.stop.set()

    def _handle(self, letter: Letter) -> None:
        message, link = letter.message, self._link
        if isinstance(message, Assign):
            self._next = message, letter.files
            if link:  # the host has given that one up
                link.stop.set()
        elif isinstance(message, Student) and link and message.job == link.job:
            link.receive_student(message.answers, letter.files[0])
        elif isinstance(message, protocol.Lend) and link and message.job == link.job:
            link.loan = Loan(decode_records(letter.files[0]), message.settled)
        elif isinstance(message, Cancel) and link and message.job == link.job:
            link.stop.set()
        elif isinstance(message, Failed):
            _log.warning("the host says: %s", message.message)
            if link and link.loan is None:  # a host with no library cannot read the request for it
                link.loan = Loan()

    def _start(self, assignment: Assign, files: Sequence[bytes]) -> None:
        _log.info("job %s begins", assignment.job)
        self._next = None
        link = self._link = HostLink(assignment.job, self._outbox)
        threading.Thread(
            target=lambda: self._outbox.put(_run(assignment, files, link, self._folder)), daemon=True
        ).start()
