"""The host: it pairs clients' jobs with agents, stores what they measure, and sends them students."""

from __future__ import annotations

import logging
import queue
import re
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

from tkd_core import protocol
from tkd_core.device import Device
from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.files import make_writable_folder
from tkd_core.jobs import AnyJob, Progress, TuneJob, TuneResult, less_spent
from tkd_core.protocol import Assign, Batch, Cancel, Failed, Hello, Letter, Ping, Report, Started, Student, Submit, Want
from tkd_core.records import decode_records, encode_records
from tkd_host.store import Store
from tkd_host.trainer import Trainer

_log = logging.getLogger(__name__)


@dataclass
class _Job:
    request: Submit
    files: Sequence[bytes]
    client: bytes
    submitted: float = field(default_factory=time.monotonic)
    agent: Optional[bytes] = None  # None while it waits for one
    trainer: Optional[Trainer] = None
    tasks: Sequence[str] = ()  # that its agent borrowed for


def _budget(spec: AnyJob, result: TuneResult) -> Tuple[float, int]:
    """The seconds and the trials that a job had. A limit that it did not need still counts, if it was the only one."""
    trials = spec.trials if isinstance(spec, TuneJob) else None
    return (trials is None and spec.seconds) or result.seconds, (spec.seconds is None and trials) or result.trials


