"""The data that sampled kernels run on, and the short form in which their right results are stored."""

from __future__ import annotations

from typing import List, Sequence

import numpy as np

from tkd_agent.graph.executable import Argument

_SUMS = 2048


def seeded(arguments: Sequence[Argument], positions: Sequence[int]) -> List[np.ndarray]:
    """Each by its position among its function's own. This generator gives the same numbers in every NumPy."""
    arrays = []
    for (dtype, shape, _), position in zip(arguments, positions):
        values = np.random.RandomState(position).standard_normal(shape) / 4
        arrays.append(np.asarray(values if "float" in dtype else np.zeros(shape), dtype))
    return arrays


def digest(result: np.ndarray) -> np.ndarray:
    """Sums with seeded signs. Every element is in one of them, and a wrong one shows there."""
    values = result.ravel() * np.random.RandomState(0).choice([-1.0, 1.0], result.size)
    return np.bincount(np.arange(result.size) % _SUMS, values).astype(np.float32)


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """As a share of the largest expected value. It is infinite for a NaN."""
    error = np.abs(found.astype(float) - expected).max() / max(np.abs(expected).max(), 1e-6)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
