"""The search among a task's tilings, which is the same for every kind of device: warm starts, and then descent."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from typing import Dict, Generic, Hashable, List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest, SourceSchedule
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.spaces.descent import Descent, Tiling
from tkd_agent.search.strategy import EXPLORED, UNSCORED, Effort, Evolution
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

_DRAWN = 24  # unguided tilings, for the filter to explore among
_EVOLVED_EVERY = 4  # of the proposed programs, beside the descent
_SEEDS = 8  # of the descent's best programs, for evolution to start from
# Ansor spends 3 ms on each candidate besides scoring it. Beside the descent, the population is seeded and small.
_SMALL_POPULATION, _FEW_GENERATIONS = 24, 2


class TiledSpace(ABC, Generic[Tiling]):
    """A kind of device adds its tilings to this. The engine's evolution is the way out of a stall."""

    tiled, rivals_fixed_schedule = True, False

    @abstractmethod
    def write(self, tiling: Tiling) -> Sequence[Step]:
        """Returns a tiling's steps."""

    @abstractmethod
    def read(self, program: Program) -> Optional[Tiling]:
        """Returns the nearest tiling to one of this task's programs, if it has the same levels."""

    @abstractmethod
    def fit(self, source: SourceSchedule) -> List[Tiling]:
        """Returns the few tilings of this task that are most like another task's program."""

    @abstractmethod
    def plain(self) -> List[Tiling]:
        """Returns the tilings that a task with no source schedule starts from."""

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Tiling:
        """Draws a random tiling."""

    @abstractmethod
    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        """This and the next two are what a descent asks for, as `Moves` describes."""

    @abstractmethod
    def canonical_key(self, tiling: Tiling) -> Hashable: ...

    @abstractmethod
    def survives_pruning(self, tiling: Tiling) -> bool: ...

    @abstractmethod
    def unguided(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        """Draws about `count` of the engine's own programs that the device could run."""

    @abstractmethod
    def evolve(
        self, evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
    ) -> Proposal:
        """Runs the engine's evolution, and proposes the programs that suit the device."""

    def parent(self, tiling: Tiling) -> Tiling:
        """Returns the tiling from which a descent goes on, when a measured program was read as this one."""
        return tiling

    def starts(self, descent: Descent[Tiling], fitted: List[Tiling]) -> List[Tiling]:
        """Ranks the tilings that a round starts from. The best of them is the task's first pick."""
        return descent.ranked(fitted)

    def unscored(self, ranked: List[Tiling]) -> List[Tiling]:
        """Returns variants of some tilings, best first, which differ in a way that the student cannot see."""
        return []

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        """The engine's samples and tilings come by turns, as the search meets both."""
        rng = np.random.default_rng(seed)
        tilings = dict.fromkeys(self.draw(rng) for _ in range(count // 2))
        drawn = [evolution.program(self.write(tiling)) for tiling in tilings]
        sampled = self.unguided(evolution, count - len(drawn), seed)
        return [program for pair in itertools.zip_longest(sampled, drawn) for program in pair if program][:count]

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        descended = self._descend(evolution, cost_model, request)
        if not request.evolve:
            return descended
        seeds = request.parents + [candidate.program for candidate in descended.best[:_SEEDS]]
        size = (_SMALL_POPULATION, _FEW_GENERATIONS) if request.descend else ()
        evolved = self.evolve(evolution, cost_model, request, seeds, Effort.starting_from(seeds, *size))
        offered = {candidate.program.identity for candidate in descended.best}
        others = [candidate for candidate in evolved.best if candidate.program.identity not in offered]
        best = list(descended.best)
        for number, candidate in enumerate(others, 1):
            best.insert(number * _EVOLVED_EVERY - 1, candidate)
        if not request.descend:
            best.sort(key=lambda candidate: -candidate.score)
        return Proposal(best, descended.sampled + evolved.sampled)

    def _descend(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        rng = np.random.default_rng(request.seed)

        def read(programs: List[Program]) -> List[Tiling]:
            return list(filter(None, map(self.read, programs)))

        def score(tilings: Sequence[Tiling]) -> np.ndarray:
            return cost_model(list(map(self.write, tilings)))

        def candidate(tiling: Tiling, origin: str) -> Candidate:
            return Candidate(evolution.program(self.write(tiling)), descent.scores[tiling], origin)

        descent = Descent(self, score, read(request.measured), request.prune, rng, request.wanted)
        fitted = [tiling for source in request.sources for tiling in self.fit(source)]
        parents = list(map(self.parent, read(request.parents)))
        starts = self.starts(descent, fitted if fitted or parents else self.plain())

        lists = [descent.hopeful(starts, parents[0]) if parents else starts]
        origins = dict.fromkeys(starts, "a source schedule" if fitted else "a plain tiling")
        if request.descend:
            walked = descent.walk(parents[:2] + starts[:2])
            variants = descent.ranked(self.unscored(parents[:1] or walked[: max(request.wanted // 8, 1)]))
            lists += [*(descent.around(parents[0]) if parents else []), walked, variants]
            origins.update(dict.fromkeys(variants, UNSCORED))
        best = descent.in_turn(lists)
        drawn = descent.ranked(self.draw(rng) for _ in range(_DRAWN)) if parents else []
        return Proposal(
            [candidate(tiling, origins.get(tiling, "descent")) for tiling in best],
            [candidate(tiling, EXPLORED) for tiling in descent.in_turn([[each] for each in drawn])],
        )
