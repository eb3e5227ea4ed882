"""When a layer can be computed by another algorithm, and the weights that each algorithm needs."""

from __future__ import annotations

from typing import List, Sequence, Tuple

import numpy as np

# By the side of an output tile, for the interpolation points of Winograd's other two transforms.
_OF_FILTER = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
WINOGRAD = {f"winograd-{tile}": tile for tile in _OF_FILTER}
CHANNELS_FIRST, PADDED = "channels-first", "padded"
_FEWEST_CHANNELS = 8  # below that, Winograd's transforms cost more than any product could save
_FEWEST_ROWS = 11  # that are worth padding


def suits_winograd(filters: Sequence[int], steps: Sequence[int]) -> bool:
    """The shape of HWIO filters, and the strides and dilations."""
    return (*filters[:2], max(steps)) == (3, 3, 1) and min(filters[2:]) >= _FEWEST_CHANNELS


def padded_rows(rows: int) -> int:
    """Tiles must divide their extents, and no good one divides 197 tokens or 255 channels."""
    return rows + -rows % 4 if rows >= _FEWEST_ROWS and all(rows % tile for tile in (3, 4, 5)) else rows


def padded_columns(columns: int, lanes: int) -> int:
    return columns + -columns % (2 * lanes if columns > 4 * lanes else lanes) if columns % lanes else columns


def padding(shape: Sequence[int], larger: Sequence[int]) -> List[Tuple[int, int]]:
    return [(0, wanted - size) for size, wanted in zip(shape, larger)]


def _transform_filters(filters: np.ndarray, tile: int) -> np.ndarray:
    """From HWIO to [plane, output, input]."""
    both_ways = np.kron(_OF_FILTER[tile], _OF_FILTER[tile]).astype("float32")
    return (both_ways @ filters.transpose(0, 1, 3, 2).reshape(9, -1)).reshape(-1, filters.shape[3], filters.shape[2])


def transform_weights(weights: np.ndarray, algorithm: str, shape: Sequence[int]) -> np.ndarray:
    if algorithm == PADDED:
        return np.pad(weights, padding(weights.shape, shape))
    return _transform_filters(weights, WINOGRAD[algorithm]) if algorithm in WINOGRAD else weights.transpose(3, 2, 0, 1)
