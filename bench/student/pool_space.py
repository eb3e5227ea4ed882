"""One task's search space, cut down to a pool of measured programs.

The real space says where a search would go, and each tiling that it names gives way to the pool's nearest program. So
TKD's own descent runs unchanged, and every program that it proposes has a known latency.
"""

from __future__ import annotations

import json
from typing import Any, Dict, Hashable, List, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.engines.protocol import Proposal, SearchRequest, SourceSchedule, Task
from tkd_agent.search import strategy
from tkd_agent.search.cost_model import CostModel, breeding_odds
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.gpu.steps import completed
from tkd_agent.search.spaces.tiled import TiledSpace
from tkd_agent.search.strategy import Effort, Evolution
from tkd_core.ir.schedule import Step
from tkd_core.records.logs import Record
from tkd_core.records.program import Program

Member = Tuple[int]  # a place in the pool. It stands for a tiling, and is its program's one step

_MUTANTS = 12  # the programs nearest to one, any of which a mutation may give


def places(programs: Sequence[Sequence[Step]]) -> List[int]:
    """Returns the places in the pool of some programs that a replayed search is scoring."""
    return [steps[0][0] for steps in programs]


def _coordinates(tiling: Any) -> List[float]:
    """One move changes about one unit: a factor of two that goes from one loop to another, or any other choice."""
    factors, *choices = tiling
    return [*(np.log2(np.concatenate(factors)) / 2), *(np.log2(1 + int(choice)) / 2 for choice in choices)]


class PoolSpace(TiledSpace[Member]):
    """Programs that cannot be read as tilings of the task are left out."""

    fill, patience = 1.0, 0.0

    def __init__(self, records: Sequence[Record]) -> None:
        self.device, described = records[0].device, records[0].computation or ()
        computation = completed(described) if self.device.kind == "gpu" else described
        self.task = Task(records[0].task, "", computation, (), True, 1, "")
        real = space_of(computation, self.device, True)
        assert isinstance(real, TiledSpace), "the task has no tilings"
        self._real = real
        self.records = [record for record in records if real.read(record.program)]
        self.latencies = np.array([record.latency for record in self.records])
        self.readings: List[List[float]] = [json.loads(record.line)["r"][0] for record in self.records]
        self.programs = [Program.of([self.task.key, ""], [[place]]) for place in range(len(self.records))]
        self._tilings = [real.read(record.program) for record in self.records]
        self._points = np.array(list(map(_coordinates, self._tilings)), np.float32)
        self.mutants = self._distances(self._points).argsort(axis=1)[:, : _MUTANTS + 1]
        self._members = {program: (place,) for place, program in enumerate(self.programs)}
        self._fits: Dict[Program, List[Member]] = {}
        self._plain = self._nearest(real.plain())
        self._neighbours: Dict[Member, Dict[str, List[Member]]] = {}

    def _distances(self, points: np.ndarray) -> np.ndarray:
        return np.abs(points[:, None] - self._points).sum(axis=2)

    def _nearest(self, tilings: Sequence[Any], other_than: Sequence[int] = ()) -> List[Member]:
        if not tilings:
            return []
        distances = self._distances(np.array(list(map(_coordinates, tilings)), np.float32))
        distances[:, list(other_than)] = np.inf
        return [(place,) for place in dict.fromkeys(distances.argmin(axis=1).tolist())]

    def write(self, tiling: Member) -> Sequence[Step]:
        return [tiling]

    def read(self, program: Program) -> Optional[Member]:
        return self._members[program]

    def fit(self, source: SourceSchedule) -> List[Member]:
        if source.program not in self._fits:
            self._fits[source.program] = self._nearest(self._real.fit(source))
        return self._fits[source.program]

    def plain(self) -> List[Member]:
        return self._plain

    def draw(self, rng: np.random.Generator) -> Member:
        return (int(rng.integers(len(self.records))),)

    def neighbours(self, tiling: Member) -> Dict[str, List[Member]]:
        if tiling not in self._neighbours:
            moves = self._real.neighbours(self._real.parent(self._tilings[tiling[0]]))
            self._neighbours[tiling] = {kind: self._nearest(some, tiling) for kind, some in moves.items()}
        return self._neighbours[tiling]

    def canonical_key(self, tiling: Member) -> Hashable:
        return tiling

    def survives_pruning(self, tiling: Member) -> bool:
        return True

    def evolve(
        self, evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
    ) -> Proposal:
        return strategy.evolve(evolution, cost_model, request, seeds, effort)

    def unguided(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return evolution.unguided(count, seed)


class PoolEvolution:
    """Stands in for the engine's evolution: a mutation leads to one of the pool's nearest programs."""

    def __init__(self, space: PoolSpace) -> None:
        self.task, self.device, self._space = space.task, space.device, space

    def program(self, steps: Sequence[Step]) -> Program:
        return self._space.programs[steps[0][0]]

    def unguided(self, count: int, seed: int) -> List[Program]:
        drawn = np.random.default_rng(seed).permutation(len(self._space.programs))[:count]
        return [self._space.programs[place] for place in drawn]

    def breed(
        self, cost_model: CostModel, seeds: List[Program], effort: Effort, seed: int
    ) -> Tuple[List[Program], List[Program]]:
        rng, sampled = np.random.default_rng(seed), self.unguided(effort.samples, seed)
        population = np.unique(places([program.steps for program in (*seeds, *sampled)]))
        for _ in range(effort.generations):
            odds = breeding_odds(cost_model([[(place,)] for place in population]))
            parents = rng.choice(population, effort.population, p=odds / odds.sum())
            population = np.union1d(population, rng.choice(self._space.mutants[parents].ravel(), effort.population))
        return sampled, [self._space.programs[place] for place in population]

    def is_valid(self, program: Program) -> bool:
        return True
