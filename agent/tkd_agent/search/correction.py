"""Corrects the student's scores of one task by that task's own measurements, with a Gaussian process.

The student is the process's mean. What it got wrong about a measured program, it is taken to get wrong about programs
with similar features too. This needs no training, so it follows every round, with a host or without.
"""

from __future__ import annotations

from typing import List, NamedTuple

import numpy as np

# These are standard deviations in the unit of a score, which is twice the logarithm of speed.
_ERROR = 0.3  # of the student, which alike programs share
_TREND = 0.03  # of the student, for each unit of a feature
_SLOPE = 1.0  # of the student, for each unit of its own score
_NOISE = 0.04  # of a measurement
_OFFSET = 3.0  # scores have no zero

_REACH = 4.0  # the distance in features over which errors are alike
_OUTLIER = 0.6  # behind the fastest program; a measurement that is further behind says less and less of good ones
_OPTIMISM = 1.2  # standard deviations that a program is credited with, when trials are chosen


class Scored(NamedTuple):
    """What the student has read of some programs, as [program, number], and its scores of them."""

    features: np.ndarray
    scores: np.ndarray


class Correction:
    """It is fitted to one task's measured programs, of which there is at least one, and their latencies."""

    def __init__(self, measured: Scored, latencies: np.ndarray) -> None:
        speeds, fastest = 2 * np.log(latencies.min() / latencies), latencies.argmin()
        self._measured, self._fastest = measured, Scored(measured.features[fastest], measured.scores[fastest])
        noise = _NOISE * (1 + (speeds / _OUTLIER) ** 2)
        self._inverse = np.linalg.inv(self._covariance(measured, measured) + np.diag(noise**2))
        self._weights = self._inverse @ (speeds + self._fastest.scores - measured.scores)

    def _covariance(self, some: Scored, others: Scored) -> np.ndarray:
        """Says how alike the student's errors are expected to be, for each pair. Trends start at the fastest."""
        ours, theirs = ((each.features - self._fastest.features).astype(float) for each in (some, others))
        products = ours @ theirs.T
        distances = np.sqrt(((ours**2).sum(axis=1)[:, None] + (theirs**2).sum(axis=1) - 2 * products).clip(min=0))
        # Any student knows a bad program. That must not earn it trust among the good ones, where it may be wrong.
        slopes = np.outer(*((each.scores - self._fastest.scores).clip(min=-_OUTLIER) for each in (some, others)))
        return _ERROR**2 * np.exp(-distances / _REACH) + _TREND**2 * products + _SLOPE**2 * slopes + _OFFSET**2

    def scores(self, programs: Scored) -> np.ndarray:
        """Returns the corrected scores, on the student's own scale."""
        return programs.scores + self._covariance(programs, self._measured) @ self._weights

    def doubts(self, programs: Scored) -> np.ndarray:
        """Returns the covariance of the errors that those scores still have."""
        shared = self._covariance(programs, self._measured)
        return self._covariance(programs, programs) - shared @ self._inverse @ shared.T

    def most_promising(self, programs: Scored, count: int) -> List[int]:
        """Picks programs to measure together: each time, the one that could be the fastest.

        A pick will settle the doubt about programs like it, so the next is of another kind unless it scores as well.
        """
        scores, doubts = self.scores(programs), self.doubts(programs)
        picks: List[int] = []
        for _ in range(min(count, len(scores))):
            hoped = scores + _OPTIMISM * np.sqrt(doubts.diagonal().clip(min=0))
            hoped[picks] = -np.inf
            picks.append(int(hoped.argmax()))
            shared = doubts[picks[-1]]
            doubts = doubts - np.outer(shared, shared) / (shared[picks[-1]] + _NOISE**2)
        return picks
