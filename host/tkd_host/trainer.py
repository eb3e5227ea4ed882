"""Trains one job's students in a thread of its own, so that the host's socket never waits for torch."""

from __future__ import annotations

import logging
import math
import threading
import time
from typing import TYPE_CHECKING, Callable, Optional, Tuple

from tkd_core import lock
from tkd_core.bundle import SHIPPED_STUDENTS
from tkd_core.device import Device
from tkd_core.errors import Interrupted, TkdError, gist
from tkd_core.files import read_file
from tkd_core.jobs import AnyJob, Progress, TuneJob
from tkd_core.protocol import Failed, Letter, Report, Student
from tkd_core.records import decode_records
from tkd_host.store import Store

if TYPE_CHECKING:
    from tkd_host.learning.course import Course

TIME_SHARE = 0.1  # of a job's time: the agent may be on this machine, and cannot time while the host trains
_TUNING_RECORDS, _ADAPTING_RECORDS = 4000, 40_000  # the newest, that a student learns from
_TOO_FEW = "there are too few measurements yet to judge a new one by"

_log = logging.getLogger(__name__)


class Trainer(threading.Thread):
    """The host sets `device`, `pool`, `batches` and `wants` as the agent's messages come."""

    def __init__(self, job: str, spec: AnyJob, cost_model: bytes, store: Store, post: Callable[[Letter], None]) -> None:
        super().__init__(name=f"trainer of {job}")
        self.device: Optional[Device] = None
        self.pool = b""
        self.batches = self.wants = 0
        self.stop = threading.Event()
        self._job, self._spec, self._cost_model, self._store, self._post = job, spec, cost_model, store, post
        self._sent: Optional[Tuple[int, bytes]] = None  # the Want that the last student answered, and its bundle
        self._began = time.monotonic()
        self._spent = self._last_cost = 0.0

    def run(self) -> None:
        try:
            if isinstance(self._spec, TuneJob) and not self._cost_model:
                self._start_without_torch()
            with lock.working(self.stop):
                import torch

                from tkd_host.learning.course import Course
                from tkd_host.learning.storage import load_model

                torch.set_num_threads(1)  # the agent's builders have the other cores
                torch.optim.AdamW([torch.zeros(1)])  # the first takes seconds to import, which is not an update's cost
                name = "the --model file" if isinstance(self._spec, TuneJob) else "the --teacher file"
                given = load_model(self._cost_model, name) if self._cost_model else None
            self._wait_until(lambda: self.device is not None)
            assert self.device
            self._teach(Course(self._spec, given, self.device.kind), self.device)
        except Interrupted:
            pass
        except TkdError as error:
            self._post(Letter(Failed(self._job, error.exit_code, str(error))))
        except Exception as error:  # the host outlives any job
            _log.exception("training for job %s failed", self._job)
            self._post(Letter(Failed(self._job, TkdError.exit_code, f"the host failed: {gist(error)}")))

    def _start_without_torch(self) -> None:
        """Importing torch takes seconds of a core, which a job that needs no new student should not wait for."""
        self._wait_until(lambda: self.device is not None)
        assert self.device
        self._sent = 0, read_file(SHIPPED_STUDENTS[self.device.kind])
        self._post(Letter(Student(self._job, 0), [self._sent[1]]))
        self._wait_until(lambda: self.wants > 0 or (self.batches > 0 and self._has_time()))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.stop.wait(0.05):
                raise Interrupted

    def _teach(self, course: Course, device: Device) -> None:
        learned, sent = -1, self._sent  # the store may hold records from before the job's first batch
        while not self.stop.wait(0.05):
            wants, batches = self.wants, self.batches
            if sent and learned < batches and (wants > sent[0] or self._has_time()):
                self._learn(course, device)
                learned = batches
            answer = (wants if sent else 0), course.bundle
            if answer != sent:
                self._post(Letter(Student(self._job, answer[0]), [course.bundle]))
                sent = answer

    def _has_time(self) -> bool:
        """Only a tuning job is taught unasked."""
        allowed = TIME_SHARE * (time.monotonic() - self._began)
        wanted = isinstance(self._spec, TuneJob) and "updates" not in self._spec.without
        return wanted and self._spent + self._last_cost <= allowed

    def _learn(self, course: Course, device: Device) -> None:
        # A job that waits for its student gets a whole one.
        tuning = isinstance(self._spec, TuneJob)
        allowance = TIME_SHARE * self._spec.seconds - self._spent if tuning and self._spec.seconds else math.inf
        with lock.working(self.stop):
            start = time.monotonic()

            def proceed(_: float) -> bool:
                if self.stop.is_set():
                    raise Interrupted
                return time.monotonic() - start < allowance

            try:
                if self.pool:
                    pool, self.pool = decode_records(self.pool), b""
                    course.study(pool, proceed)
                records = self._store.newest(device, _TUNING_RECORDS if tuning else _ADAPTING_RECORDS)
                won = course.learn(records, proceed)
                if not tuning and records and not won:
                    self._notify("the new one did not beat it on held-back measurements" if won is False else _TOO_FEW)
            except Interrupted:
                raise
            except TkdError as error:
                self._notify(str(error))
        self._last_cost = time.monotonic() - start
        self._spent += self._last_cost

    def _notify(self, why: str) -> None:
        self._post(Letter(Report(self._job, Progress("", notice=f"the last student is kept: {why}"))))
