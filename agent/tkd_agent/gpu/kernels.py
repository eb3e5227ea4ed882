"""Which of the writers serves a function."""

from __future__ import annotations

import math
from typing import Optional

from tkd_agent.gpu.formula import DOT, Formula, Unwritable
from tkd_agent.gpu.pointwise import write_pointwise
from tkd_agent.gpu.rows import needs_team, write_rows
from tkd_agent.gpu.source import Source
from tkd_agent.gpu.tiled import write_tiled
from tkd_agent.graph.fused import TaskDefinition
from tkd_agent.search.spaces.gpu.steps import written_tiling
from tkd_agent.search.spaces.gpu.tilings import Tiling, Tilings, product_position
from tkd_core.hardware.device import Device, fixed_threads
from tkd_core.ir.computation import Computation
from tkd_core.records.program import Program


def fixed_source(formula: Optional[Formula], device: Device) -> Optional[Source]:
    """Returns a kernel that needs no search, or None for a product, and for a function that only TVM can compile."""
    if formula is None or not all(math.prod(tensor.shape) for tensor in formula) or _has_product(formula):
        return None
    write = write_rows if any(needs_team(tensor, formula) for tensor in formula) else write_pointwise
    try:
        return write(formula, device, fixed_threads(device))
    except Unwritable:
        return None


def as_written(task: TaskDefinition, formula: Optional[Formula], device: Device) -> Optional[TaskDefinition]:
    """Returns what is left of an engine's task. A function with a fixed kernel has none, and only some have tilings."""
    if fixed_source(formula, device):
        return None
    return task._replace(may_tile=task.may_tile and _can_tile(formula, task.computation, device))


def _can_tile(formula: Optional[Formula], computation: Computation, device: Device) -> bool:
    """Says whether a task's tilings can be written. If one can, all can, so it tries the smallest."""
    if formula is None or product_position(computation) is None:
        return False
    space = Tilings(computation, device)
    factors = [(extent, 1, 1, 1) for extent in space.main.spatial] + [(extent, 1) for extent in space.main.reduction]
    try:
        return bool(write_tiled(formula, space, Tiling(tuple(factors), 0, 1)))
    except Unwritable:
        return False


def tiled_source(formula: Formula, computation: Computation, program: Program, device: Device) -> Optional[Source]:
    """Returns the kernel of a tiled task's program, or None if the engine's evolution made the program."""
    space = Tilings(computation, device)
    tiling = None if program.trace else written_tiling(space, program.steps)
    if tiling and not space.fits(tiling):
        raise ValueError("a kernel needs more threads, registers or shared memory than the GPU has")
    return write_tiled(formula, space, tiling) if tiling else None


def _has_product(formula: Formula) -> bool:
    """A sum of products is one if some of its operands' elements serve several results."""
    return any(
        tensor.reduction
        and tensor.element
        and tensor.element.operator in ("*", DOT)
        and len({operand.operands for operand in tensor.element.operands}) > 1
        for tensor in formula
    )
