"""An engine-neutral view of one program: its steps, and how it tiles each loop nest."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple, Optional, Protocol, Sequence, Tuple

from tkd_core.ir.computation import Operation

# Tiling levels, outermost first: S for spatial and R for reduction loops. A GPU uses all eight
# (S0 blocks, S1 virtual threads, S2 threads); a CPU leaves S1 and R0 empty.
S0, S1, S2, R0, R1, S3, R2, S4 = LEVELS = range(8)
REDUCTION_LEVELS = (R0, R1, R2)

Step = Sequence[Any]  # the kind of step, then its arguments
Tile = Tuple[int, int, int]  # axis, level, extent


class Nest(NamedTuple):
    """The loops around one statement. Loops of extent 1 are left out."""

    operation: Optional[Operation]
    tiles: List[Tile]
    tiled: bool  # has the multi-level tiling of a convolution or a matrix product
    cache: bool  # fills a buffer that the schedule added
    attached: bool  # runs inside another nest's loops
    repeats: int  # how often those loops run it
    guest_period: int  # iterations between two runs of the deepest nest attached here, or 0
    parallel: int
    launches: int  # how often the thread pool is woken for it
    vector: int
    blocks: int
    threads: int
    virtual_threads: int
    unroll_limit: int
    unrolled: int  # statements in the unrolled body
    rolled: Tile  # the innermost loop that stays a loop
    inlined_cost: int
    inlined_branches: bool


class Kernel(NamedTuple):
    """One launch on a GPU."""

    operation: Optional[Operation]  # of its tiled nest
    tiles: List[Tile]  # of that nest, or none
    blocks: int
    threads: int
    unroll_limit: int
    stages: int
    fetch_vectors: Dict[int, int]  # how many elements a thread copies to shared memory at once, by their source


class Schedule(Protocol):
    """Features are made from this: from `nests` on a CPU, from `kernels` on a GPU, or from the raw `steps`."""

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def nests(self) -> List[Nest]: ...

    @property
    def kernels(self) -> List[Kernel]: ...
