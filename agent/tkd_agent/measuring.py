"""Builds programs and times them. A program that fails is a result, not an error."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Optional, Sequence, Tuple, Union

from tkd_agent.engines import Engine, Kernel, Task
from tkd_agent.workers.worker import CallFailed, CallTimedOut, Worker
from tkd_agent.workers.workshop import Workshop
from tkd_core.errors import TkdError
from tkd_core.records import Outcome, Record, make_record

Trial = Tuple[Task, str]  # a task and one of its programs

_HOPELESS_AFTER = 32  # failures with no success


class Measurer:
    def __init__(self, workshop: Workshop, history: Iterable[Record] = ()) -> None:
        self._workshop = workshop
        self._best: Dict[str, float] = {}
        self._failures = 0
        self._last_failure = ""
        self._build_seconds: List[float] = []
        for record in history:
            self._note(record)
        # Time limits follow the machine: a board builds ten times slower than a server.
        self._build_limit = max(15.0, 100 * workshop.probe_seconds)

    @property
    def mean_build_seconds(self) -> float:
        return sum(self._build_seconds) / len(self._build_seconds) if self._build_seconds else 0.0

    def measure(self, trials: Sequence[Trial], deadline: float = math.inf) -> Iterator[Record]:
        """Yields each record as it is measured. No build starts after `deadline`."""
        built = self._workshop.share_out(lambda builder, trial: self._build(builder, trial, deadline), trials)
        with self._workshop.runner() as runner:
            for (task, program), kernel in zip(trials, built):
                if kernel is None:
                    continue
                costs, outcome = self._time(runner, task, kernel) if isinstance(kernel, Kernel) else ([], kernel)
                record = make_record(self._workshop.device, task.computation, program, costs, outcome)
                self._note(record)
                yield record
        if not self._best and self._failures >= _HOPELESS_AFTER:
            raise TkdError(f"all {self._failures} programs failed, the last with: {self._last_failure}")

    def _build(self, builder: Worker, trial: Trial, deadline: float) -> Union[Kernel, Outcome, None]:
        start = time.monotonic()
        if start > deadline:
            return None
        task, program = trial
        try:
            device, path = self._workshop.device, self._workshop.new_kernel_path()
            kernel = builder.call(Engine.build, task, device, program, path, timeout=self._build_limit)
        except CallFailed as failure:
            return self._failed(failure, Outcome.BUILD_FAILED, Outcome.BUILD_TIMEOUT)
        self._build_seconds.append(time.monotonic() - start)
        return kernel

    def _time(self, runner: Worker, task: Task, kernel: Kernel) -> Tuple[List[float], Outcome]:
        best: Optional[float] = self._best.get(task.key)
        limit = self._build_limit / 5 + (20 * best if best else task.points / 2e7)
        try:
            return runner.call(Engine.time_kernel, kernel, best, timeout=limit), Outcome.OK
        except CallFailed as failure:
            return [], self._failed(failure, Outcome.RUN_FAILED, Outcome.RUN_TIMEOUT)
        finally:
            Path(kernel.path).unlink()

    def _failed(self, failure: CallFailed, failed: Outcome, timed_out: Outcome) -> Outcome:
        self._failures += 1
        self._last_failure = str(failure)
        return timed_out if isinstance(failure, CallTimedOut) else failed

    def _note(self, record: Record) -> None:
        if record.latency:
            self._best[record.task] = min(record.latency, self._best.get(record.task, math.inf))
