"""Brings a product's constant operand to the form that an algorithm takes. It needs only NumPy."""

from __future__ import annotations

from typing import List, NamedTuple, Sequence, Tuple

import numpy as np

from tkd_agent.graph import winograd

CHANNELS_FIRST = "channels-first"
WINOGRAD = {f"winograd-{tile}": tile for tile in winograd.TILES}

_HWIO_TO_OIHW = 3, 2, 0, 1


class WeightTransform(NamedTuple):
    """How one weight is made from another."""

    source: int  # a tensor of the plan
    algorithm: str
    transposed: bool  # Winograd's filters have a row for each output channel

    def apply(self, weights: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        if self.algorithm in WINOGRAD:
            filters = winograd.transform_filters(weights, WINOGRAD[self.algorithm]).astype(weights.dtype, copy=False)
            return filters if self.transposed else filters.transpose(0, 2, 1)
        if self.algorithm == CHANNELS_FIRST:
            return weights.transpose(_HWIO_TO_OIHW)
        return np.pad(weights, padding(weights.shape, shape))


def padding(shape: Sequence[int], larger: Sequence[int]) -> List[Tuple[int, int]]:
    """Returns how many zeros go before and after each axis."""
    return [(0, wanted - size) for size, wanted in zip(shape, larger)]
