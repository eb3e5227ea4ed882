"""What the search knows of one task, and which of a proposal's programs it measures next."""

from __future__ import annotations

import math
from typing import Dict, List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest, SourceSchedule, Task, Timing
from tkd_core.costmodel.sampling import pick_by_filter
from tkd_core.jobs.specs import Techniques
from tkd_core.records.logs import Record
from tkd_core.records.program import Program

EXPLORATION = 0.1  # the share of trials that the filter picks, from the unguided samples
_GAIN = 0.015  # less than this is no progress
_STALLED = 14  # trials with no progress, after which evolution looks beyond the descent
_CORRECTING = 128  # the most measurements, the newest, that correct the student
_PATIENCE = 2  # rounds with nothing new to measure
_HOPELESS_AFTER = 24  # failures with no success


class TaskState:
    """How far one task's search has come. Its fastest programs are not here, but in BestPrograms."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.measured: List[Program] = []  # by this job, or by earlier ones on its device
        self._timings: List[Timing] = []  # of those that ran
        self.stale = 0  # trials since the last progress
        self.settled = False  # an earlier job tuned it
        self.proposed: Dict[bytes, Candidate] = {}  # by this run, by identity
        self.search_error: Optional[str] = None  # of the last round
        self._mark = math.inf  # the latency at the last progress
        self._empty_rounds = 0

    @property
    def trials(self) -> int:
        return len(self.measured)

    @property
    def has_run(self) -> bool:
        """One of its programs has been measured without failing."""
        return self._mark < math.inf

    @property
    def exhausted(self) -> bool:
        """It gets no more trials, whatever they might save."""
        hopeless = not self.has_run and self.trials >= _HOPELESS_AFTER
        return self.settled or hopeless or self._empty_rounds >= _PATIENCE

    @property
    def failure(self) -> Optional[str]:
        """Says why the search came to nothing, if it ended through failures and not by converging."""
        if self.trials and not self.has_run:
            return "none of the programs ran"
        return self.search_error

    def add(self, record: Record) -> None:
        self.measured.append(record.program)
        if record.latency and not record.throttled:
            self._timings.append((record.program, record.latency))
        self.stale += 1
        if record.latency and record.latency < (1 - _GAIN) * self._mark:
            self._mark, self.stale = record.latency, 0

    def request(
        self,
        wanted: int,
        fastest: Sequence[Record],
        sources: List[SourceSchedule],
        techniques: Techniques,
        rng: np.random.Generator,
    ) -> SearchRequest:
        """Says what the next round of search starts from. `fastest` are the task's best records, best first."""
        descend = self.task.tiled and techniques.descent
        return SearchRequest(
            parents=[record.program for record in fastest],
            measured=list(self.measured),
            sources=sources,
            descend=descend,
            evolve=not descend or self.stale >= _STALLED,
            prune=techniques.pruning,
            wanted=wanted,
            seed=int(rng.integers(1 << 30)),
            timings=self._timings[-_CORRECTING:] if techniques.correction else [],
        )

    def choose(self, proposal: Proposal, count: int, rng: np.random.Generator) -> List[Program]:
        """Takes up to `count` programs: mostly the first of the proposal, and a few to explore."""
        exploring = rng.binomial(count, EXPLORATION) if proposal.sampled else 0
        top = proposal.best[: count - exploring]
        pool = top + [candidate for candidate in proposal.sampled if all(candidate.program != t.program for t in top)]
        picks = pick_by_filter(np.array([c.score for c in pool]), count - len(top), rng, range(len(top)))
        chosen = top + [pool[pick] for pick in picks]
        self.note(chosen)
        self._empty_rounds = 0 if chosen else self._empty_rounds + 1
        return list(dict.fromkeys(candidate.program for candidate in chosen))

    def note(self, candidates: List[Candidate]) -> None:
        """Remembers the candidates' scores and origins, for the report."""
        self.proposed.update((candidate.program.identity, candidate) for candidate in candidates)

    def origin(self, program: Program) -> str:
        candidate = self.proposed.get(program.identity)
        return candidate.origin if candidate else "an earlier run, or another board"
