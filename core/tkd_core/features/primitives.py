"""The paper's features, after TLP: a row for each step, with a one-hot of its kind and then its arguments."""

from __future__ import annotations

from typing import Any, List, Sequence

import numpy as np

from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Schedule

KINDS = ("AN", "FU", "PR", "RE", "SP", "FSP", "FFSP", "SA", "CA", "CI", "CR", "CHR", "CHW", "RF")
_SHAPE = 40, 22  # a GPU's split has eight arguments
_CROPPED = {"cpu": (25, 22), "gpu": (40, 20)}
_SCOPES = {"local": 1, "shared": 2}


def _numbers(arguments: Sequence[Any]) -> List[float]:
    numbers: List[float] = []
    for argument in arguments:
        if isinstance(argument, list):
            numbers += _numbers(argument)
        elif isinstance(argument, str):  # a memory scope, or a pragma such as "auto_unroll_max_step$64"
            value = argument.rpartition("$")[2]
            numbers.append(float(value) if value.isdecimal() else _SCOPES.get(argument, 0))
        else:
            numbers.append(argument if isinstance(argument, int) else 0)
    return numbers


def _table(schedules: Sequence[Schedule], rows: int, columns: int) -> np.ndarray:
    features = np.zeros((len(schedules), rows, columns), np.float32)
    for program, schedule in zip(features, schedules):
        for row, (kind, *arguments) in zip(program, schedule.steps):
            numbers = _numbers(arguments)[: columns - len(KINDS)]
            row[KINDS.index(kind)] = 1
            row[len(KINDS) : len(KINDS) + len(numbers)] = numbers
    return np.abs(features)


def extract(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute the features, as [program, step, column]. The logarithms of a tile's factors add up to its own."""
    features = _table(schedules, *_SHAPE)
    features[..., len(KINDS) :] = np.log2(features[..., len(KINDS) :].clip(min=1)) / 2
    return features


def extract_cropped(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute them in the paper's shapes, which older models read. A GPU's splits then lose their innermost factor."""
    features = _table(schedules, *_CROPPED[device.kind])
    features[..., len(KINDS) :] = np.log2(1 + features[..., len(KINDS) :]) / 4
    return features
