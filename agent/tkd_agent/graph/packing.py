"""Weights are packed once, as the library is linked, into the order in which a program's loops read them."""

from __future__ import annotations

import math
from typing import List, NamedTuple, Tuple

import numpy as np


class Layout(NamedTuple):
    """A packed layout splits the axes of a weight and reorders the parts. Each part is one axis here."""

    shape: Tuple[int, ...]
    strides: Tuple[int, ...]  # in elements of the weight as it was, for a step along each axis

    def validate(self, elements: int) -> None:
        """Raises ValueError unless the layout takes each of so many elements exactly once."""
        extents = [self.shape[axis] for axis in self._stored]
        whole = [math.prod(extents[n + 1 :]) for n in range(len(extents))]
        if math.prod(extents) != elements or [self.strides[axis] for axis in self._stored] != whole:
            raise ValueError(f"{self} is no reordering of {elements} elements")

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """Returns a view whose elements come in the packed order. It lacks the axes that have only one."""
        return weights.reshape([self.shape[axis] for axis in self._stored]).transpose(np.argsort(self._stored))

    @property
    def _stored(self) -> List[int]:
        """These are the axes in the order that they have in the weight as it was."""
        return sorted((axis for axis, extent in enumerate(self.shape) if extent > 1), key=lambda a: -self.strides[a])
