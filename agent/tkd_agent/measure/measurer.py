"""Builds programs and times them. A program that fails is a result, not an error."""

from __future__ import annotations

import math
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Callable, Dict, List, Optional, Sequence, Tuple, Union

from tkd_agent.engines.protocol import Compiler, FixedKernel, Task, TrialLibrary
from tkd_agent.hardware.board import is_throttled
from tkd_agent.measure.best import LEAST_SCALE, BestPrograms, Timeable
from tkd_agent.measure.cooling import cool_down
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.measure.worker import Builder, CallFailed, CallTimedOut, Worker
from tkd_core.errors import TkdError
from tkd_core.records.logs import Outcome, Record, make_record
from tkd_core.records.program import Program
from tkd_core.system.files import lack_of_room

Trial = Tuple[Task, Program]
Timed = Union[List[float], Outcome]  # the seconds of each sample, or how it failed
_Wanted = Sequence[Union[Trial, FixedKernel]]
_Ahead = Dict[Program, "Future[Dict[Timeable, Outcome]]"]

FINALISTS = 3  # programs of a task that stay built
_HOPELESS_AFTER = 32  # failures with no success
_STALLED = 2.0  # times a reference kernel's quickest, which is more than a machine drifts


class Measurer:
    """Turns trials into records, which it also gives to `best`.

    If it is `careful`, a task's new programs take turns with its fastest one, the reference kernel, and their costs
    are scaled by how that one did this time. So a task's records compare with each other as the machine drifts.
    Their weights then also come from as far away as `footprint` bytes of other weights push them.
    """

    def __init__(
        self,
        workers: WorkerPool,
        best: BestPrograms,
        footprint: int = 0,
        careful: bool = True,
        cooling: Callable[[float], None] = lambda celsius: None,
    ) -> None:
        self._workers, self._best, self._cooling = workers, best, cooling
        self._footprint, self._careful = footprint if careful else 0, careful
        self._libraries: Dict[Timeable, TrialLibrary] = {}  # of the finalists and the fixed kernels
        self._failures, self._last_failure = 0, ""
        self._build_seconds: List[float] = []
        self._ahead: _Ahead = {}
        self._background = ThreadPoolExecutor(2)  # the round that is timed next, and the one after it

    @property
    def mean_build_seconds(self) -> float:
        return statistics.fmean(self._build_seconds or [2 * self._workers.probe_seconds])

    def build_ahead(self, trials: Sequence[Trial], deadline: float = math.inf) -> None:
        """Starts to build some trials, which a later `measure` times. Earlier ones may be timed meanwhile."""
        building = self._background.submit(self._build_now, trials, deadline)
        self._ahead.update((program, building) for _, program in trials)

    def drop_ahead(self) -> None:
        """Waits for the builds of trials that will not be measured after all."""
        wait(self._ahead.values())
        self._ahead.clear()

    def measure(
        self,
        trials: Sequence[Trial],
        keep: Callable[[Record], None],
        deadline: float = math.inf,
        fixed_kernels: Sequence[FixedKernel] = (),
    ) -> None:
        """Gives `keep` each record as soon as it is made, so that an interruption loses few.

        `keep` is called while the machine is locked for timing. No build starts after `deadline`.
        """
        if full := lack_of_room(self._workers.folder, "agent"):
            raise TkdError(full)
        tasks = {task.key: task for task, _ in trials}
        references = self._winning_trials(list(tasks.values())) if self._careful else []
        ahead = {program: self._ahead.pop(program) for _, program in trials if program in self._ahead}
        unbuilt = self._build([*fixed_kernels, *references, *(t for t in trials if t[1] not in ahead)], deadline, ahead)
        with self._workers.runner() as runner:
            self._time_together(runner, [fixed.key for fixed in fixed_kernels])
            for task in tasks.values():
                self._workers.profiler.turn_to("cooling down")
                cool_down(self._workers.stop, deadline, self._cooling)
                self._workers.profiler.turn_to("timing")
                programs = [program for owner, program in trials if owner.key == task.key]
                for record in self._time_task(runner, task, programs, unbuilt):
                    keep(record)
        if not self._best.winners and self._failures >= _HOPELESS_AFTER:
            raise TkdError(f"all {self._failures} programs failed, the last with: {self._last_failure}")

    def compare(self, keys: Sequence[str]) -> Dict[str, float]:
        """Times some tasks' winners and some fixed kernels in turn, as far as they are built, and returns seconds."""
        with self._workers.runner() as runner:
            return self._time_together(runner, keys)

    def remeasure(self, tasks: Sequence[Task], fixed_kernels: Sequence[FixedKernel], deadline: float) -> None:
        """Times each task's few fastest programs again, so that one lucky timing picks no winner."""
        self._build([*fixed_kernels, *self._winning_trials(tasks)], deadline)
        with self._workers.runner() as runner:
            for task in tasks:
                built = [record for record in self._best.of(task.key) if record.program in self._libraries]
                if self._careful and len(built) > 1 and time.monotonic() < deadline:
                    timed = self._time(runner, [record.program for record in built], task.points, interleave=True)
                    # Both timings count, and the later one counts twice.
                    both = [_median(costs) ** 2 * self._best.latency(record) for record, costs in zip(built, timed)]
                    self._best.choose(built[both.index(min(both))])

    def _winning_trials(self, tasks: Sequence[Task]) -> List[Trial]:
        return [(task, winner.program) for task in tasks if (winner := self._best.winner(task.key))]

    def _build(self, wanted: _Wanted, deadline: float, ahead: Optional[_Ahead] = None) -> Dict[Timeable, Outcome]:
        """Builds into `_libraries`, and returns how the others failed. Those that had no time are in neither."""
        self._workers.profiler.turn_to("building")
        failed = self._build_now(wanted, deadline)
        for building in set((ahead or {}).values()):
            failed.update(building.result())
        self._workers.profiler.turn_to("timing")
        for name in failed:
            self._best.note_reading(name, math.inf)
        return failed

    def _build_now(self, wanted: _Wanted, deadline: float) -> Dict[Timeable, Outcome]:
        failed: Dict[Timeable, Outcome] = {}
        device = self._workers.device

        def build(builder: Builder, name: Timeable) -> None:
            if time.monotonic() >= deadline:
                return
            item = by_name[name]
            path, limit = self._workers.new_kernel_path(), self._workers.build_limit
            try:
                if isinstance(item, FixedKernel):
                    self._libraries[name] = builder.call(Compiler.build_fixed, item, device, path, timeout=limit)
                else:
                    self._libraries[name] = builder.call(Compiler.build, item[0], device, item[1], path, timeout=limit)
                self._build_seconds.append(builder.last_seconds)
            except CallFailed as failure:
                failed[name] = self._failed(failure, Outcome.BUILD_FAILED, Outcome.BUILD_TIMEOUT)

        by_name: Dict[Timeable, Union[Trial, FixedKernel]]
        by_name = {item.key if isinstance(item, FixedKernel) else item[1]: item for item in wanted}
        self._workers.share_out(build, [name for name in by_name if name not in self._libraries])
        return failed

    def _time_task(
        self, runner: Worker, task: Task, programs: List[Program], unbuilt: Dict[Timeable, Outcome]
    ) -> List[Record]:
        before = [record.program for record in self._best.of(task.key)]
        built = [program for program in programs if program in self._libraries]
        throttled = is_throttled()
        timed, scale = self._time_beside_reference(runner, task, built)
        throttled = throttled or is_throttled()

        results: Dict[Timeable, Timed] = dict(unbuilt)
        results.update(zip(built, timed))
        records = []
        for program in filter(results.__contains__, programs):
            result = results[program]
            if isinstance(result, Outcome):
                record = make_record(self._workers.device, task.computation, program, [], result)
            else:
                # Scaling must not take a program past the device's peak.
                own_scale = max(scale, min(task.operations / self._workers.peak.operations / _median(result), 1))
                costs = [own_scale * cost for cost in result]
                record = make_record(self._workers.device, task.computation, program, costs, Outcome.OK)
            records.append(record.as_throttled() if throttled else record)
            self._best.add(records[-1])

        finalists = [record.program for record in self._best.of(task.key)[:FINALISTS]]
        for program in {*before, *built}.difference(finalists):
            if program in self._libraries:
                self._discard(program)
        return records

    def _discard(self, program: Program) -> None:
        Path(self._libraries.pop(program).path).unlink()

    def _time_beside_reference(self, runner: Worker, task: Task, programs: List[Program]) -> Tuple[List[Timed], float]:
        """Returns the programs' real times, and the factor that makes them compare with the task's earlier records."""
        winner = self._best.winner(task.key)
        if not (self._careful and programs and winner and winner.program in self._libraries):
            return self._time(runner, programs, task.points, interleave=True), 1.0
        usual = self._best.quickest(winner.program) or math.inf
        timed = self._time(runner, [winner.program, *programs], task.points, interleave=True)
        if _STALLED * usual < _median(timed[0]) < math.inf:  # something else had the cores, and may be gone by now
            again = self._time(runner, [winner.program, *programs], task.points, interleave=True)
            timed = [min(both, key=_median) for both in zip(timed, again)]
        reference, *rivals = timed
        if isinstance(reference, Outcome):
            return rivals, 1.0
        # Without the limit, a reference that stalls would shrink its rivals' records, and the next one's again.
        return rivals, max(self._best.latency(winner) / _median(reference), LEAST_SCALE)

    def _time_together(self, runner: Worker, keys: Sequence[str]) -> Dict[str, float]:
        names: Dict[str, Timeable] = {key: best.program if (best := self._best.winner(key)) else key for key in keys}
        built = [key for key in names if names[key] in self._libraries]
        return dict(zip(built, map(_median, self._time(runner, [names[key] for key in built], 0, interleave=False))))

    def _time(self, runner: Worker, names: Sequence[Timeable], points: int, interleave: bool) -> List[Timed]:
        libraries = [self._libraries[name] for name in names]
        limit = self._workers.build_limit / (5 if interleave else 1) + len(libraries) * points / 2e7
        limit += self._workers.compiling_seconds(len(libraries))
        timed: List[Timed] = []
        try:
            if libraries:
                timed += runner.call(time_kernels, libraries, self._footprint, interleave, timeout=limit)
        except CallFailed as failure:
            if len(names) > 1:  # find the one at fault
                return [self._time(runner, [name], points, interleave)[0] for name in names]
            timed = [self._failed(failure, Outcome.RUN_FAILED, Outcome.RUN_TIMEOUT)]
        for name, costs in zip(names, timed):
            self._best.note_reading(name, _median(costs))
        return timed

    def _failed(self, failure: CallFailed, failed: Outcome, timed_out: Outcome) -> Outcome:
        self._failures += 1
        self._last_failure = str(failure)
        outcome = timed_out if isinstance(failure, CallTimedOut) else failed
        self._workers.profiler.fail(outcome.name.lower().replace("_", " "), str(failure))
        return outcome


def _median(timed: Timed) -> float:
    return math.inf if isinstance(timed, Outcome) else statistics.median(timed)
