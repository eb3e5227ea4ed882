"""Builds programs and times them. A program that fails is a result, not an error."""

from __future__ import annotations

import math
import statistics
import time
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple, Union

from tkd_agent.engines.protocol import Compiler, FixedKernel, Task, TrialLibrary
from tkd_agent.hardware.board import is_throttled
from tkd_agent.measure.cooling import cool_down
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.measure.worker import CallFailed, CallTimedOut, Worker
from tkd_core.errors import TkdError
from tkd_core.records.logs import Outcome, Record, make_record
from tkd_core.system.files import lack_of_room

Trial = Tuple[Task, str]  # a task and one of its programs
Timed = Union[List[float], Outcome]

FINALISTS = 3
_HOPELESS_AFTER = 32  # failures with no success


class Measurer:
    """A task's new programs race its fastest one, and their costs are scaled by how that one did this time.

    So a task's records compare with each other, however the machine's speed drifts. That, and weights that come from
    as far away as `footprint` bytes of others push them, are what `careful` means.
    """

    def __init__(
        self,
        workers: WorkerPool,
        history: Iterable[Record] = (),
        footprint: int = 0,
        careful: bool = True,
        cooling: Callable[[float], None] = lambda celsius: None,
    ) -> None:
        self._cooling = cooling
        self._workers, self._footprint, self._careful = workers, footprint * careful, careful
        self._finalists: Dict[str, List[Record]] = {}
        self._kernels: Dict[str, TrialLibrary] = {}  # of the finalists by program, and of the fixed kernels by key
        self._quickest: Dict[str, float] = {}  # the same, as really timed when the machine was at its best
        self._failures, self._last_failure = 0, ""
        self._build_seconds: List[float] = []
        for record in history:
            self.note(record)

    @property
    def mean_build_seconds(self) -> float:
        return statistics.fmean(self._build_seconds or [2 * self._workers.probe_seconds])

    def winner(self, task: str) -> Optional[Record]:
        return next(iter(self._finalists.get(task, [])), None)

    def seconds(self, key: str) -> Optional[float]:
        """Of a task's winner or a fixed kernel, at the machine's quickest. Infinite for a fixed kernel that failed."""
        winner = self.winner(key)
        return self._quickest.get(winner.program, winner.latency) if winner else self._quickest.get(key)

    def measure(
        self, trials: Sequence[Trial], deadline: float = math.inf, fixed_kernels: Sequence[FixedKernel] = ()
    ) -> Iterator[Record]:
        """Yields each task's records as it is measured. No build starts after `deadline`."""
        if full := lack_of_room(self._workers.folder, "agent"):
            raise TkdError(full)
        tasks = {task.key: task for task, _ in trials}
        winners = [(tasks[key], w.program) for key in tasks if self._careful and (w := self.winner(key))]
        unbuilt = self._build([*fixed_kernels, *winners, *trials], deadline)
        self._quickest.update((fixed.key, math.inf) for fixed in fixed_kernels if fixed.key in unbuilt)
        with self._workers.runner() as runner:
            self._time_together(runner, [fixed.key for fixed in fixed_kernels])
            for task in tasks.values():
                self._workers.profiler.turn_to("cooling down")
                cool_down(self._workers.stop, deadline, self._cooling)
                self._workers.profiler.turn_to("timing")
                programs = [program for owner, program in trials if owner.key == task.key]
                yield from self._time_task(runner, task, programs, unbuilt)
        if not self._finalists and self._failures >= _HOPELESS_AFTER:
            raise TkdError(f"all {self._failures} programs failed, the last with: {self._last_failure}")

    def compare(self, keys: Sequence[str]) -> Dict[str, float]:
        """Seconds of some tasks' winners and some fixed kernels, in turn, as far as they are built."""
        with self._workers.runner() as runner:
            return self._time_together(runner, keys)

    def remeasure(self, tasks: Sequence[Task], fixed_kernels: Sequence[FixedKernel], deadline: float) -> None:
        """Time each task's few fastest programs again, so that one lucky race picks no winner."""
        winners = [(task, winner.program) for task in tasks if (winner := self.winner(task.key))]
        self._build([*fixed_kernels, *winners], deadline)
        with self._workers.runner() as runner:
            for task in tasks:
                built = [record for record in self._finalists.get(task.key, []) if record.program in self._kernels]
                if self._careful and len(built) > 1 and time.monotonic() < deadline:
                    timed = self._time(runner, [record.program for record in built], task.points, interleave=True)
                    # Both races count.
                    both = [_median(costs) ** 2 * (record.latency or 0) for record, costs in zip(built, timed)]
                    self._finalists[task.key] = [built[both.index(min(both))]]

    def _build(self, wanted: Sequence[Union[Trial, FixedKernel]], deadline: float) -> Dict[str, Outcome]:
        """Into `_kernels`. Returns how the others failed; those that had no time are in neither."""
        failed: Dict[str, Outcome] = {}
        device = self._workers.device

        def build(builder: Worker, name: str) -> None:
            start, item = time.monotonic(), by_name[name]
            if start >= deadline:
                return
            path, limit = self._workers.new_kernel_path(), self._workers.build_limit
            try:
                if isinstance(item, FixedKernel):
                    self._kernels[name] = builder.call(Compiler.build_fixed, item, device, path, timeout=limit)
                else:
                    self._kernels[name] = builder.call(Compiler.build, item[0], device, item[1], path, timeout=limit)
                self._build_seconds.append(time.monotonic() - start)
            except CallFailed as failure:
                failed[name] = self._failed(failure, Outcome.BUILD_FAILED, Outcome.BUILD_TIMEOUT)

        by_name = {item.key if isinstance(item, FixedKernel) else item[1]: item for item in wanted}
        self._workers.profiler.turn_to("building")
        self._workers.share_out(build, [name for name in by_name if name not in self._kernels])
        self._workers.profiler.turn_to("timing")
        return failed

    def _time_task(
        self, runner: Worker, task: Task, programs: List[str], unbuilt: Dict[str, Outcome]
    ) -> Iterator[Record]:
        winner, before = self.winner(task.key), [record.program for record in self._finalists.get(task.key, [])]
        field = [program for program in programs if program in self._kernels]
        reference = [winner.program] if winner and self._careful and field and winner.program in self._kernels else []
        throttled = is_throttled()
        timed = self._time(runner, reference + field, task.points, interleave=True)
        throttled = throttled or is_throttled()
        scale = 1.0
        if reference and winner and winner.latency and (again := _median(timed[0])) < math.inf:
            scale = winner.latency / again
        results = {**unbuilt, **dict(zip(field, timed[len(reference) :]))}
        for program in filter(results.__contains__, programs):
            result = results[program]
            costs, outcome = ([], result) if isinstance(result, Outcome) else ([scale * c for c in result], Outcome.OK)
            record = make_record(self._workers.device, task.computation, program, costs, outcome)
            record = record.as_throttled() if throttled else record
            self.note(record)
            yield record
        for program in {*before, *field} - {record.program for record in self._finalists.get(task.key, [])}:
            if program in self._kernels:
                Path(self._kernels.pop(program).path).unlink()

    def _time_together(self, runner: Worker, keys: Sequence[str]) -> Dict[str, float]:
        names = {key: winner.program if (winner := self.winner(key)) else key for key in keys}
        built = [key for key in names if names[key] in self._kernels]
        return dict(zip(built, map(_median, self._time(runner, [names[key] for key in built], 0, interleave=False))))

    def _time(self, runner: Worker, names: List[str], points: int, interleave: bool) -> List[Timed]:
        kernels = [self._kernels[name] for name in names]
        limit = self._workers.build_limit / (5 if interleave else 1) + len(kernels) * points / 2e7
        limit += self._workers.compiling_seconds(len(kernels))
        timed: List[Timed] = []
        try:
            if kernels:
                timed += runner.call(time_kernels, kernels, self._footprint, interleave, timeout=limit)
        except CallFailed as failure:
            if len(names) > 1:  # find the one at fault
                return [self._time(runner, [name], points, interleave)[0] for name in names]
            timed = [self._failed(failure, Outcome.RUN_FAILED, Outcome.RUN_TIMEOUT)]
        for name, costs in zip(names, timed):
            self._quickest[name] = min(self._quickest.get(name, math.inf), _median(costs))
        return timed

    def _failed(self, failure: CallFailed, failed: Outcome, timed_out: Outcome) -> Outcome:
        self._failures += 1
        self._last_failure = str(failure)
        outcome = timed_out if isinstance(failure, CallTimedOut) else failed
        self._workers.profiler.fail(outcome.name.lower().replace("_", " "), failure.cause)
        return outcome

    def note(self, record: Record) -> None:
        if record.latency:
            rivals = [*self._finalists.get(record.task, []), record]
            self._finalists[record.task] = sorted(rivals, key=lambda rival: rival.latency or 0)[:FINALISTS]


def _median(timed: Timed) -> float:
    return math.inf if isinstance(timed, Outcome) else statistics.median(timed)
