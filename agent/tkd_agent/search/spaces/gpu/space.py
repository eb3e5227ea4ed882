"""A GPU's search spaces: its tilings for a product, and the engine's evolution alone for any other task."""

from __future__ import annotations

import itertools
import math
from functools import cached_property, lru_cache
from typing import Dict, Hashable, Iterable, List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Proposal, SearchRequest, SourceSchedule
from tkd_agent.graph.algorithms import outputs_to_fill
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.spaces.descent import Descent
from tkd_agent.search.spaces.gpu import sketches
from tkd_agent.search.spaces.gpu.fitting import PLAIN, Outline, Side, fitted, outline_of
from tkd_agent.search.spaces.gpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.gpu.tilings import THREADS, UNROLLS, VECTORS, Tiling, Tilings, product_position
from tkd_agent.search.spaces.protocol import UNTILED_FILL, SearchSpace
from tkd_agent.search.spaces.tiled import TiledSpace
from tkd_agent.search.strategy import Effort, Evolution
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation, Operation
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

_PATIENCE = 600.0  # seconds; ten or twenty of the engine's samples are drawn for each that could launch
_FITS = 4  # of one outline
_LEAST_REUSE = 2  # which a tile of 4 by 4 has


def gpu_space(computation: Computation, device: Device, may_tile: bool) -> SearchSpace:
    """Returns the space of tilings if the task has any, and otherwise that of the engine's sketches."""
    if may_tile and product_position(computation) is not None:
        return TiledGpuSpace(Tilings(computation, device))
    return UntiledGpuSpace()


class UntiledGpuSpace:
    """The engine's sketches, for a task such as a convolution in groups."""

    tiled, fill, rivals_fixed_schedule, patience = False, UNTILED_FILL, False, _PATIENCE

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return sketches.sample(evolution, count, seed)

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        return sketches.evolve(evolution, cost_model, request, request.parents, Effort.starting_from(request.parents))


class TiledGpuSpace(TiledSpace[Tiling]):
    """The tilings of a convolution or a matrix product. Every one that it offers fits the device."""

    patience = _PATIENCE

    def __init__(self, tilings: Tilings) -> None:
        self.tilings, self.fill = tilings, tilings.fill
        self._fits: Dict[Outline, List[Tiling]] = {}

    def write(self, tiling: Tiling) -> Sequence[Step]:
        return write_steps(self.tilings, tiling)

    def read(self, program: Program) -> Optional[Tiling]:
        return _tiling(program, self.tilings.main)

    def fit(self, source: SourceSchedule) -> List[Tiling]:
        main = source.computation[product_position(source.computation) or 0]
        tiling = _tiling(source.program, main)
        return self._fitted(outline_of(tiling, main)) if tiling else []

    def plain(self) -> List[Tiling]:
        return [tiling for outline in PLAIN for tiling in self._fitted(outline)]

    def starts(self, descent: Descent[Tiling], fitted: List[Tiling]) -> List[Tiling]:
        """The sources are mostly of other layouts and far larger layers, so the student improves their fits at once.

        It may be wrong about a whole kind of tiling on a device that it has not seen, so each kind's best comes early.
        """
        descent.walk(descent.walk([*fitted, *self.plain()]))
        ranked = descent.ranked(descent.scores, len(descent.scores))
        by_kind: Dict[Hashable, Tiling] = {}
        for tiling in (*descent.ranked([self._cautious(ranked)]), *ranked):
            by_kind.setdefault(self._kind(tiling), tiling)
        return list(by_kind.values())

    def _cautious(self, ranked: List[Tiling]) -> Tiling:
        """The first pick may ship unmeasured, so it avoids the student's two costly habits.

        One is a long body, which some compilers spill. The other is a small tile for a small layer: it has only
        seen few blocks where the tiles were too large.
        """
        space = self.tilings
        has_room = math.prod(space.main.spatial) >= outputs_to_fill(space.device)
        first = next((each for each in ranked if has_room and space.reuse(each) >= _LEAST_REUSE), ranked[0])
        return first._replace(unroll=min(first.unroll, UNROLLS[1]))

    def _kind(self, tiling: Tiling) -> Hashable:
        """Tilings of one kind need about as many registers and threads, and have about as long a body."""
        space = self.tilings
        sums, threads = math.prod(space.thread_tile(tiling)), space.level(tiling, THREADS)
        return sums.bit_length(), threads.bit_length() // 2, space.unrolled_body(tiling) > UNROLLS[1]

    def draw(self, rng: np.random.Generator) -> Tiling:
        """Each size of a random outline is as likely to be doubled as halved."""
        along, across = (Side(*map(int, 2 ** rng.uniform(0, [1.5, 6, 3.5]))) for _ in range(2))
        unroll, vector = int(rng.choice(UNROLLS)), int(rng.choice(VECTORS))
        outline = Outline(along, across, int(2 ** rng.uniform(1, 7)), unroll, vector)
        return next(itertools.chain(filter(self.holds, fitted(self.tilings, outline)), self.plain()))

    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        return {kind: list(filter(self.tilings.fits, some)) for kind, some in self.tilings.neighbours(tiling).items()}

    def unscored(self, ranked: List[Tiling]) -> List[Tiling]:
        """No record that the student has learned from goes without shared memory."""
        return list(filter(self.tilings.fits, (tiling._replace(staged=not tiling.staged) for tiling in ranked)))

    def canonical_key(self, tiling: Tiling) -> Hashable:
        return self.tilings.canonical_key(tiling)

    def survives_pruning(self, tiling: Tiling) -> bool:
        return self.tilings.is_promising(tiling) or self._is_awkward

    def holds(self, tiling: Tiling) -> bool:
        """Says whether the search could ever propose a tiling."""
        return self.tilings.fits(tiling) and self.survives_pruning(tiling)

    def unguided(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        return sketches.sample(evolution, count, seed)

    def evolve(
        self, evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
    ) -> Proposal:
        return sketches.evolve(evolution, cost_model, request, seeds, effort)

    @cached_property
    def _is_awkward(self) -> bool:
        """A task with a few results, or with prime extents, must make do with any tiling that fits."""
        space = self.tilings
        return not any(space.fits(t) and space.is_promising(t) for outline in PLAIN for t in fitted(space, outline))

    def _fitted(self, outline: Outline) -> List[Tiling]:
        if outline not in self._fits:
            self._fits[outline] = _first_few(filter(self.holds, fitted(self.tilings, outline)))
        return self._fits[outline]


def _first_few(tilings: Iterable[Tiling]) -> List[Tiling]:
    return list(dict.fromkeys(itertools.islice(tilings, _FITS)))


@lru_cache(maxsize=1 << 13)
def _tiling(program: Program, main: Operation) -> Optional[Tiling]:
    return read_tiling(program.steps, main)
