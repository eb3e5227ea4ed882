"""Hardware-aware pruning of a training set, after Verma and others (2023)."""

from __future__ import annotations

from typing import Dict, List, Sequence

import numpy as np

from tkd_core.errors import InputError
from tkd_core.hardware.device import Device
from tkd_host.data.examples import BALANCE, Examples, count_programs

_WORTH_EXPONENT = 0.25  # a task at a sixteenth of its kind's FLOP/s keeps half as many programs


def check_share(share: float) -> None:
    """Refuse a share that cannot be pruned."""
    if not 0 <= share < 1:
        raise InputError(f"the share to prune is {share}; give one from 0 to below 1, such as 0.45")


def prune(examples: Sequence[Examples], share: float, seed: int) -> List[Examples]:
    """Leave out `share` of each device's programs, mostly those of slow tasks and of crowded bands of latency."""
    if not share:
        return list(examples)
    devices: Dict[Device, List[Examples]] = {}
    for task in examples:
        devices.setdefault(task.group.device, []).append(task)
    rng = np.random.default_rng(seed)
    if left := [task for tasks in devices.values() for task in _prune_device(tasks, share, rng)]:
        return left
    raise InputError(f"pruning {share:.0%} of these logs leaves nothing to rank; give a smaller --prune-share")


def _prune_device(tasks: Sequence[Examples], share: float, rng: np.random.Generator) -> List[Examples]:
    """A program's claim is the worth of its task, times its chance of being drawn, which is low in a crowded band."""
    claims = [worth * task.crowds**-BALANCE for task, worth in zip(tasks, _worths(tasks))]
    # Each waits an exponential time, shorter by its claim, and the first to come stay.
    waits = [rng.exponential(size=len(claim)) / claim.clip(1e-9) for claim in claims]
    staying = max(round((1 - share) * count_programs(tasks)), 1)
    last = np.sort(np.concatenate(waits))[staying - 1]
    return [part for task, wait in zip(tasks, waits) for part in task.rankable_part(np.flatnonzero(wait <= last))]


def _worths(tasks: Sequence[Examples]) -> List[float]:
    """Value each task by its best FLOP/s, against the most that the device reached on that kind of operator."""
    rates = [task.group.arithmetic / task.best for task in tasks]
    peaks: Dict[str, float] = {}
    for task, rate in zip(tasks, rates):
        peaks[task.group.operator] = max(peaks.get(task.group.operator, 0), rate)
    return [(rate / peaks[task.group.operator]) ** _WORTH_EXPONENT if rate else 1 for task, rate in zip(tasks, rates)]
