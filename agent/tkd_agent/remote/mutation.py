"""The parts of an engine's search that need TVM and no student. A builder does them for a board."""

from __future__ import annotations

from typing import List, Tuple

import numpy as np

from tkd_agent.engines.protocol import Task, load_compiler
from tkd_agent.search.cost_model import chance
from tkd_agent.search.strategy import Effort
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program


def blank_program(task: Task, device: Device) -> Program:
    """Returns a program with no steps, which shows the heading that the engine wants."""
    return load_compiler().evolution(task, device).program([])


def draw_programs(task: Task, device: Device, count: int, seed: int) -> List[Program]:
    """Draws about `count` of the engine's own programs."""
    np.random.seed(seed)
    return load_compiler().evolution(task, device).unguided(count, seed)


def mutate_programs(
    task: Task, device: Device, parents: List[Program], effort: Effort, seed: int
) -> Tuple[List[Program], List[Program]]:
    """Breeds by chance. Returns the unguided programs that it began with, and then the offspring."""
    np.random.seed(seed)
    return load_compiler().evolution(task, device).breed(chance, parents, effort, seed)


def is_valid(task: Task, device: Device, program: Program) -> bool:
    """Asks TVM's verifier whether a GPU program keeps to the device's limits."""
    return load_compiler().evolution(task, device).is_valid(program)
