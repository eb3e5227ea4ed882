"""The tuning loop: choose tasks, search with the newest student, measure the few best, report."""

from __future__ import annotations

import itertools
import math
import time
from typing import Callable, Collection, Dict, List, Optional, Sequence, Set, Tuple

import numpy as np
from msgspec.structs import replace

from tkd_agent.engines.protocol import Compiler, Decision, Extraction, Leads, Proposal, Way
from tkd_agent.jobs.link import Link, Loan, StudentFiles, Team, report_all
from tkd_agent.jobs.parts import list_parts
from tkd_agent.measure.measurer import Measurer, Trial
from tkd_agent.measure.pool import Workshop
from tkd_agent.measure.worker import CallFailed, Worker
from tkd_agent.search.database import SHIPPED_LIBRARY, Library
from tkd_agent.search.sharing import share_of
from tkd_agent.search.task_scheduler import Outlook, kernels_of
from tkd_agent.search.task_state import TaskState
from tkd_core.errors import Interrupted
from tkd_core.jobs.profile import Part
from tkd_core.jobs.specs import Progress
from tkd_core.records.logs import Record, by_task, read_logs

Plan = List[Tuple[TaskState, int]]  # the tasks of a round, and the trials of each

FIRST_TRIALS, ROUND_TRIALS = 3, 7  # of one task in one round
_MOST_TASKS = 40  # in one round, whose records are lost if the job is stopped before they are timed
_SEARCH_SECONDS = 120  # Ansor samples for ever if it finds no valid program
_REST_SECONDS = 0.3
_STALLED = 14  # trials with no progress, after which evolution looks beyond the descent


