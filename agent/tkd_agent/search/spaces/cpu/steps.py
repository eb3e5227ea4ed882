"""A Tiling as Ansor's steps, and back."""

from __future__ import annotations

import math
from typing import Any, List, Optional, Sequence

from tkd_agent.search.spaces.cpu.tilings import UNROLLS, Staging, Tiling, Tilings, main_operation
from tkd_core.ir.ansor.sketch import PARALLEL, VECTORIZE
from tkd_core.ir.computation import Computation, Read
from tkd_core.ir.schedule import Step

Steps = List[List[Any]]
_COPY_LANES = 16


def write_steps(space: Tilings, tiling: Tiling) -> Steps:
    """Writes the steps in the order of Ansor's own sketches, which its mutations rely on."""
    main, output, rank = space.position, len(space.computation) - 1, space.rank
    reductions = len(space.extents) - rank
    staged = [] if tiling.staging == Staging.INLINE else space.padded
    materialised = {main, output, *(read.source for read in staged)}
    steps: Steps = [["CI", n] for n in range(output, -1, -1) if space.computation[n].cost and n not in materialised]
    if main == output:
        steps.append(["CHW", main, "local"])
        output += 1

    first_split, place = len(steps), 0
    for extent, factors in zip(space.extents, tiling.factors):
        steps.append(["SP", main, place, extent, list(factors[1:]), 1])
        place += len(factors)
    s0, s1, s2, s3 = ([4 * axis + level for axis in range(rank)] for level in range(4))
    r0, r1 = ([4 * rank + 2 * axis + level for axis in range(reductions)] for level in range(2))
    steps.append(["RE", main, s0 + s1 + r0 + s2 + r1 + s3])
    steps += [["FSP", output, 4 * axis, first_split + axis, 3] for axis in range(rank)]
    steps += [["RE", output, s0 + s1 + s2 + s3], ["CA", main, output, 2 * rank - 1]]

    places = {
        Staging.FIRST_LEVEL: [output, rank - 1],
        Staging.SECOND_LEVEL: [output, 2 * rank - 1],
        Staging.REDUCTION: [main, 2 * rank + reductions - 1],
    }
    steps += [["CA", read.source, *places[tiling.staging]] for read in staged if tiling.staging in places]
    for read in staged:
        steps += _staging_steps(space, tiling, read)

    shared, _ = space.parallel(tiling)
    steps += _parallel_steps(output, shared)
    steps.append(["PR", output, 0, f"auto_unroll_max_step${space.unroll_limit(tiling)}"])
    width, vector = space.register_tile(tiling)[-1], space.vector(tiling)
    for stage, innermost in ((main, place - 1), (output, 4 * rank - shared)):
        if vector < width:
            steps.append(["SP", stage, innermost, 0, [vector], 1])
            innermost += 1
        steps.append(["AN", stage, innermost, VECTORIZE])
    return steps


def _parallel_steps(stage: int, loops: int) -> Steps:
    fusion: Steps = [["FU", stage, list(range(loops))]] if loops > 1 else []
    return [*fusion, ["AN", stage, 0, PARALLEL]]


def _staging_steps(space: Tilings, tiling: Tiling, read: Read) -> Steps:
    steps: Steps = []
    last, terms = len(read.shape) - 1, read.indices[-1]
    if len(terms) == 1:  # or the border runs across the vector
        axis, run = terms[0][0], read.shape[-1]
        if tiling.staging == Staging.REDUCTION or (tiling.staging != Staging.WHOLE and axis < space.rank):
            run = math.prod(tiling.factors[axis][2 if axis < space.rank else 1 :])
        lanes = run if run < _COPY_LANES else math.gcd(run, _COPY_LANES)
        steps = [["SP", read.source, last, 0, [lanes], 1], ["AN", read.source, last + 1, VECTORIZE]]
    if tiling.staging == Staging.WHOLE and last:
        steps += _parallel_steps(read.source, min(last, 2))
    return steps


def read_tiling(steps: Sequence[Step], computation: Computation) -> Optional[Tiling]:
    """Finds the nearest tiling to any program whose main nest has Ansor's levels, whoever wrote it."""
    main = main_operation(computation)
    if main is None:
        return None
    operation = computation[main]
    splits = [step for step in steps if step[0] == "SP" and step[1] == main and step[3]]
    if [len(step[4]) for step in splits] != [3] * len(operation.spatial) + [1] * len(operation.reduction):
        return None
    extents = operation.spatial + operation.reduction
    factors = tuple((extent // math.prod(step[4]), *step[4]) for extent, step in zip(extents, splits))
    if tuple(map(math.prod, factors)) != extents:
        return None

    padded = [read.source for read in operation.reads if computation[read.source].branches]
    staging, limit = Staging.WHOLE if padded else Staging.INLINE, 0
    for step in steps:
        if step[0] == "PR":
            limit = max(limit, int(step[3].partition("$")[2] or 0))
        elif step[0] in ("CI", "CR") and step[1] in padded:
            staging = Staging.INLINE if step[0] == "CI" else Staging.WHOLE
        elif step[0] == "CA" and step[1] in padded:
            staging = Staging(Staging.FIRST_LEVEL + min(step[3] // len(operation.spatial), 2))
    return Tiling(factors, staging, max((unroll for unroll in UNROLLS if unroll <= limit), default=UNROLLS[0]))
