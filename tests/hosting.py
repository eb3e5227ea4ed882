"""A real host on a real socket, in a thread, and boards that a test plays message by message."""

import threading
import uuid
from contextlib import ExitStack, contextmanager

from tkd_core.hardware.board import Board
from tkd_core.jobs.specs import TuneJob, TuneResult
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection
from tkd_core.records.logs import encode_records
from tkd_host.serving.server import Host

JOB = TuneJob(names=("model",), seconds=60, without=("updates",))
RESULT = TuneResult(1.0, 2.0, 3.0, "CPU", 0.0, 4, 5.0, 6, 6, "ansor", "llvm", 2, 3, {})


@contextmanager
def running(service, *arguments):
    stop = threading.Event()
    thread = threading.Thread(target=service.run, args=[stop, *arguments])
    thread.start()
    try:
        yield service
    finally:
        stop.set()
        thread.join()


class Site(ExitStack):
    """It closes what a test has opened."""

    def __init__(self, state):
        super().__init__()
        self.state, self.address, self._host = state, "tcp://127.0.0.1:*", self.enter_context(ExitStack())

    def start(self):
        """Or again, at the same address."""
        self.stop()
        self.address = self._host.enter_context(running(Host(self.address, self.state, agent_wait=0.3))).address
        return self

    def stop(self):
        self._host.close()

    def connect(self, key=None, persist=False):
        connection = Connection(self.address, key, persist=persist)
        self.callback(connection.close)
        return connection

    def board(self, name, key=None, **description):
        board = PlayedBoard(self.connect(key, persist=True), name, Board(**{"model": "m", "cores": 2, **description}))
        board.hello()
        return board


class PlayedBoard:
    def __init__(self, host, name, description):
        self.host, self.name, self.description = host, name, description

    def hello(self, **fields):
        return self.host.ask(m.Hello(board=self.name, agent="a", description=self.description, **fields), m.Orders)

    def send(self, kind, job, reply=m.Ok, **fields):
        return self.host.ask(kind(board=self.name, job=job, **fields), reply)

    def take(self, job, token=None):
        return self.send(m.Take, job, m.Assignment, token=token or uuid.uuid4().hex)

    def batch(self, job, records, token=None, **fields):
        batch = m.Batch(board=self.name, job=job, token=token or uuid.uuid4().hex, **fields)
        return self.host.ask(batch, m.Stored, encode_records(records))

    def finish(self, job, content, outcome=m.JobResult(RESULT), tasks=()):  # noqa: B008
        file, chunks = frames.split(content)
        finish = m.Finish(board=self.name, job=job, outcome=outcome, file=file, tasks=list(tasks))
        self.host.ask_with_files(finish, m.Ok, chunks)
