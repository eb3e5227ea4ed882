"""Corrects the student's scores of one task by that task's own measurements, with a Gaussian process.

The student is the process's mean. What it got wrong about a measured program, it is taken to get wrong about programs
with similar features too. This needs no training, so it follows every round, with a host or without.
"""

from __future__ import annotations

from typing import List, NamedTuple, Sequence

import numpy as np

# These are standard deviations in the unit of a score, which is twice the logarithm of speed.
_ERROR = 0.3  # of the student, which alike programs share
_TREND = 0.03  # of the student, for each unit of a feature
_SLOPE = 0.3  # of the student, for each unit of its own score
_NOISE = 0.04  # of a measurement
_OFFSET = 3.0  # scores have no zero

_REACH = 4.0  # the distance in features over which errors are alike
_OUTLIER = 0.6  # behind the fastest program; a measurement that is further behind says less and less of good ones
_OPTIMISM = 1.2  # standard deviations that a program is credited with, when trials are chosen


class Scored(NamedTuple):
    """What the student has read of some programs, as [program, number], and its scores of them."""

    features: np.ndarray
    scores: np.ndarray


def _covariance(some: Scored, others: Scored, origin: Scored) -> np.ndarray:
    """Says how alike the student's errors are expected to be, for each pair. Trends are counted from `origin`."""
    ours, theirs = ((each.features - origin.features).astype(float) for each in (some, others))
    products = ours @ theirs.T
    distances = np.sqrt(((ours**2).sum(axis=1)[:, None] + (theirs**2).sum(axis=1) - 2 * products).clip(min=0))
    slopes = np.outer(some.scores - origin.scores, others.scores - origin.scores)
    return _ERROR**2 * np.exp(-distances / _REACH) + _TREND**2 * products + _SLOPE**2 * slopes + _OFFSET**2


def _one(programs: Scored, place: int) -> Scored:
    return Scored(programs.features[place], programs.scores[place])


class Correction:
    """It is fitted to one task's measured programs, of which there is at least one, and their latencies."""

    def __init__(self, measured: Scored, latencies: np.ndarray) -> None:
        speeds = 2 * np.log(latencies.min() / latencies)
        self._measured, self._fastest = measured, _one(measured, int(latencies.argmin()))
        noise = _NOISE * (1 + (speeds / _OUTLIER) ** 2)
        self._inverse = np.linalg.inv(self._with_measured(measured) + np.diag(noise**2))
        self._weights = self._inverse @ (speeds + self._fastest.scores - measured.scores)

    def _with_measured(self, programs: Scored) -> np.ndarray:
        return _covariance(programs, self._measured, self._fastest)

    def scores(self, programs: Scored) -> np.ndarray:
        """Returns the corrected scores, on the student's own scale."""
        return programs.scores + self._with_measured(programs) @ self._weights

    def doubts(self, programs: Scored) -> np.ndarray:
        """Returns the covariance of the errors that those scores still have."""
        shared = self._with_measured(programs)
        return _covariance(programs, programs, self._fastest) - shared @ self._inverse @ shared.T


def first_doubts(programs: Scored) -> np.ndarray:
    """Returns the covariance of the student's errors while nothing is measured."""
    return _covariance(programs, programs, _one(programs, 0))


def most_promising(scores: np.ndarray, doubts: np.ndarray, count: int, given: Sequence[int] = ()) -> List[int]:
    """Picks programs to measure together, after the `given` ones: each time, the one that could be the fastest.

    A pick will settle the doubt about programs like it, so the next is of another kind unless its score is as high.
    """
    picks: List[int] = []
    for turn in range(min(count, len(scores))):
        hoped = scores + _OPTIMISM * np.sqrt(doubts.diagonal().clip(min=0))
        hoped[picks] = -np.inf
        picks.append(given[turn] if turn < len(given) else int(hoped.argmax()))
        shared = doubts[picks[-1]]
        doubts = doubts - np.outer(shared, shared) / (shared[picks[-1]] + _NOISE**2)
    return picks
