"""A CPU's search spaces: its tilings for a task that has any, and evolution alone for any other."""

from __future__ import annotations

from functools import lru_cache
from typing import Dict, Hashable, List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Proposal, SearchRequest, SourceSchedule
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.spaces.cpu.neon import NeonTilings
from tkd_agent.search.spaces.cpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.cpu.tilings import Tiling, Tilings, main_operation
from tkd_agent.search.spaces.protocol import UNTILED_FILL, SearchSpace
from tkd_agent.search.spaces.tiled import TiledSpace
from tkd_agent.search.strategy import Effort, Evolution, evolve
from tkd_core.hardware.device import Device, has_half_vectors, has_neon
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

_TILED = "float32", "int32", "int8", "uint8"
_PATIENCE = 120.0  # seconds; Ansor samples for ever if it finds no valid program
_LONGEST_BODY = 128  # statements


def cpu_space(computation: Computation, device: Device, may_tile: bool) -> SearchSpace:
    """Returns the space of tilings if the task has any, and otherwise that of the engine's sketches."""
    main = main_operation(computation)
    dtypes = (*_TILED, "float16") if has_half_vectors(device) else _TILED
    if may_tile and main is not None and computation[main].dtype in dtypes:
        return TiledCpuSpace((NeonTilings if has_neon(device) else Tilings)(computation, device))
    return UntiledCpuSpace()


class UntiledCpuSpace:
    """The engine's sketches, for a task such as a mean along the last axis."""

    tiled, fill, rivals_fixed_schedule, patience = False, UNTILED_FILL, True, _PATIENCE

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return evolution.unguided(count, seed)[:count]

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        if not request.evolve:
            return Proposal([], [])
        return _evolve(evolution, cost_model, request, request.parents, Effort.starting_from(request.parents))


class TiledCpuSpace(TiledSpace[Tiling]):
    """The tilings of a convolution, a matrix product or a pool."""

    patience = _PATIENCE

    def __init__(self, tilings: Tilings) -> None:
        self._tilings, self.fill = tilings, tilings.fill

    def write(self, tiling: Tiling) -> Sequence[Step]:
        return write_steps(self._tilings, tiling)

    def read(self, program: Program) -> Optional[Tiling]:
        return _tiling(program, self._tilings.computation)

    def fit(self, source: SourceSchedule) -> List[Tiling]:
        tiling = _tiling(source.program, source.computation)
        return self._tilings.fit(tiling, source.vector_bytes) if tiling else []

    def parent(self, tiling: Tiling) -> Tiling:
        return self._tilings.fit(tiling, self._tilings.device.vector_bytes, 1)[0]

    def plain(self) -> List[Tiling]:
        return self._tilings.plain()

    def draw(self, rng: np.random.Generator) -> Tiling:
        return self._tilings.draw(rng)

    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        return self._tilings.neighbours(tiling)

    def canonical_key(self, tiling: Tiling) -> Hashable:
        return self._tilings.canonical_key(tiling)

    def survives_pruning(self, tiling: Tiling) -> bool:
        return self._tilings.survives_pruning(tiling)

    def unguided(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return evolution.unguided(count, seed)

    def evolve(
        self, evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
    ) -> Proposal:
        return _evolve(evolution, cost_model, request, seeds, effort)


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
