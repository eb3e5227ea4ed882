"""A CPU's search spaces: warm starts and descent for a task with tilings, and evolution alone for any other."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.spaces.cpu.descent import Descent
from tkd_agent.search.spaces.cpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.cpu.tilings import Tiling, Tilings, main_operation
from tkd_agent.search.spaces.protocol import UNTILED_FILL, SearchSpace
from tkd_agent.search.strategy import EXPLORED, Effort, Evolution, evolve
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation
from tkd_core.records.program import Program

_PATIENCE = 120.0  # seconds; Ansor samples for ever if it finds no valid program
_DRAWN = 24  # unguided tilings, for the filter to explore among
_LONGEST_BODY = 128  # statements
_EVOLVED_EVERY = 4  # of the proposed programs, beside the descent
_SEEDS = 8  # of the descent's best programs, for evolution to start from
# Ansor spends 3 ms on each candidate besides scoring it. Beside the descent, the population is seeded and small.
_SMALL_POPULATION, _FEW_GENERATIONS = 24, 2


def cpu_space(computation: Computation, device: Device, may_tile: bool) -> SearchSpace:
    """Returns the space of tilings if the task has any, and otherwise that of the engine's sketches."""
    main = main_operation(computation)
    if may_tile and main is not None and computation[main].dtype == "float32":
        return TiledSpace(Tilings(computation, device))
    return UntiledSpace()


class UntiledSpace:
    """The engine's sketches, for a task such as a mean along the last axis."""

    tiled, fill, rivals_fixed_schedule, patience = False, UNTILED_FILL, True, _PATIENCE

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return evolution.unguided(count, seed)[:count]

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        if not request.evolve:
            return Proposal([], [])
        return _evolve(evolution, cost_model, request, request.parents, Effort.starting_from(request.parents))


class TiledSpace:
    """The tilings of a convolution, a matrix product or a pool. Evolution is its way out of a stall."""

    tiled, rivals_fixed_schedule, patience = True, False, _PATIENCE

    def __init__(self, tilings: Tilings) -> None:
        self._tilings, self.fill = tilings, tilings.fill

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        """The engine's samples and tilings come by turns, as the search meets both."""
        rng = np.random.default_rng(seed)
        tilings = dict.fromkeys(self._tilings.draw(rng) for _ in range(count // 2))
        drawn = [evolution.program(write_steps(self._tilings, tiling)) for tiling in tilings]
        sampled = evolution.unguided(count - len(drawn), seed)
        return [program for pair in itertools.zip_longest(sampled, drawn) for program in pair if program][:count]

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        descended = self._descend(evolution, cost_model, request)
        if not request.evolve:
            return descended
        seeds = request.parents + [candidate.program for candidate in descended.best[:_SEEDS]]
        size = (_SMALL_POPULATION, _FEW_GENERATIONS) if request.descend else ()
        evolved = _evolve(evolution, cost_model, request, seeds, Effort.starting_from(seeds, *size))
        offered = {candidate.program.identity for candidate in descended.best}
        others = [candidate for candidate in evolved.best if candidate.program.identity not in offered]
        best = list(descended.best)
        for number, candidate in enumerate(others, 1):
            best.insert(number * _EVOLVED_EVERY - 1, candidate)
        if not request.descend:
            best.sort(key=lambda candidate: -candidate.score)
        return Proposal(best, descended.sampled + evolved.sampled)

    def _descend(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        space, rng = self._tilings, np.random.default_rng(request.seed)

        def read(programs: List[Program]) -> List[Tiling]:
            return list(filter(None, (_tiling(program, space.computation) for program in programs)))

        def score(tilings: Sequence[Tiling]) -> np.ndarray:
            return cost_model([write_steps(space, tiling) for tiling in tilings])

        def candidate(tiling: Tiling, origin: str) -> Candidate:
            return Candidate(evolution.program(write_steps(space, tiling)), descent.scores[tiling], origin)

        descent = Descent(space, score, read(request.measured), request.prune, rng)
        fitted = []
        for source in request.sources:
            if tiling := _tiling(source.program, source.computation):
                fitted += space.fit(tiling, source.vector_bytes)
        parents = [space.fit(parent, space.device.vector_bytes, 1)[0] for parent in read(request.parents)]
        starts = descent.ranked(fitted if fitted or parents else space.plain())

        lists = [descent.hopeful(starts, parents[0]) if parents else starts]
        if request.descend:
            walked = descent.walk(parents[:2] + starts[:2])
            lists += [*(descent.around(parents[0]) if parents else []), walked]
        best = descent.in_turn(lists)
        drawn = descent.ranked(space.draw(rng) for _ in range(_DRAWN)) if parents else []
        origins = dict.fromkeys(starts, "a source schedule" if fitted else "a plain tiling")
        return Proposal(
            [candidate(tiling, origins.get(tiling, "descent")) for tiling in best],
            [candidate(tiling, EXPLORED) for tiling in descent.in_turn([[each] for each in drawn])],
        )


@lru_cache(maxsize=1 << 13)
def _tiling(program: Program, computation: Computation) -> Optional[Tiling]:
    return read_tiling(program.steps, computation)


def _evolve(
    evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
) -> Proposal:
    def builds_quickly(program: Program) -> bool:
        nests = parse_steps(program.steps, evolution.task.computation).nests
        return not request.prune or all(nest.unrolled <= _LONGEST_BODY for nest in nests)

    return evolve(evolution, cost_model, request, seeds, effort, builds_quickly)
