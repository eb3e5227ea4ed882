"""Weights are packed once, as the library is linked, into the order in which a program's loops read them."""

from __future__ import annotations

import math
from typing import NamedTuple, Tuple

import numpy as np


class Layout(NamedTuple):
    """A packed layout splits the axes of a weight and reorders the parts. Each part is one axis here."""

    shape: Tuple[int, ...]
    strides: Tuple[int, ...]  # in elements of the weight as it was, for a step along each axis

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """Raises ValueError unless the layout takes each element exactly once."""
        axes = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        stored = sorted(axes, key=lambda axis: -self.strides[axis])
        extents = [self.shape[axis] for axis in stored]
        if [self.strides[axis] for axis in stored] != [math.prod(extents[n + 1 :]) for n in range(len(extents))]:
            raise ValueError(f"{self} is no reordering of a weight")
        moved = weights.reshape(extents).transpose([stored.index(axis) for axis in axes])
        return np.ascontiguousarray(moved).reshape(self.shape)
