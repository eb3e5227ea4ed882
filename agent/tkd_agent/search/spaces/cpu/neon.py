"""The tilings of an Arm processor, whose multiply-add can take one operand from any lane of a register.

A product therefore loads four steps of each row at once, as `engines/common/loops/lanes.py` arranges. That needs a
register for every row, and a reduction that is cut in fours.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import List, Sequence

from tkd_agent.search.spaces.cpu.tilings import UNROLLS, Staging, Tiling, Tilings
from tkd_agent.search.spaces.nests import Factors
from tkd_core.hardware.device import has_dot_product

STEPS = 4  # of a reduction, in one load
_FEWEST_SUMS = 10  # that hide the latency of a Cortex-A57's multiply-add
_VECTOR_LOADS = 1.5  # a vector of weights costs as much as so many rows: it is loaded at every step, but in pairs
_WIDENED = 3  # registers for the products of bytes, on a processor with no `sdot`
_NEARLY = 1.08  # times the fewest loads, within which a tile is one to start from


class NeonTilings(Tilings):
    """A pool or a depthwise convolution broadcasts nothing, and has the tilings of any other CPU."""

    @cached_property
    def _is_product(self) -> bool:
        def follows(axis: int, indices: Sequence[Sequence[Sequence[float]]]) -> bool:
            return any(term == axis for terms in indices for term, _ in terms)

        last, step = self.rank - 1, len(self.extents) - 1
        return any(not follows(last, read.indices) and follows(step, read.indices[-1:]) for read in self.main.reads)

    def _registers(self, tile: Sequence[int]) -> int:
        if not self._is_product:
            return super()._registers(tile)
        # With a few channels, a row's steps straddle two loads.
        rows = math.prod(tile[:-1]) * (2 if self.extents[-1] < STEPS else 1)
        needed = self._vectors(tile) + rows + math.ceil(tile[-1] / self.lanes)
        if self.main.dtype == "int32" and not has_dot_product(self.device):
            return needed + _WIDENED
        # A lane of halves must be in the first 16 registers, and LLVM manages that only if the sums fit in the others.
        return max(needed, 2 * self._vectors(tile)) if self.main.dtype == "float16" else needed

    @cached_property
    def _full_tiles(self) -> List[Factors]:
        """These have the fewest loads for each multiply-add. The shipped schedules' own tiles suit wider vectors."""
        if not self._is_product:
            return super()._full_tiles

        def loads(tile: Factors) -> float:
            rows, sums = math.prod(tile[:-1]), self._vectors(tile)
            return (rows + _VECTOR_LOADS * sums / rows) / sums * max(_FEWEST_SUMS / sums, 1)

        least = min(map(loads, self.register_tiles))
        return [tile for tile in self.register_tiles if loads(tile) <= _NEARLY * least]

    def fit(self, source: Tiling, vector_bytes: int, count: int = 2) -> List[Tiling]:
        """A tiling from NEON keeps its tile if it can. One from x86 gives only the order of its outer loops."""
        tile, is_neon = self.register_tile(source), vector_bytes == self.device.vector_bytes
        if is_neon and tile in self.register_tiles:
            return [self.with_tile(source, tile), *super().fit(source, vector_bytes, count)[1:]]
        if is_neon or not self._is_product:
            return super().fit(source, vector_bytes, count)
        # A border that is tested in the inner loop keeps the loads apart, and longer unrolling makes LLVM spill.
        staging = Staging.SECOND_LEVEL if source.staging == Staging.INLINE else source.staging
        outer = source._replace(staging=staging, unroll=UNROLLS[0])
        return [self.with_tile(outer, each) for each in self._nearest(self._full_tiles, source, vector_bytes)[:count]]

    def _arranged(self, tiling: Tiling) -> Tiling:
        """The innermost reduction gets whole loads. An image's few channels take a row of the window with them."""
        factors, channels = list(tiling.factors), self.extents[-1]
        if self._is_product and channels <= STEPS:
            whole = self.main.reduction[-2:]
            factors[-len(whole) :] = [(1, extent) for extent in whole]
        elif self._is_product:
            inner = factors[-1][1] * STEPS // math.gcd(factors[-1][1], STEPS)
            factors[-1] = (channels // inner, inner) if channels % inner == 0 else factors[-1]
        return super()._arranged(tiling._replace(factors=tuple(factors)))
