"""The tuning loop: choose tasks, search with the newest student, measure the few best, report."""

from __future__ import annotations

import math
import time
from typing import Callable, Iterable, List, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.engines import Engine, Proposal, Task
from tkd_agent.link import Link, StudentFiles, report_all
from tkd_agent.measuring import Measurer, Trial
from tkd_agent.task_state import TaskState
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_agent.workers.workshop import Workshop
from tkd_core.jobs import Progress
from tkd_core.records import Record

Priority = Callable[[TaskState], float]

FIRST_TRIALS, ROUND_TRIALS = 3, 8  # of one task in one round
_SEARCH_SECONDS = 120  # Ansor samples for ever if it finds no valid program


def by_latency(state: TaskState) -> float:
    """Trials go to each task in proportion to its part of the network's latency."""
    return state.seconds / max(state.trials, 1)


def evenly(state: TaskState) -> float:
    return -state.trials


class Search:
    def __init__(
        self, workshop: Workshop, tasks: Sequence[Task], link: Link, history: Iterable[Record] = (), seed: int = 0
    ) -> None:
        self._workshop = workshop
        self._link = link
        self._states = {task.key: TaskState(task) for task in tasks}
        ours = [r for r in history if r.task in self._states and r.device.target == workshop.device.target]
        for record in ours:
            self._states[record.task].add(record)
        self._rng = np.random.default_rng([seed, len(ours)])  # a resumed run must not draw the same programs
        self.measurer = Measurer(workshop, ours)
        self.students = StudentFiles(link, workshop.folder)

    @property
    def trials(self) -> int:
        return sum(state.trials for state in self._states.values())

    @property
    def winners(self) -> List[Record]:
        return [state.winner for state in self._states.values() if state.winner]

    @property
    def latency_ms(self) -> Optional[float]:
        seconds = sum(state.seconds for state in self._states.values())
        return seconds * 1e3 if seconds < math.inf else None

    def run(
        self,
        trials: Optional[int],
        end: float = math.inf,
        closing_seconds: Callable[[], float] = lambda: 0.0,
        priority: Priority = by_latency,
    ) -> None:
        """Until there are `trials` in all, all tasks are done, or it is time to close by the monotonic `end`."""

        def deadline() -> float:
            return end - closing_seconds()

        began, first = time.monotonic(), self.trials
        while time.monotonic() < deadline():
            plan = self._plan(math.inf if trials is None else trials - self.trials, priority)
            if not plan:
                return
            left = deadline() - time.monotonic()
            if trials is not None and self.trials > first:
                left = min(left, (time.monotonic() - began) / (self.trials - first) * (trials - self.trials))
            left += closing_seconds()
            self._link.progress(Progress("tuning", self.trials, left if left < math.inf else None, self.latency_ms))

            for record in report_all(self._link, self.measurer.measure(self._propose(plan), deadline())):
                self._states[record.task].add(record)

    def _plan(self, trials_left: float, priority: Priority) -> List[Tuple[TaskState, int]]:
        """The tasks of the next round, and the trials of each. Every task gets a first, short turn."""
        waiting = [state for state in self._states.values() if not state.finished]
        untried = [state for state in waiting if not state.trials]
        if untried:
            count = (
                int(min(FIRST_TRIALS, max(trials_left // len(untried), 1))) if trials_left < math.inf else FIRST_TRIALS
            )
            turn = sorted(untried, key=lambda state: -state.task.weight * state.task.points)[
                : 3 * self._workshop.builders
            ]
        else:
            turn = sorted(waiting, key=priority, reverse=True)[: self._workshop.builders]
            count = ROUND_TRIALS
        plan = []
        for state in turn:
            if trials_left > 0:
                plan.append((state, int(min(count, trials_left))))
                trials_left -= count
        return plan

    def _propose(self, plan: List[Tuple[TaskState, int]]) -> List[Trial]:
        student, device = self.students.newest(), self._workshop.device

        def search(builder: Worker, item: Tuple[TaskState, int]) -> Proposal:
            state, seed = item
            try:
                return builder.call(
                    Engine.search, state.task, device, student, state.parents, seed, timeout=_SEARCH_SECONDS
                )
            except CallFailed as failure:
                self._link.progress(
                    Progress("tuning", self.trials, notice=f"no search for {state.task.name}: {failure}")
                )
                return Proposal([], [])

        proposals = self._workshop.share_out(search, [(state, int(self._rng.integers(1 << 30))) for state, _ in plan])
        return [
            (state.task, program)
            for (state, count), proposal in zip(plan, proposals)
            for program in state.choose(proposal, count, self._rng)
        ]
