"""How a search scores programs: by the student, or by chance. Both engines' adapters are built on this."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable, Optional, Protocol, Sequence

import numpy as np

from tkd_agent.engines.protocol import Task
from tkd_agent.predictor import Predictor, wants_cuda
from tkd_agent.search.correction import Scored
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation
from tkd_core.ir.schedule import Step

_SHARPNESS = 4  # how strongly evolution favours high scores; at 1 it hardly climbs
_LARGEST_EXPONENT = 75  # Ansor sums the values in single precision


class CostModel(Protocol):
    """A search calls this with many programs at once. A higher score means a faster program."""

    def __call__(self, programs: Sequence[Sequence[Step]]) -> np.ndarray:
        """Scores some programs of one task from their steps, on the scale of twice the logarithm of speed."""


class Student(Protocol):
    """A student gives its features beside its scores, so that measurements can correct those."""

    def __call__(self, programs: Sequence[Sequence[Step]]) -> Scored:
        """Reads and scores one or more programs of one task."""


def chance(programs: Sequence[Sequence[Step]]) -> np.ndarray:
    """This is the cost model of a search that has no student."""
    return np.random.random(len(programs))


def breeding_odds(scores: np.ndarray) -> np.ndarray:
    """The odds are positive and rise with the score, because both engines pick parents in proportion to them.

    The map is the same in every call, because they compare scores across calls.
    """
    return np.exp(_LARGEST_EXPONENT * np.tanh(_SHARPNESS * scores.astype(float) / _LARGEST_EXPONENT))


@lru_cache(maxsize=1)
def _predictor(student: str) -> Predictor:
    return Predictor(student, cuda=wants_cuda())


def student_at(path: str, task: Task, device: Device) -> Student:
    """Returns the student of the bundle at `path`, for one task's programs."""

    def student(programs: Sequence[Sequence[Step]]) -> Scored:
        predictor = _predictor(path)
        features = predictor.info.featurize([parse_steps(steps, task.computation) for steps in programs], device)
        return Scored(features.reshape(len(programs), -1), predictor.score_features(features))

    return student


class StudentAdapter:
    """Scores the candidates of a user's own TVM script. Each engine's public `StudentModel` holds one.

    With no predictor, it takes the shipped student for whichever kind of device it is asked about.
    """

    def __init__(self, predictor: Optional[Predictor]) -> None:
        self.predictor = predictor or Predictor()
        self._shipped = predictor is None

    def odds(
        self, candidates: Sequence[Callable[[], Sequence[Step]]], computation: Optional[Computation], device: Device
    ) -> np.ndarray:
        """Each candidate gives its steps when called. One whose steps cannot be read gets NaN."""
        if self._shipped and self.predictor.info.kind != device.kind:
            self.predictor = Predictor(SHIPPED_STUDENTS[device.kind])
        schedules = {}
        for position, steps in enumerate(candidates):
            try:
                schedules[position] = parse_steps(steps(), computation)
            except ValueError:
                continue
        odds = np.full(len(candidates), np.nan)
        odds[list(schedules)] = breeding_odds(self.predictor.score(list(schedules.values()), device))
        return odds
