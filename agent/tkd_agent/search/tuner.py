"""The tuning loop: choose tasks, search with the newest student, measure the few best, report."""

from __future__ import annotations

import itertools
import math
import time
from typing import Callable, Collection, List, Optional, Sequence, Set, Tuple

import numpy as np
from msgspec.structs import replace

from tkd_agent.engines.protocol import Algorithm, Compiler, Decision, Extraction, Proposal, SearchRequest
from tkd_agent.jobs.link import Link, StudentFiles, Team, WarmStart, reported_batch
from tkd_agent.jobs.parts import list_parts
from tkd_agent.measure.best import BestPrograms
from tkd_agent.measure.measurer import Measurer, Trial
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.worker import Builder, CallFailed
from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_agent.search.sharing import share_of
from tkd_agent.search.spaces import space_of
from tkd_agent.search.task_scheduler import TaskScheduler, kernels_of
from tkd_agent.search.task_state import TaskState
from tkd_core.errors import Interrupted
from tkd_core.jobs.profile import Part
from tkd_core.jobs.specs import Progress, Techniques
from tkd_core.records.logs import Record, by_task, read_logs

Allocation = List[Tuple[TaskState, int]]  # the tasks of a round, and the trials of each

FIRST_TRIALS, ROUND_TRIALS = 3, 7  # of one task in one round
_MOST_TASKS = 40  # in one round, whose records are lost if the job is stopped before they are timed
_REST_SECONDS = 0.3
_ALL_TECHNIQUES = Techniques()


def _direct_only(extraction: Extraction) -> Extraction:
    groups = {name: algorithms[:1] for name, algorithms in extraction.groups.items()}
    keys = {key for (direct,) in groups.values() for key in direct.tasks}
    return replace(extraction, tasks=[task for task in extraction.tasks if task.key in keys], groups=groups)


