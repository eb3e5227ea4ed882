"""One job's search, replayed over pools. A trial reads one of a program's real timings, and builds nothing."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Dict, List, Protocol, Sequence

import numpy as np

from pool_space import PoolSpace
from tkd_agent.engines.protocol import Proposal, SearchRequest
from tkd_agent.measure.measurer import FINALISTS
from tkd_agent.search.database import ScheduleDatabase
from tkd_agent.search.task_state import TaskState
from tkd_agent.search.tuner import FIRST_TRIALS, ROUND_TRIALS
from tkd_core.jobs.specs import Techniques
from tkd_core.records.logs import Outcome, Record, make_record

_PARENTS = 8


class Guide(Protocol):
    """What scores the programs of one replayed job."""

    def propose(self, space: PoolSpace, request: SearchRequest) -> Proposal:
        """Does one round of one task's search."""

    def learn(self, records: Sequence[Record]) -> None:
        """Is given all the job's measurements so far, before each round."""


class _Task:
    """Its search knows a program by its place in the pool, and the guide learns from the real record."""

    def __init__(self, space: PoolSpace, database: ScheduleDatabase) -> None:
        self.space, self.state, self._sources = space, TaskState(space.task), database.sources(space.task)
        self._readings: Dict[int, Record] = {}  # by place
        self.records: List[Record] = []
        self.distances: List[float] = []  # after each trial

    def _fastest(self, count: int) -> List[int]:
        return sorted(self._readings, key=lambda place: self._readings[place].latency or math.inf)[:count]

    def play(self, count: int, guide: Guide, rng: np.random.Generator) -> None:
        space, parents = self.space, [self._readings[place] for place in self._fastest(_PARENTS)]
        request = self.state.request(count, parents, self._sources, Techniques(), rng)
        proposal = guide.propose(space, request)
        for program in self.state.choose(proposal, count, rng):
            place = program.steps[0][0]
            seconds = float(rng.choice(space.readings[place]))
            self._readings[place] = make_record(space.device, None, program, [seconds], Outcome.OK)
            self.records.append(replace(space.records[place], latency=seconds))
            self.state.add(self._readings[place])
            # A job times its finalists again, so it ships the truly fastest of them.
            self.distances.append(math.log(space.latencies[self._fastest(FINALISTS)].min() / space.latencies.min()))


def replay(spaces: Sequence[PoolSpace], schedules: List[Record], guide: Guide, trials: int, seed: int) -> np.ndarray:
    """Gives [task, trial] logarithms of the latency that a job would ship, over that of the pool's best.

    Every task gets every round, and starts from the `schedules` of other tasks.
    """
    np.random.seed(seed)  # for the scores of chance
    rng, database = np.random.default_rng(seed), ScheduleDatabase(spaces[0].device, shipped=schedules)
    tasks = [_Task(space, database) for space in spaces]
    while waiting := [task for task in tasks if task.state.trials < trials and not task.state.exhausted]:
        guide.learn([record for task in tasks for record in task.records])
        for task in waiting:
            task.play(ROUND_TRIALS if task.state.trials else FIRST_TRIALS, guide, rng)
    return np.array([(task.distances + task.distances[-1:] * trials)[:trials] for task in tasks])
