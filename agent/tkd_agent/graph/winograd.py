"""The parts of Winograd's 3x3 convolution that need no TVM: its grid of tiles, and the transform of its filters."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Tuple, TypeVar

import numpy as np

Index = TypeVar("Index")

# The names by which a schedule knows the stages of a transform: a tile after one matrix, and after both.
HALF_TRANSFORMED, TRANSFORMED = "rows", "columns"
BY_PLANES, BY_PLACES = "planes", "places"  # and a transformed input, by its outermost axis

# By the side of an output tile, for the interpolation points of Winograd's other two transforms.
_OF_FILTER = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
TILES = tuple(_OF_FILTER)


class Grid(NamedTuple):
    """The square tiles that cover a convolution's output."""

    tile: int
    batch: int
    rows: int
    columns: int
    top: int  # the convolution's padding
    left: int
    by_places: bool = False  # the transformed tensors are [place, plane, channel], and not [plane, place, channel]

    @classmethod
    def over(cls, output: Sequence[int], tile: int, top: int, left: int) -> Grid:
        batch, height, width, _ = output
        return cls(tile, batch, -(-height // tile), -(-width // tile), top, left)

    @property
    def planes(self) -> int:
        """The product is a batch of this many matrices."""
        return (self.tile + 2) ** 2

    @property
    def places(self) -> int:
        """These are the product's rows. A few idle ones cost less than a count, such as 49, that no tile divides."""
        places = self.batch * self.rows * self.columns
        return places if places < 7 else min(-(-places // tile) * tile for tile in (4, 5, 6))

    def order(self, plane: Index, place: Index, channel: Index) -> Tuple[Index, Index, Index]:
        """Puts the sizes or the indices of a transformed tensor in the order of its axes. It also undoes that."""
        return (place, plane, channel) if self.by_places else (plane, place, channel)


def transform_filters(filters: np.ndarray, tile: int) -> np.ndarray:
    """Takes filters in HWIO, and gives them as [plane, output, input]."""
    _, _, inputs, outputs = filters.shape
    rows_and_columns = np.kron(_OF_FILTER[tile], _OF_FILTER[tile]).astype("float32")
    return (rows_and_columns @ filters.transpose(0, 1, 3, 2).reshape(9, -1)).reshape(-1, outputs, inputs)
