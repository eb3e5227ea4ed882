"""A sketch's GPU kernels: each is a stage that no other hosts, with all that run inside it."""

from __future__ import annotations

from math import prod
from typing import Dict, List, NamedTuple, Optional, Tuple

from tkd_core.ir.ansor.sketch import BLOCK, THREAD, VECTORIZE, Sketch, Stage
from tkd_core.ir.computation import Operation
from tkd_core.ir.schedule import Kernel


class Fetch(NamedTuple):
    """A fetch copies an operand into shared memory."""

    source: int  # the operation that it copies
    vector: List[int]  # slots
    split: Optional[int]  # the position of the step that vectorises it


class KernelTemplate(NamedTuple):
    """This is a `Kernel` with slots in place of extents, which all programs of a sketch share."""

    operation: Optional[Operation]
    tiles: List[Tuple[int, int, int]]
    blocks: List[int]
    threads: List[int]
    unroll_limit: int
    stages: int
    fetches: List[Fetch]

    def kernel(self, extents: List[int]) -> Kernel:
        """Fill the slots with one program's extents."""
        return Kernel(
            self.operation,
            [(axis, level, extents[slot]) for axis, level, slot in self.tiles if extents[slot] > 1],
            prod([extents[slot] for slot in self.blocks]),
            prod([extents[slot] for slot in self.threads]),
            self.unroll_limit,
            self.stages,
            {fetch.source: prod([extents[slot] for slot in fetch.vector]) for fetch in self.fetches},
        )


def kernel_templates(sketch: Sketch, inferred: Optional[Operation]) -> List[KernelTemplate]:
    """Group a sketch's stages into kernels. `inferred` stands for the tiled operation if the log describes none."""
    roots: Dict[Stage, Stage] = {}
    for stage in sketch.live:
        roots[stage] = roots[stage.host] if stage.host else stage
    groups = [[stage for stage in roots if roots[stage] is root] for root in roots if not root.host]
    return [_template(members, inferred) for members in groups]


def _slots(stage: Stage, annotation: int) -> List[int]:
    return [slot for _, _, slot, own in stage.parts if own == annotation]


def _template(members: List[Stage], inferred: Optional[Operation]) -> KernelTemplate:
    tiled = next((stage for stage in members if stage.tiled), None)
    return KernelTemplate(
        (tiled.operation or inferred) if tiled else None,
        [(axis, level, slot) for axis, level, slot, _ in tiled.parts] if tiled else [],
        _slots(members[0], BLOCK),
        next(filter(None, (_slots(stage, THREAD) for stage in members)), []),
        max(stage.unroll_limit for stage in members),
        len(members),
        [Fetch(s.fetches, _slots(s, VECTORIZE), s.first_split) for s in members[::-1] if s.fetches is not None],
    )
