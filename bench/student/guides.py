"""The cost models that the replayed searches are compared with."""

from __future__ import annotations

from functools import lru_cache
from typing import Dict, Optional, Sequence

import numpy as np
import xgboost
from msgspec.structs import replace

from pool_space import PoolEvolution, PoolSpace, places
from tkd_agent.engines.protocol import Proposal, SearchRequest
from tkd_agent.search.correction import Scored
from tkd_agent.search.guide import search_round
from tkd_core.costmodel.bundle import ModelInfo
from tkd_core.features import FEATURE_SETS
from tkd_core.ir.schedule import Step
from tkd_core.jobs.specs import TuneJob
from tkd_core.records.logs import Record, by_task
from tkd_host.learning import model
from tkd_host.learning.distiller import Distiller

_TREES = 60


@lru_cache(maxsize=None)
def features_of(space: PoolSpace, feature_set: str) -> np.ndarray:
    """Gives the pool's features, as [program, row, column]."""
    schedules = [record.schedule for record in space.records]
    return model.without_padding(FEATURE_SETS[feature_set].extract(schedules, space.device))


class Chance:
    """These are the random scores of a job that has no student."""

    def propose(self, space: PoolSpace, request: SearchRequest) -> Proposal:
        return search_round(space, PoolEvolution(space), None, request)

    def learn(self, records: Sequence[Record]) -> None:
        pass


class Student(Chance):
    """It scores a pool once, and the agent's own round of search then corrects it, unless `corrects` is false."""

    def __init__(self, student: model.CostModel, corrects: bool = True) -> None:
        self.student, self._corrects = student, corrects
        self._scores: Dict[PoolSpace, np.ndarray] = {}

    def propose(self, space: PoolSpace, request: SearchRequest) -> Proposal:
        features = features_of(space, self.student.info.architecture.features)
        if space not in self._scores:
            self._scores[space] = self._score(features)
        rows, scores = features.reshape(len(features), -1), self._scores[space]

        def student(programs: Sequence[Sequence[Step]]) -> Scored:
            return Scored(rows[places(programs)], scores[places(programs)])

        request = request if self._corrects else replace(request, timings=[])
        return search_round(space, PoolEvolution(space), student, request)

    def _score(self, features: np.ndarray) -> np.ndarray:
        return self.student.score(features)


class CorrectionAlone(Student):
    """Every program has one score, so all that the search knows comes from the task's own measurements."""

    def _score(self, features: np.ndarray) -> np.ndarray:
        return np.zeros(len(features))


class Updated(Student):
    """The host's distiller gets every round's measurements, and its student serves from the next round on."""

    def __init__(self, student: model.CostModel, seed: int) -> None:
        super().__init__(student)
        self._distiller = Distiller(TuneJob(names=("pools",), trials=0, seed=seed), student, student.info.kind)

    def learn(self, records: Sequence[Record]) -> None:
        if self._distiller.learn(records):
            self.student = self._distiller.student
            self._scores.clear()


class Trees(Chance):
    """XGBoost learns from all of the job's measurements before each round, as Ansor's does.

    It reads the student's features of the heaviest row. Ansor's own would need every program lowered.
    """

    def __init__(self, info: ModelInfo, seed: int) -> None:
        self._info, self._seed = info, seed
        self._trees: Optional[xgboost.Booster] = None

    def propose(self, space: PoolSpace, request: SearchRequest) -> Proposal:
        if self._trees is None:
            return super().propose(space, request)
        speeds = self._trees.inplace_predict(features_of(space, self._info.architecture.features)[:, 0])
        scores = 2 * np.log(speeds.clip(min=1e-3))
        return space.propose(PoolEvolution(space), lambda programs: scores[places(programs)], request)

    def learn(self, records: Sequence[Record]) -> None:
        if not records:
            return
        rows, labels = [], []
        for group in by_task(records):
            latencies = np.array([record.latency for record in group])
            rows.append(self._info.featurize([record.schedule for record in group], group[0].device)[:, 0])
            labels.append(latencies.min() / latencies)
        data = xgboost.DMatrix(np.concatenate(rows), np.concatenate(labels), weight=np.concatenate(labels))
        settings = {"eta": 0.2, "max_depth": 6, "min_child_weight": 0, "colsample_bynode": 0.3, "max_bin": 32}
        self._trees = xgboost.train({**settings, "nthread": 1, "seed": self._seed}, data, _TREES)
