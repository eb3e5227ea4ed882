"""What the search knows of one task, and which of a proposal's programs it measures next."""

from __future__ import annotations

import math
from typing import List, Optional, Set

import numpy as np

from tkd_agent.engines import Candidate, Proposal, Task
from tkd_core.records import Record, identity
from tkd_core.sampling import pick_by_filter

EXPLORATION = 0.1  # the share of trials that the filter picks, from the unguided samples
_PARENTS = 8  # of the fastest measured programs, and as many of the last round's best unmeasured
_SAME_SCORE = 0.02  # programs that score this close mostly differ in nothing that matters
_PATIENCE = 2  # rounds with nothing new to measure
_HOPELESS_AFTER = 24  # failures with no success


class TaskState:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.trials = 0
        self._fastest: List[Record] = []
        self._measured: Set[bytes] = set()
        self._runners_up: List[str] = []
        self._empty_rounds = 0

    @property
    def winner(self) -> Optional[Record]:
        return self._fastest[0] if self._fastest else None

    @property
    def seconds(self) -> float:
        """What the task adds to the network's latency."""
        return self.task.weight * self.winner.latency if self.winner and self.winner.latency else math.inf

    @property
    def finished(self) -> bool:
        return self._empty_rounds >= _PATIENCE or (self.winner is None and self.trials >= _HOPELESS_AFTER)

    @property
    def parents(self) -> List[str]:
        return [record.program for record in self._fastest] + self._runners_up

    def add(self, record: Record) -> None:
        self.trials += 1
        self._measured.add(record.identity)
        if record.latency:
            self._fastest = sorted([*self._fastest, record], key=lambda fast: fast.latency or 0)[:_PARENTS]

    def choose(self, proposal: Proposal, count: int, rng: np.random.Generator) -> List[str]:
        """Up to `count` programs that have not been measured: mostly the top scores, and a few to explore."""
        taken = [c.score for c in proposal.best if identity(c.program) in self._measured]
        distinct: List[Candidate] = []
        for candidate in self._unmeasured(proposal.best):
            if all(abs(candidate.score - score) > _SAME_SCORE for score in taken):
                distinct.append(candidate)
                taken.append(candidate.score)
        top = distinct[: count - rng.binomial(count, EXPLORATION)]
        self._runners_up = [candidate.program for candidate in distinct[len(top) :][:_PARENTS]]

        others = [c for c in self._unmeasured(proposal.sampled) if all(c.program != t.program for t in top)]
        pool = top + others
        picks = pick_by_filter(np.array([c.score for c in pool]), count - len(top), rng, range(len(top)))
        chosen = [candidate.program for candidate in top + [pool[pick] for pick in picks]]
        self._empty_rounds = 0 if chosen else self._empty_rounds + 1
        return chosen

    def _unmeasured(self, candidates: List[Candidate]) -> List[Candidate]:
        return [candidate for candidate in candidates if identity(candidate.program) not in self._measured]
