"""An adapting job's rounds, as its report shows them: what each chose, and how well its student ranks."""

from __future__ import annotations

from typing import List, NamedTuple, Optional, Sequence

import numpy as np

from tkd_agent.jobs.profiler import Profiler
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.sampling import to_unit
from tkd_core.hardware.device import Device
from tkd_core.jobs.profile import Round
from tkd_core.records.logs import Record, by_task

_BINS = 10


class _Open(NamedTuple):
    student: Optional[Predictor]  # none scores for the random sampler
    pool: List[float]
    chosen: List[float]
    measured: List[Record]


def _histogram(scores: Sequence[float]) -> List[int]:
    counts, _ = np.histogram(scores, _BINS, (0, 1))
    return counts.tolist()


class Rounds:
    """This notes what an adapting job does. Each round calls `begin`, then `choose` and `measure` as it goes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._rounds: List[_Open] = []

    def begin(self, student: Optional[Predictor]) -> None:
        """Open a round, whose programs `student` will score."""
        self._rounds.append(_Open(student, [], [], []))

    def choose(self, scores: np.ndarray, picks: Sequence[int]) -> None:
        """Note the scores of one task's pool, and which of its programs were picked."""
        scaled = to_unit(scores)
        self._rounds[-1].pool.extend(scaled)
        self._rounds[-1].chosen.extend(scaled[list(picks)])

    def measure(self, records: Sequence[Record]) -> None:
        """Note a batch of this round's results."""
        self._rounds[-1].measured.extend(records)

    def write(self, profiler: Profiler) -> None:
        """Add the rounds to the profile.

        No student that chose has seen the last round's results, so all are tested on those.
        """
        rounds = [each for each in self._rounds if each.measured]
        for each in rounds:
            accuracy = self._accuracy(each.student, rounds[-1].measured) if each.student else None
            profiler.rounds.append(Round(_histogram(each.pool), _histogram(each.chosen), accuracy))
            for group in by_task(each.measured):
                if each.student:
                    profiler.compare(list(zip(self._scores(each.student, group), [r.latency or 0 for r in group])))

    def _scores(self, student: Predictor, records: Sequence[Record]) -> np.ndarray:
        return student.score([record.schedule for record in records], self._device)

    def _accuracy(self, student: Predictor, records: Sequence[Record]) -> Optional[float]:
        right: List[bool] = []
        for group in by_task(records):
            scores, latencies = self._scores(student, group), np.array([record.latency for record in group])
            right.extend((scores[:, None] > scores)[latencies[:, None] < latencies])
        return float(np.mean(right)) if right else None