class Search:
    """`without` names the techniques that are switched off."""

    def __init__(
        self,
        workshop: Workshop,
        extraction: Extraction,
        link: Link,
        history: Sequence[Record] = (),
        seed: int = 0,
        without: Collection[str] = (),
    ) -> None:
        if "graph" in without:
            choices = {name: ways[:1] for name, ways in extraction.choices.items()}
            plain = [task for task in extraction.tasks if any(task.key in way.tasks for (way,) in choices.values())]
            extraction = replace(extraction, tasks=plain, choices=choices)
        self._workshop, self._extraction, self._link, self._without = workshop, extraction, link, without
        self._journal = workshop.journal
        self.states = {task.key: TaskState(task) for task in extraction.tasks}
        self._fixtures = {fixture.key: fixture for fixture in extraction.fixtures}

        loan = Loan() if "library" in without else link.borrow(list(self.states))
        shipped = [] if {"library", "shipped-library"} & {*without} else read_logs([SHIPPED_LIBRARY]).records
        self._library = Library(workshop.device, [*shipped, *loan.records, *history])
        ours = list(filter(self._is_ours, history))
        known = list({record.line: record for record in filter(self._is_ours, [*loan.records, *ours])}.values())
        for record in known:
            self.states[record.task].add(record)
        if not ours:  # a job that is run again is meant to go further
            self._settle({key for key in loan.settled if key in self.states and self.states[key].parents})

        self.trials = self.earlier_trials = len(ours)
        self._rng = np.random.default_rng([seed, len(known)])  # a resumed run must not draw the same programs
        self._share: Collection[str] = self.states  # the tasks that are this board's
        careful = "careful-timing" not in without
        self.measurer = Measurer(workshop, known, extraction.weight_bytes, careful, self._cooling)
        self.students = StudentFiles(link, workshop.folder)

    def _cooling(self, celsius: float) -> None:
        self._link.progress(Progress(f"cooling down from {celsius:.0f} C", self.trials))

    def _settle(self, tuned: Set[str]) -> None:
        """A layer that has been tuned in one way is not tried in the others again."""
        for ways in self._extraction.choices.values():
            if any(way.tasks and way.tasks.keys() <= tuned for way in ways):
                for key in {key for way in ways for key in way.tasks}:
                    self.states[key].settled = True

    def _is_ours(self, record: Record) -> bool:
        return record.task in self.states and record.device.target == self._workshop.device.target

    @property
    def _outlook(self) -> Outlook:
        return Outlook(self._extraction, self.states, self._workshop.peak, self.measurer.seconds)

    @property
    def latency_ms(self) -> Optional[float]:
        return self._outlook.seconds * 1e3 if any(state.parents for state in self.states.values()) else None

    def run(self, trials: Optional[int], end: float = math.inf, closing: Callable[[], float] = lambda: 0.0) -> bool:
        """Until there are `trials` in all, or `closing` seconds are left of the monotonic `end`.

        Returns True if it ends sooner, because every task has converged. A board that only helps never returns,
        unless it comes to lead.
        """
        began, first, resting = time.monotonic(), self.trials, False
        while True:
            team = self._join(self._link.team(resting))
            left, trials_left = end - closing() - time.monotonic(), math.inf if trials is None else trials - self.trials
            resting = spent = left <= 0 or trials_left <= 0
            if not spent:
                if self.trials > first:
                    left = min(left, (time.monotonic() - began) / (self.trials - first) * trials_left)
                left += closing()
                self._link.progress(Progress("tuning", self.trials, left if left < math.inf else None, self.latency_ms))
                resting = not self.play(self._plan(np.ceil(trials_left / team.size)), end - closing())
            if resting and team.rank == 0 and (spent or team.others_rest):
                return not spent
            if resting:
                self._journal.turn_to("waiting for other boards")
                if self._link.stop.wait(_REST_SECONDS):
                    raise Interrupted

    def _join(self, team: Team) -> Team:
        self._share = share_of(self._extraction, team.rank, team.size)
        for record in filter(self._is_ours, team.news):
            self._learn(record)
            self.measurer.note(record)
        return team

    def play(self, plan: Plan, deadline: float = math.inf) -> bool:
        """One round. False if there was nothing to measure."""
        outlook = self._outlook
        contests = [[way for way, _ in outlook.contenders(choice)] for choice in self._extraction.choices]
        wanted = {key for ways in contests for way in ways for key in way.fixtures}
        fixtures = [self._fixtures[key] for key in sorted(wanted) if self.measurer.seconds(key) is None]
        if not plan and not fixtures:
            return False
        records = report_all(self._link, self.measurer.measure(self._propose(plan), deadline, fixtures))
        for record in records:
            self._learn(record)
        played = {state.task.key for state, _ in plan}
        for ways in contests:  # the machine's drift must not decide between ways
            if len(ways) > 1 and any(played & way.tasks.keys() for way in ways):
                self.measurer.compare([key for way in ways for key, _ in kernels_of(way)])
        self._workshop.measure_peak(self._extraction.weight_bytes)
        self._note_round(records)
        return True

    def _note_round(self, records: List[Record]) -> None:
        self._journal.mark(self.trials, self.latency_ms)
        for group in by_task(records):
            proposed = self.states[group[0].task].proposed
            self._journal.compare(
                [(proposed[r.identity].score, r.latency or 0) for r in group if r.identity in proposed]
            )

    def _learn(self, record: Record) -> None:
        self.states[record.task].add(record)
        self._library.add(record)
        self.trials += 1

    def _plan(self, trials_left: float) -> Plan:
        """Every task gets a first, short turn. After that, trials go where they can save the most."""
        if "budget" in self._without:
            priorities = {key: 1 / (1 + self.states[key].trials) for key in self._outlook.savings()}
        else:
            priorities = self._outlook.priorities()
        ours = [key for key in priorities if key in self._share]
        ranked = [self.states[key] for key in sorted(ours, key=priorities.__getitem__, reverse=True)]
        turn = [state for state in ranked if not state.trials][:_MOST_TASKS]
        if turn:
            count = int(min(FIRST_TRIALS, max(trials_left / len(turn), 1)))
        else:
            turn = ranked[: 2 * self._workshop.builders]
            turn = [state for state in turn if priorities[state.task.key] >= priorities[ranked[0].task.key] / 4]
            count = ROUND_TRIALS
        plan = []
        for state in turn:
            if trials_left > 0:
                plan.append((state, int(min(count, trials_left))))
                trials_left -= count
        return plan

    def _leads(self, state: TaskState, wanted: int, search: bool) -> Leads:
        descend = state.task.tiled and "descent" not in self._without
        return Leads(
            parents=state.parents,
            measured=state.measured,
            donors=[] if "library" in self._without else self._library.donors(state.task),
            descend=search and descend,
            evolve=search and (not descend or state.stale >= _STALLED),
            frugal="pruning" not in self._without,
            wanted=wanted,
            seed=int(self._rng.integers(1 << 30)),
        )

    def _search(self, plan: Plan, search: bool = True) -> List[Proposal]:
        self._journal.turn_to("searching")
        student, device = self.students.newest(), self._workshop.device

        seconds = _SEARCH_SECONDS * (5 if device.kind == "gpu" else 1)

        def ask(builder: Worker, item: Tuple[TaskState, Leads]) -> Proposal:
            task, leads = item[0].task, item[1]
            try:
                return builder.call(Compiler.search, task, device, student, leads, timeout=seconds)
            except CallFailed as failure:
                self._journal.fail("search failed", failure.cause)
                self._link.progress(Progress("tuning", self.trials, notice=f"no search for {task.name}: {failure}"))
                return Proposal([], [])

        return self._workshop.share_out(ask, [(state, self._leads(state, count, search)) for state, count in plan])

    def _propose(self, plan: Plan) -> List[Trial]:
        """Each task's best first, in case time runs out."""
        chosen = [
            [(state.task, program) for program in state.choose(proposal, count, self._rng)]
            for (state, count), proposal in zip(plan, self._search(plan))
        ]
        return [trial for turn in itertools.zip_longest(*chosen) for trial in turn if trial]

    def decide(self, deadline: float) -> Decision:
        """The finalists are timed again until `deadline`. A task with no measured program gets the student's pick."""
        outlook = self._outlook
        contests = {choice: outlook.finalists(choice) for choice in self._extraction.choices}
        if self.latency_ms and time.monotonic() < deadline:
            open_ways = [way for ways in contests.values() if len(ways) > 1 for way in ways]
            tasks = {key for ways in contests.values() for way in ways for key in way.tasks}
            fixtures = {key for way in open_ways for key in way.fixtures}
            self.measurer.finals(
                [self.states[key].task for key in tasks], [self._fixtures[key] for key in fixtures], deadline
            )
        chosen = {choice: self._fastest(ways, deadline) for choice, ways in contests.items()}

        tasks = {key for way in chosen.values() for key in way.tasks}
        programs: Dict[str, str] = {key: winner.program for key in tasks if (winner := self.measurer.winner(key))}
        seconds = {key: timed for key in programs if (timed := self.measurer.seconds(key))}
        unmeasured = [self.states[key] for key in sorted(tasks) if not self.states[key].trials]
        for state, proposal in zip(unmeasured, self._search([(s, 1) for s in unmeasured], False) if unmeasured else []):
            state.note(proposal.best[:1])
            programs.update((state.task.key, candidate.program) for candidate in proposal.best[:1])
        return Decision({choice: way.name for choice, way in chosen.items()}, programs, seconds)

    def parts(self, decision: Decision) -> List[Part]:
        return list_parts(self._extraction, decision, self._outlook, self.states)

    def _fastest(self, ways: List[Way], deadline: float) -> Way:
        if len(ways) == 1 or time.monotonic() > deadline:
            return ways[0]
        seconds = self.measurer.compare([key for way in ways for key, _ in kernels_of(way)])
        return min(ways, key=lambda way: sum(count * seconds.get(key, math.inf) for key, count in kernels_of(way)))
