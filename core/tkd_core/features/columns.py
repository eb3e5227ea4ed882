"""What the feature sets have in common."""

from __future__ import annotations

from typing import List, Sequence

import numpy as np

Columns = List[np.ndarray]
ELEMENT_BYTES = 4


def log(values: np.ndarray) -> np.ndarray:
    """Take a logarithm that is finite at 0, and scaled so that a factor of 16 is 1."""
    return np.log2(np.maximum(values, 2.0**-16)) / 4


def used(wanted: np.ndarray, unit: np.ndarray | float) -> np.ndarray:
    """Give the share of lanes, cores or warps that is busy when work comes in whole units."""
    return wanted / (np.ceil(wanted / unit) * unit)


def shares(counts: Sequence[int], work: np.ndarray) -> np.ndarray:
    """Give each row's part of its program's work. Program n has the next `counts[n]` rows."""
    program = np.repeat(np.arange(len(counts)), counts)
    return work / np.bincount(program, work, len(counts))[program]


def heaviest_rows(columns: Columns, counts: Sequence[int], work: np.ndarray, limit: int) -> np.ndarray:
    """Arrange columns as [program, row, column], with at most `limit` rows a program, heaviest first."""
    rows = np.nan_to_num(np.stack(columns, axis=1)).clip(-16, 16)
    program = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((-work, program))
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(counts, dtype=int) - np.array(counts, int), counts)
    fits = rank < limit
    features = np.zeros((len(counts), limit, len(columns)), np.float32)
    features[program[fits], rank[fits]] = rows[order[fits]]
    return features
