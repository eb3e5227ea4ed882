"""Trains one job's students in a thread of its own, so that the host's socket never waits for torch."""

from __future__ import annotations

import logging
import math
import threading
import time
from typing import TYPE_CHECKING, Callable, Optional

from tkd_core import lock
from tkd_core.device import Device
from tkd_core.errors import Interrupted, TkdError, gist
from tkd_core.jobs import AnyJob, Progress, TuneJob
from tkd_core.protocol import Failed, Letter, Report, Student
from tkd_host.store import Store

if TYPE_CHECKING:
    from tkd_host.learning.course import Course

TIME_SHARE = 0.1  # of a job's time: the agent may be on this machine, and cannot time while the host trains
_MOST_RECORDS = 4000

_log = logging.getLogger(__name__)


class Trainer(threading.Thread):
    """The host sets `device`, `batches` and `wants` as the agent's messages come."""

    def __init__(self, job: str, spec: AnyJob, cost_model: bytes, store: Store, post: Callable[[Letter], None]) -> None:
        super().__init__(name=f"trainer of {job}")
        self.device: Optional[Device] = None
        self.batches = self.wants = 0
        self.stop = threading.Event()
        self._job, self._spec, self._cost_model, self._store, self._post = job, spec, cost_model, store, post
        self._began = time.monotonic()
        self._spent = self._last_cost = 0.0

    def run(self) -> None:
        try:
            with lock.working(self.stop):
                import torch

                from tkd_host.learning.course import Course

                torch.set_num_threads(1)  # the agent's builders have the other cores
                course = Course(self._spec, self._cost_model)
            self._teach(course)
        except Interrupted:
            pass
        except TkdError as error:
            self._post(Letter(Failed(self._job, error.exit_code, str(error))))
        except Exception as error:  # the host outlives any job
            _log.exception("training for job %s failed", self._job)
            self._post(Letter(Failed(self._job, TkdError.exit_code, f"the host failed: {gist(error)}")))

    def _teach(self, course: Course) -> None:
        learned, sent = -1, None  # the store may hold records from before the job's first batch
        while not self.stop.wait(0.05):
            device, wants, batches = self.device, self.wants, self.batches
            if device is None:
                continue
            course.teacher.info.require_kind(device.kind)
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
        return isinstance(self._spec, TuneJob) and self._spent + self._last_cost <= allowed

    def _learn(self, course: Course, device: Device) -> None:
        # A job that waits for its student gets a whole one.
        bounded = isinstance(self._spec, TuneJob) and self._spec.seconds
        allowance = TIME_SHARE * bounded - self._spent if bounded else math.inf
        with lock.working(self.stop):
            start = time.monotonic()

            def proceed() -> bool:
                if self.stop.is_set():
                    raise Interrupted
                return time.monotonic() - start < allowance

            try:
                course.learn(self._store.newest(device, _MOST_RECORDS), proceed)
            except Interrupted:
                raise
            except TkdError as error:
                self._post(Letter(Report(self._job, Progress("", notice=f"the last student is kept: {error}"))))
        self._last_cost = time.monotonic() - start
        self._spent += self._last_cost
