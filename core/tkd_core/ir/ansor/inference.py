"""What a GPU task computes, for the logs that do not say.

A GPU program's steps give the extent of each axis of its tiled nest, and for each operand how much of it one
thread reads between two barriers. Those counts tell the common operators, layouts and strides apart. Ansor leaves
a count stale when it mutates a tile, so a task's programs vote.
"""

from __future__ import annotations

from math import prod
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tkd_core.ir.ansor import AnsorSchedule
from tkd_core.ir.computation import Computation, Index, Operation, Read
from tkd_core.ir.schedule import R1, REDUCTION_LEVELS

VOTERS = 48
_ODDNESS_VOTES = 2  # against an image or a window that is not square, or a huge window: a count may match by chance
_STRIDES = 1, 2, 4
# Spatial axes, reduction axes, and the indices of two operands. `yr` is a window: y times the stride, plus r.
_OPERATORS = [
    ("nkyx", "crs", "n c yr xs", "k c r s"),  # convolutions
    ("nyxk", "rsc", "n yr xs c", "r s c k"),
    ("nzyxk", "qrsc", "n zq yr xs c", "q r s c k"),
    ("ncyx", "rs", "n c yr xs", "c r s"),  # depthwise
    ("nyxc", "rs", "n yr xs c", "r s c"),
    ("mn", "c", "m c", "c n"),  # a transposed operand has the same counts, and cannot be told from these
    ("bmn", "c", "b m c", "b n c"),
    ("abmn", "c", "a b m c", "a b n c"),  # Winograd's product
]


class _Witness(NamedTuple):
    """What one program says."""

    extents: List[int]
    rank: int  # of the output
    sources: List[int]
    tile: List[int]  # by axis: what one thread covers between two barriers
    counts: List[int]


def infer_computation(schedules: Sequence[AnsorSchedule]) -> Optional[Computation]:
    """Guesses what a task computes from its first programs. It needs a tiled nest of a known kind."""
    witnesses = list(filter(None, map(_witness, schedules[:VOTERS])))
    voters = [witness for witness in witnesses if witness[:3] == witnesses[0][:3]]

    def votes(candidate: Tuple[Operation, int]) -> int:
        operation, oddness = candidate
        return -_ODDNESS_VOTES * oddness + sum(
            prod(_spans(read.indices, voter.tile)) == count
            for voter in voters
            for read, count in zip(operation.reads, voter.counts)
        )

    best = max(_candidates(voters[0]), key=votes, default=None) if voters else None
    return (best[0],) if best else None


def _witness(schedule: AnsorSchedule) -> Optional[_Witness]:
    tiled = [pair for pair in zip(schedule.templates, schedule.kernels) if pair[0].tiles]
    if len(tiled) != 1 or len(tiled[0][0].fetches) != 2:
        return None
    ((template, kernel),) = tiled
    axes = 1 + max(axis for axis, _, _ in template.tiles)
    extents, tile = [1] * axes, [1] * axes
    for axis, level, extent in kernel.tiles:
        extents[axis] *= extent
        tile[axis] *= extent if level >= R1 else 1
    rank = axes - len({axis for axis, level, _ in template.tiles if level in REDUCTION_LEVELS})
    counts = [schedule.steps[fetch.split][3] if fetch.split else 0 for fetch in template.fetches]
    return _Witness(extents, rank, [fetch.source for fetch in template.fetches], tile, counts)


def _spans(indices: Sequence[Index], extents: Sequence[int]) -> List[int]:
    return [1 + int(sum([stride * (extents[axis] - 1) for axis, stride in index])) for index in indices]


def _candidates(witness: _Witness) -> Iterator[Tuple[Operation, int]]:
    """Each with how odd its shapes are. Small strides come first, and so win a tie."""
    extents, rank = witness.extents, witness.rank
    fitting = [op for op in _OPERATORS if (len(op[0]), len(op[1])) == (rank, len(extents) - rank)]
    for spatial, reduction, *operands in fitting:
        axes = {name: axis for axis, name in enumerate(spatial + reduction)}
        size = dict(zip(axes, extents))
        oddness = (size.get("x") != size.get("y")) + (size.get("r") != size.get("s")) + (size.get("s", 1) > 11)
        for stride in _STRIDES:
            indices = [tuple(_index(index, axes, stride) for index in operand.split()) for operand in operands]
            reads = tuple(Read(s, tuple(_spans(each, extents)), each) for s, each in zip(witness.sources, indices))
            yield Operation(tuple(extents[:rank]), tuple(extents[rank:]), reads, cost=3, inferred=True), oddness


def _index(names: str, axes: Dict[str, int], stride: int) -> Index:
    return tuple((axes[name], float(1 if name == names[-1] else stride)) for name in names)