class Host:
    """`agent_wait` is how long a job waits for an agent that is not connected."""

    def __init__(self, address: str, state: Path, agent_wait: float = 5.0) -> None:
        if not re.fullmatch(r"ipc://.+|tcp://127(\.\d{1,3}){3}:(\d+|\*)", protocol.full_address(address)):
            raise InputError(
                f"the host checks no identity, so it will not listen on {address}; "
                f"use {protocol.DEFAULT_ADDRESS}, and forward that port to a board with `ssh -R`"
            )
        make_writable_folder(state)
        self._store = Store(state / "host.sqlite")
        self._socket = protocol.Socket(address, listen=True)
        self.address = self._socket.address
        self._agent_wait = agent_wait
        self._jobs: Dict[str, _Job] = {}
        self._agents: Dict[bytes, Hello] = {}
        self._heard: Dict[bytes, float] = {}
        self._trainers: List[Trainer] = []
        self._from_trainers: queue.Queue[Letter] = queue.Queue()

    def run(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                self._receive()
                while not self._from_trainers.empty():
                    self._pass_on(self._from_trainers.get())
                self._forget_the_silent()
                self._assign()
        finally:
            for job in list(self._jobs.values()):
                self._fail(job, TkdError("the host stopped; start it again, and the same command resumes"))
            for trainer in self._trainers:
                trainer.join()
            self._socket.close()

    def _receive(self) -> None:
        try:
            letter = self._socket.receive()
            if letter:
                self._heard[self._socket.peer] = self._socket.clock
                self._handle(letter, self._socket.peer)
        except TkdError as error:
            self._socket.send(Letter(Failed(None, error.exit_code, str(error))), self._socket.peer)

    def _handle(self, letter: Letter, peer: bytes) -> None:
        message = letter.message
        if isinstance(message, Ping):
            self._socket.send(letter, peer)
        elif isinstance(message, Hello):
            self._greet(message, peer)
        elif isinstance(message, Submit):
            if message.job in self._jobs:
                raise InputError("a job of that id is running; choose another")
            self._store.add(decode_records(letter.files[0]))
            self._jobs[message.job] = _Job(message, letter.files, peer)
        else:
            job = self._jobs.get(message.job or "")
            if isinstance(message, Batch) and peer in self._agents:  # even of a job that has ended
                self._keep(letter, job)
            if job and peer == job.agent:
                self._from_agent(job, letter)
            elif job and peer == job.client and isinstance(message, Cancel):
                if job.agent:  # it ends when the agent has sent its last batch
                    self._socket.send(letter, job.agent)
                else:
                    self._fail(job, Interrupted())

    def _greet(self, hello: Hello, peer: bytes) -> None:
        if peer not in self._agents:
            _log.info("agent %r is connected", hello.name)
        self._agents[peer] = hello
        job = self._jobs.get(hello.job or "")
        orphan = hello.job if job is None or job.agent != peer else None
        self._socket.send(Letter(Cancel(orphan) if orphan else Ping()), peer)

    def _keep(self, batch: Letter, job: Optional[_Job]) -> None:
        try:
            self._store.add(decode_records(batch.files[0]))
        except TkdError as error:
            if job is None:
                raise
            self._socket.send(batch, job.client)
            self._fail(job, error)

    def _from_agent(self, job: _Job, letter: Letter) -> None:
        message, trainer = letter.message, job.trainer
        assert trainer
        if isinstance(message, Started):
            trainer.device = message.device
        elif isinstance(message, protocol.Pool):
            trainer.pool = letter.files[0]
        elif isinstance(message, Want):
            trainer.wants = message.number
        elif isinstance(message, protocol.Borrow):
            self._lend(job, message.tasks, trainer.device)
        elif job.request.job in self._jobs:
            self._socket.send(letter, job.client)
            if isinstance(message, Batch):
                trainer.batches += 1
            elif not isinstance(message, Report):
                self._end(job)
            if isinstance(message, protocol.Tuned) and trainer.device and trainer.batches:
                self._store.note_budget(trainer.device, job.tasks, *_budget(job.request.spec, message.result))

    def _lend(self, job: _Job, tasks: List[str], device: Optional[Device]) -> None:
        job.tasks, spec = tasks, job.request.spec
        if device is None or not isinstance(spec, TuneJob):
            raise InputError("only a tuning job that has started can borrow; run the same TKD at both ends")
        settled = self._store.settled(device, tasks, spec.seconds, spec.trials)
        log = encode_records(self._store.library(device, tasks))
        self._socket.send(Letter(protocol.Lend(job.request.job, settled), [log]), job.agent)

    def _pass_on(self, letter: Letter) -> None:
        message = letter.message
        assert isinstance(message, (Student, Report, Failed))
        job = self._jobs.get(message.job or "")
        if job:
            self._socket.send(letter, job.agent if isinstance(message, Student) else job.client)
            if isinstance(message, Failed):
                self._end(job)

    def _assign(self) -> None:
        for job in [job for job in self._jobs.values() if job.agent is None]:
            wanted, waited = job.request.agent, time.monotonic() - job.submitted
            fitting = {peer: hello for peer, hello in self._agents.items() if wanted in (None, hello.name)}
            if len({hello.name for hello in fitting.values()}) > 1:
                self._fail(job, InputError(f"the host has several agents; add --device and one of {self._names()}"))
            elif fitting:
                peer = max(fitting, key=self._heard.__getitem__)  # an agent that restarted is there twice for a while
                if fitting[peer].job is None and all(other.agent != peer for other in self._jobs.values()):
                    self._begin(job, peer, waited)
                elif int(waited) != int(waited + 0.1):
                    self._socket.send(Letter(Report(job.request.job, Progress("waiting for the agent"))), job.client)
            elif waited > self._agent_wait:
                remedy = f"choose from {self._names()}" if self._agents else "start one with `tkd-agent serve`"
                self._fail(job, InputError(f"the host has no agent{f' named {wanted!r}' if wanted else ''}; {remedy}"))

    def _begin(self, job: _Job, agent: bytes, waited: float) -> None:
        name, spec = job.request.job, less_spent(job.request.spec, waited)
        history, cost_model, *models = job.files
        _log.info("job %s goes to agent %r", name, self._agents[agent].name)
        self._socket.send(Letter(Assign(name, spec), [history, *models]), agent)
        job.agent, job.files = agent, ()
        job.trainer = Trainer(name, spec, cost_model, self._store, self._from_trainers.put)
        job.trainer.start()
        self._trainers = [job.trainer, *filter(Trainer.is_alive, self._trainers)]

    def _names(self) -> str:
        return ", ".join(sorted({hello.name for hello in self._agents.values()}))

    def _forget_the_silent(self) -> None:
        for peer in [peer for peer, at in self._heard.items() if self._socket.clock > at + protocol.SILENCE_SECONDS]:
            del self._heard[peer]
            self._agents.pop(peer, None)
            for job in [job for job in self._jobs.values() if peer in (job.agent, job.client)]:
                self._fail(job, TkdError("the agent fell silent; start it again, and the same command resumes"))

    def _fail(self, job: _Job, error: TkdError) -> None:
        self._socket.send(Letter(Failed(job.request.job, error.exit_code, str(error))), job.client)
        self._end(job)

    def _end(self, job: _Job) -> None:
        """An agent that still runs the job hears of this at its next hello."""
        _log.info("job %s has ended", job.request.job)
        del self._jobs[job.request.job]
        if job.trainer:
            job.trainer.stop.set()
