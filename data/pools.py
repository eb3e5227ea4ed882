"""A pool is the programs that several searches of one task proposed, all timed again beside each other.

A search's own records carry the machine's drift, and it times a loser only once or twice. Programs that differ by a
few percent cannot be ranked from those.
"""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Dict, Hashable, List, NamedTuple, Optional, Sequence

import numpy as np
from tqdm import tqdm

from tkd_agent.engines.protocol import Extraction, Task, TrialLibrary
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.testbeds.machine import FOOTPRINT
from tkd_agent.measure.best import BestPrograms, Timeable
from tkd_agent.measure.measurer import Measurer
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.tiled import TiledSpace
from tkd_agent.search.tuner import ROUND_TRIALS, Tuner
from tkd_core.records.logs import LogWriter, Outcome, Record, make_record, read_logs
from tkd_core.records.program import Program

_MOST_SEARCHES = 10  # after which a task has too few good programs to fill its pool
_TOGETHER = 12  # programs that take turns
_CONTENDER = 1.1  # times the fastest; such a program is timed twice as often
_POLISHES = 20
_TASKS_AT_ONCE = 4


class PoolEffort(NamedTuple):
    """How large a pool is, and how carefully it is timed."""

    programs: int  # at least
    trials: int  # of one search
    passes: int  # of timing, each of which is about as exact as a search's trial


class _KeepingMeasurer(Measurer):
    """What it builds stays in `libraries`, for later searches and for the careful timing."""

    def __init__(self, workers: WorkerPool, best: BestPrograms, libraries: Dict[Timeable, TrialLibrary]) -> None:
        super().__init__(workers, best, FOOTPRINT)
        self._libraries = libraries

    def _discard(self, program: Program) -> None:
        pass


def _kernel(task: Task, record: Record) -> Hashable:
    """Two searches may reach one kernel by different steps."""
    space = space_of(task.computation, record.device, task.tiled)
    if not isinstance(space, TiledSpace):
        return record.identity
    tiling = space.read(record.program)
    return space.canonical_key(tiling) if tiling and space.write(tiling) == record.program.steps else record.identity


def collect(workers: WorkerPool, tasks: Sequence[Task], student: bytes, effort: PoolEffort, log: Path) -> None:
    """Appends the pools of those tasks that `log` does not have yet, so that a stopped run resumes."""
    done = {record.task for record in read_logs([log]).records} if log.exists() else set()
    wanted, writer = [task for task in tasks if task.key not in done], LogWriter()
    for start in tqdm(range(0, len(wanted), _TASKS_AT_ONCE), log.name, mininterval=10):
        writer.append(log, _measure(workers, wanted[start : start + _TASKS_AT_ONCE], student, effort))


def _measure(workers: WorkerPool, tasks: Sequence[Task], student: bytes, effort: PoolEffort) -> List[Record]:
    """The student and chance guide the searches in turn. A record has a cost for each pass."""
    size, trials, passes = effort
    libraries: Dict[Timeable, TrialLibrary] = {}
    found: Dict[Task, Dict[Hashable, Program]] = {task: {} for task in tasks}
    for seed, guide in zip(range(_MOST_SEARCHES), itertools.cycle([student, None])):
        wanting = {task.key: task for task in tasks if len(found[task]) < size}
        for record in _search(workers, list(wanting.values()), guide, trials, seed, libraries):
            if record.latency:
                found[wanting[record.task]].setdefault(_kernel(wanting[record.task], record), record.program)
    records = []
    for task in tasks:
        programs = list(found[task].values())
        timed = time_carefully(workers, [libraries[program] for program in programs], passes) if programs else []
        records += [make_record(workers.device, task.computation, *each, Outcome.OK) for each in zip(programs, timed)]
    for library in libraries.values():
        Path(library.path).unlink()
    return records


def _search(
    workers: WorkerPool,
    tasks: List[Task],
    student: Optional[bytes],
    trials: int,
    seed: int,
    libraries: Dict[Timeable, TrialLibrary],
) -> List[Record]:
    records: List[Record] = []
    extraction, link = Extraction(tasks, [], {}, 0, FOOTPRINT), StandaloneLink(student, records.extend)
    tuner = Tuner(workers, extraction, link, seed=seed)
    tuner.measurer = _KeepingMeasurer(workers, tuner.best, libraries)
    while waiting := [state for state in tuner.states.values() if state.trials < trials and not state.exhausted]:
        tuner.play([(state, ROUND_TRIALS) for state in waiting])
    return records


def time_carefully(workers: WorkerPool, libraries: Sequence[TrialLibrary], passes: int) -> List[List[float]]:
    """Gives each kernel's seconds in each pass. A pass times the kernels in small groups, which it draws anew."""
    rng, groups, readings = np.random.default_rng(0), [], []
    timed = np.arange(len(libraries))
    with workers.runner() as runner:
        for number in range(1, 2 * passes + 1):
            for group in np.array_split(rng.permutation(timed), math.ceil(len(timed) / _TOGETHER)):
                costs = runner.call(time_kernels, [libraries[n] for n in group], FOOTPRINT, False, timeout=300)
                groups.append(group)
                readings.append(_without_drift(np.log(costs)))
            if number == passes:
                seconds = np.array(list(map(np.median, _levelled(groups, readings))))
                timed = timed[seconds <= _CONTENDER * seconds.min()]
    return _levelled(groups, readings)


def _without_drift(costs: np.ndarray) -> np.ndarray:
    """Takes one group's logarithms as [kernel, turn], and gives each kernel's at the group's usual pace."""
    drift = np.median(costs - np.median(costs, axis=1, keepdims=True), axis=0)
    return np.median(costs - drift, axis=1)


def _levelled(groups: List[np.ndarray], readings: List[np.ndarray]) -> List[List[float]]:
    """The machine's pace during each group is divided out, by Tukey's median polish."""
    kernels, logs = np.concatenate(groups), np.concatenate(readings)
    owners = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    paces = np.zeros(len(groups))
    for _ in range(_POLISHES):
        usual = _medians(logs - paces[owners], kernels)
        paces = _medians(logs - usual[kernels], owners)
    seconds = np.exp(logs - paces[owners] + np.median(paces))
    return [seconds[kernels == kernel].tolist() for kernel in np.unique(kernels)]


def _medians(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.array([np.median(values[classes == each]) for each in np.unique(classes)])
