"""A GPU's Tiling as Ansor's steps, and back."""

from __future__ import annotations

import math
from typing import Any, List, Optional, Sequence

from msgspec.structs import replace

from tkd_agent.search.spaces.gpu.tilings import UNROLLS, VECTORS, Tiling, Tilings, spans_of
from tkd_core.ir.ansor.sketch import BLOCK, THREAD, VECTORIZE, VIRTUAL_THREAD
from tkd_core.ir.computation import Computation, Operation
from tkd_core.ir.schedule import Step

Steps = List[List[Any]]


def write_steps(space: Tilings, tiling: Tiling) -> Steps:
    """Writes the steps in the order of Ansor's own sketches, which its mutations rely on."""
    computation, rank, reductions = space.computation, space.rank, len(space.main.reduction)
    main, output = space.position, len(computation) - 1
    steps: Steps = [["CI", n] for n in range(output - 1, main, -1) if computation[n].cost]
    if main == output:
        steps.append(["CHW", main, "local"])
        output += 1

    first_split, place = len(steps), 0
    for axis, (extent, (_, *middle, last)) in enumerate(zip(space.extents, tiling.factors)):
        # Ansor has two levels for a thread's tile, and two for a chunk. The whole tile goes inside the whole chunk.
        lengths = [*middle, 1, last] if axis < rank or axis in space.windows else [last, 1]
        steps.append(["SP", main, place, extent, lengths, 1])
        place += len(lengths) + 1
    s0, s1, s2, s3, s4 = ([5 * axis + level for axis in range(rank)] for level in range(5))
    r0, r1, r2 = ([5 * rank + 3 * axis + level for axis in range(reductions)] for level in range(3))
    steps.append(["RE", main, s0 + s1 + s2 + r0 + r1 + s3 + r2 + s4])
    steps += [["FSP", output, 4 * axis, first_split + axis, 3] for axis in range(rank)]
    steps.append(["RE", output, [4 * axis + level for level in range(4) for axis in range(rank)]])
    steps.append(["CA", main, output, 3 * rank - 1])

    # A copy is a new stage behind its source, so each moves the later stages on by one.
    staged = {read.source: read for read in space.main.reads if space.is_staged(tiling, read)}
    for position in range(main - 1, -1, -1):
        if position in staged:
            steps += [["CHR", position, "shared", [main]], ["CA", position + 1, main + 1, 3 * rank + reductions - 1]]
            main, output = main + 1, output + 1
        if computation[position].cost:
            steps.append(["CI", position])

    for level, binding in enumerate((BLOCK, VIRTUAL_THREAD, THREAD)):
        steps += [["FU", output, list(range(level, level + rank))], ["AN", output, level, binding]]
    splits = list(range(first_split + rank - 1, first_split - 1, -1))
    each_thread = [*space.thread_tile(tiling), *space.chunk(tiling)]
    for earlier, source in reversed(list(enumerate(sorted(staged)))):
        read, copy = staged[source], source + earlier + 1
        elements = math.prod(spans_of(read, each_thread))
        steps.append(["FU", copy, list(range(len(read.shape)))])
        steps += [["SP", copy, 0, elements, [space.copy_lanes(tiling, read)], 1], ["AN", copy, 1, VECTORIZE]]
        steps += [["FFSP", copy, 0, splits, 1, 1], ["AN", copy, 1, THREAD]]
    steps.append(["PR", main, 0, f"auto_unroll_max_step${space.unroll_limit(tiling)}"])
    return steps


def read_tiling(steps: Sequence[Step], main: Operation) -> Optional[Tiling]:
    """Finds the nearest tiling to any program that tiles the nest `main` at Ansor's levels, whoever wrote it."""
    splits = [step for step in steps if step[0] == "SP" and len(step[4]) > 1]
    if [len(step[4]) for step in splits] != [4] * len(main.spatial) + [2] * len(main.reduction):
        return None
    extents = main.spatial + main.reduction
    factors = tuple(
        (extent // math.prod(lengths), *lengths[:-2], lengths[-2] * lengths[-1])
        for extent, (_, _, _, _, lengths, *_) in zip(extents, splits)
    )
    if tuple(map(math.prod, factors)) != extents:
        return None
    limit = max([int(step[3].partition("$")[2] or 0) for step in steps if _is_unrolling(step)], default=0)
    sums = math.prod([virtual * inner for _, virtual, _, inner in factors[: len(main.spatial)]])
    lanes = max([step[4][0] for step in steps if step[0] == "SP" and len(step[4]) == 1], default=1)
    is_staged = any(step[0] == "CHR" for step in steps)
    unroll = next((each for each in UNROLLS if limit <= max(each, sums)), UNROLLS[-1])
    return Tiling(factors, unroll, VECTORS[lanes > 1], is_staged)


def _is_unrolling(step: Step) -> bool:
    return step[0] == "PR" and step[3].startswith("auto_unroll_max_step")


def written_tiling(space: Tilings, steps: Sequence[Step]) -> Optional[Tiling]:
    """Returns the tiling whose steps these are exactly, or None for a program that the engine's evolution made."""
    tiling = read_tiling(steps, space.main)
    return tiling if tiling and write_steps(space, tiling) == steps else None


def completed(computation: Computation) -> Computation:
    """A log that does not describe its tasks yields only their tiled nests. This gives such a nest its inputs."""
    if not any(operation.inferred for operation in computation):
        return computation
    (main,) = computation
    reads = tuple(replace(read, source=number) for number, read in enumerate(main.reads))
    return (*(Operation(read.shape) for read in reads), replace(main, reads=reads, inferred=False))