class Tuner:
    """Searches the tasks of one network in rounds, and then decides on an algorithm and a program for each layer.

    `history` holds the records of this job's earlier runs.
    """

    def __init__(
        self,
        workers: WorkerPool,
        extraction: Extraction,
        link: Link,
        history: Sequence[Record] = (),
        seed: int = 0,
        techniques: Techniques = _ALL_TECHNIQUES,
    ) -> None:
        extraction = extraction if techniques.algorithms else _direct_only(extraction)
        self._workers, self._extraction, self._link, self._techniques = workers, extraction, link, techniques
        self._profiler = workers.profiler
        self.states = {task.key: TaskState(task) for task in extraction.tasks}
        self.untuned_seconds = 0.0  # of the kernels that leave nothing to decide, once the job has timed them
        self._fixed_kernels = {fixed.key: fixed for fixed in extraction.fixed_kernels}

        warm_start, shipped = WarmStart(), []
        if techniques.warm_start:
            warm_start = link.warm_start(list(self.states))
            shipped = (
                read_logs([SHIPPED_SCHEDULES[workers.device.kind]]).records if techniques.shipped_schedules else []
            )
        self._database = ScheduleDatabase(workers.device, [*warm_start.records, *history], shipped)
        ours = list(filter(self._is_ours, history))
        known = list({record.line: record for record in filter(self._is_ours, [*warm_start.records, *ours])}.values())
        for record in known:
            self.states[record.task].add(record)
        if not ours:  # a job that is run again is meant to go further
            self._settle({key for key in warm_start.settled if key in self.states and self.states[key].has_run})

        self.trials = self.earlier_trials = len(ours)
        self._rng = np.random.default_rng([seed, len(known)])  # a resumed run must not draw the same programs
        self._share: Collection[str] = self.states  # the tasks that are this board's
        self.best = BestPrograms(known)
        self.measurer = Measurer(workers, self.best, extraction.weight_bytes, techniques.careful_timing, self._cooling)
        self._ahead: Optional[Tuple[Allocation, List[Trial]]] = None  # the round that is being built
        self.students = StudentFiles(link, workers.folder)

    def _cooling(self, celsius: float) -> None:
        self._link.progress(Progress(f"cooling down from {celsius:.0f} C", self.trials))

    def _settle(self, tuned: Set[str]) -> None:
        """A layer that has been tuned with one algorithm is not tried with the others again."""
        for algorithms in self._extraction.groups.values():
            if any(algorithm.tasks and algorithm.tasks.keys() <= tuned for algorithm in algorithms):
                for key in {key for algorithm in algorithms for key in algorithm.tasks}:
                    self.states[key].settled = True

    def _is_ours(self, record: Record) -> bool:
        return record.task in self.states and record.device.target == self._workers.device.target

    @property
    def _scheduler(self) -> TaskScheduler:
        return TaskScheduler(self._extraction, self.states, self._workers.peak, self.best.seconds)

    @property
    def latency_ms(self) -> Optional[float]:
        """This estimates the network's time from its kernels', once any has been measured."""
        has_run = any(state.has_run for state in self.states.values())
        return 1e3 * (self._scheduler.seconds + self.untuned_seconds) if has_run else None

    @property
    def failures(self) -> List[str]:
        """These are the causes, one for each task whose search has failed."""
        return [state.failure for state in self.states.values() if state.failure]

    def run(self, trials: Optional[int], end: float = math.inf, closing: Callable[[], float] = lambda: 0.0) -> bool:
        """Searches until there are `trials` in all, or `closing` seconds are left of the monotonic `end`.

        Returns True if it ends sooner, because every task has converged or failed. A board that only helps never
        returns, unless it comes to lead.
        """
        began, first, resting = time.monotonic(), self.trials, False
        while True:
            team = self._join(self._link.team(resting))
            left = end - closing() - time.monotonic()
            trials_left = math.inf if trials is None else trials - self.trials
            resting = spent = left <= 0 or trials_left <= 0
            if not spent:
                if self.trials > first:
                    left = min(left, (time.monotonic() - began) / (self.trials - first) * trials_left)
                left += closing()
                self._link.progress(Progress("tuning", self.trials, left if left < math.inf else None, self.latency_ms))
                resting = not self._play_next(np.ceil(trials_left / team.size), end - closing())
            if resting and team.rank == 0 and (spent or team.others_rest):
                self.measurer.drop_ahead()
                return not spent
            if resting:
                self._profiler.turn_to("waiting for other boards")
                if self._link.stop.wait(_REST_SECONDS):
                    raise Interrupted

    def _join(self, team: Team) -> Team:
        self._share = share_of(self._extraction, team.rank, team.size)
        for record in filter(self._is_ours, team.news):
            self._learn(record)
            self.best.add(record)
        return team

    def _play_next(self, trials_left: float, deadline: float) -> bool:
        """Builders on other machines build the next round while this one is timed. It prefers other tasks."""
        if not self._workers.builds_elsewhere and not self._ahead:
            return self.play(self._allocate(trials_left), deadline)
        allocation, trials = self._ahead or self._begin(self._allocate(trials_left), deadline)
        trials_left -= len(trials)
        following = self._allocate(trials_left, {state.task.key for state, _ in allocation})
        if not following and trials:
            following = self._allocate(trials_left, {state.task.key for state, _ in allocation if not state.trials})
        self._ahead = self._begin(following, deadline, trials) if following and self._workers.builds_elsewhere else None
        return self.play(allocation, deadline, trials)

    def _begin(
        self, allocation: Allocation, deadline: float, waiting: Sequence[Trial] = ()
    ) -> Tuple[Allocation, List[Trial]]:
        """The `waiting` trials have not been timed yet, and are not proposed again."""
        trials = self._propose(allocation, waiting)
        self.measurer.build_ahead(trials, deadline)
        return allocation, trials

    def play(self, allocation: Allocation, deadline: float = math.inf, trials: Optional[List[Trial]] = None) -> bool:
        """Measures and reports one round, after searching for its `trials`. Returns False if it was empty."""
        scheduler = self._scheduler
        contests = [[algorithm for algorithm, _ in scheduler.contenders(group)] for group in self._extraction.groups]
        wanted = {key for algorithms in contests for algorithm in algorithms for key in algorithm.fixed_kernels}
        fixed_kernels = [self._fixed_kernels[key] for key in sorted(wanted) if self.best.seconds(key) is None]
        if not allocation and not fixed_kernels:
            return False
        with reported_batch(self._link) as records:
            self.measurer.measure(
                self._propose(allocation) if trials is None else trials, records.append, deadline, fixed_kernels
            )
        for record in records:
            self._learn(record)
        played = {state.task.key for state, _ in allocation}
        for algorithms in contests:  # the machine's drift must not decide between algorithms
            if len(algorithms) > 1 and any(played & algorithm.tasks.keys() for algorithm in algorithms):
                self.measurer.compare([key for algorithm in algorithms for key, _ in kernels_of(algorithm)])
        self._workers.measure_peak(self._extraction.weight_bytes)
        self._note_round(records)
        return True

    def _note_round(self, records: List[Record]) -> None:
        self._profiler.mark(self.trials, self.latency_ms)
        for group in by_task(records):
            proposed = self.states[group[0].task].proposed
            self._profiler.compare(
                [(proposed[r.identity].score, r.latency or 0) for r in group if r.identity in proposed]
            )

    def _learn(self, record: Record) -> None:
        self.states[record.task].add(record)
        self.trials += 1

    def _allocate(self, trials_left: float, busy: Collection[str] = ()) -> Allocation:
        """Every task gets a first, short turn. After that, trials go where they can save the most.

        The `busy` tasks get none, since their next search should know their last trials.
        """
        if self._techniques.budget:
            priorities = self._scheduler.priorities()
        else:
            priorities = {key: 1 / (1 + self.states[key].trials) for key in self._scheduler.savings()}
        ours = [key for key in priorities if key in self._share]
        ranked = [self.states[key] for key in sorted(ours, key=priorities.__getitem__, reverse=True)]
        free, most = [state for state in ranked if state.task.key not in busy], 2 * self._workers.builders
        turn = [state for state in free if not state.trials][:_MOST_TASKS]
        if turn:
            count = int(min(FIRST_TRIALS, max(trials_left / len(turn), 1)))
        else:
            if self._workers.builds_elsewhere:  # half are left for the round that is built meanwhile
                most = min(most, math.ceil(len(ranked) / 2))
            turn = free[:most]
            turn = [state for state in turn if priorities[state.task.key] >= priorities[ranked[0].task.key] / 4]
            count = ROUND_TRIALS
        allocation = []
        for state in turn:
            if trials_left > 0:
                allocation.append((state, int(min(count, trials_left))))
                trials_left -= count
        return allocation

    def _request(self, state: TaskState, wanted: int, search: bool, waiting: Sequence[Trial]) -> SearchRequest:
        sources = self._database.sources(state.task, self.best.winners) if self._techniques.warm_start else []
        request = state.request(wanted, self.best.of(state.task.key), sources, self._techniques, self._rng)
        return replace(
            request,
            measured=[*request.measured, *(program for task, program in waiting if task.key == state.task.key)],
            descend=search and request.descend,
            evolve=search and request.evolve,
        )

    def _search(self, allocation: Allocation, search: bool = True, waiting: Sequence[Trial] = ()) -> List[Proposal]:
        self._profiler.turn_to("searching")
        student, device = self.students.newest(), self._workers.device

        def ask(builder: Builder, item: Tuple[TaskState, SearchRequest]) -> Proposal:
            state, request = item
            task, state.search_error = state.task, None
            patience = space_of(task.computation, device, task.tiled).patience
            try:
                return builder.call(Compiler.search, task, device, student, request, timeout=patience)
            except CallFailed as failure:
                state.search_error = str(failure)
                self._profiler.fail("search failed", str(failure))
                self._link.progress(Progress("tuning", self.trials, notice=f"no search for {task.name}: {failure}"))
                return Proposal([], [])

        requests = [(state, self._request(state, count, search, waiting)) for state, count in allocation]
        return self._workers.share_out(ask, requests)

    def _propose(self, allocation: Allocation, waiting: Sequence[Trial] = ()) -> List[Trial]:
        """Each task's best program comes first, in case time runs out."""
        chosen = [
            [(state.task, program) for program in state.choose(proposal, count, self._rng)]
            for (state, count), proposal in zip(allocation, self._search(allocation, waiting=waiting))
        ]
        return [trial for turn in itertools.zip_longest(*chosen) for trial in turn if trial]

    def decide(self, deadline: float) -> Decision:
        """The finalists are timed again until `deadline`. A task with no measured program gets the student's pick."""
        scheduler = self._scheduler
        contests = {group: scheduler.finalists(group) for group in self._extraction.groups}
        if self.latency_ms and time.monotonic() < deadline:
            self._remeasure(list(contests.values()), deadline)
        chosen = {group: self._fastest(algorithms, deadline) for group, algorithms in contests.items()}

        tasks = sorted({key for algorithm in chosen.values() for key in algorithm.tasks})
        programs = {key: winner.program for key in tasks if (winner := self.best.winner(key))}
        seconds = {key: timed for key in programs if (timed := self.best.seconds(key))}
        unmeasured = [(self.states[key], 1) for key in tasks if not self.states[key].trials]
        for (state, _), proposal in zip(unmeasured, self._search(unmeasured, search=False) if unmeasured else []):
            if proposal.best:
                state.note(proposal.best[:1])
                programs[state.task.key] = proposal.best[0].program
        return Decision({group: algorithm.name for group, algorithm in chosen.items()}, programs, seconds)

    def runners_up(self, decision: Decision) -> Decision:
        """Returns the decision with each group's closest rival algorithm, or else with its tasks' second programs."""
        algorithms, programs, scheduler = dict(decision.algorithms), {}, self._scheduler
        for group, chosen in decision.algorithms.items():
            rivals = [
                each for each in scheduler.finalists(group) if each.name != chosen and scheduler.is_measured(each)
            ]
            algorithm = rivals[0] if rivals else next(a for a in self._extraction.groups[group] if a.name == chosen)
            algorithms[group] = algorithm.name
            for key in algorithm.tasks:
                others = [each.program for each in self.best.of(key) if each.program != decision.programs.get(key)]
                if program := next(iter(others), decision.programs.get(key)):
                    programs[key] = program
        return Decision(algorithms, programs)

    def _remeasure(self, contests: List[List[Algorithm]], deadline: float) -> None:
        tasks = {key for algorithms in contests for algorithm in algorithms for key in algorithm.tasks}
        contested = [algorithm for algorithms in contests if len(algorithms) > 1 for algorithm in algorithms]
        fixed = {key for algorithm in contested for key in algorithm.fixed_kernels}
        self.measurer.remeasure(
            [self.states[key].task for key in tasks], [self._fixed_kernels[key] for key in fixed], deadline
        )

    def parts(self, decision: Decision) -> List[Part]:
        """Lists the decided network's kernels for the report."""
        return list_parts(self._extraction, decision, self._scheduler, self.states)

    def _fastest(self, algorithms: List[Algorithm], deadline: float) -> Algorithm:
        if len(algorithms) == 1 or time.monotonic() > deadline:
            return algorithms[0]
        seconds = self.measurer.compare([key for algorithm in algorithms for key, _ in kernels_of(algorithm)])
        return min(
            algorithms,
            key=lambda algorithm: sum(count * seconds.get(key, math.inf) for key, count in kernels_of(algorithm)),
        )
