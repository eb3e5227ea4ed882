"""Which other algorithms a convolution or a matrix product is offered, and what each one computes.

An algorithm is a recipe: it reshapes the operands, multiplies them in another form, and reshapes the result back.
Each engine only has to spell those few steps in its own operators.
"""

from __future__ import annotations

import math
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple, Union

from tkd_agent.bands.footprint import has_few_weights
from tkd_agent.graph import winograd
from tkd_agent.graph.weights import CHANNELS_FIRST, WINOGRAD
from tkd_core.hardware.device import Device

Shape = Tuple[int, ...]

DIRECT, UNTUNED, PADDED, SPLIT = "direct", "untuned", "padded", "split"

_FEWEST_CHANNELS = 8  # below that, Winograd's transforms cost more than any product could save
_FEWEST_ROWS = 11  # that are worth padding
_WORTH_TURNING = 0.8  # channels go first if they fill less than this share of what the columns would
_MOST_PARTS, _SHORTEST_PART = 16, 32  # of a split reduction, and in products
_GPU_GRAIN = 16  # a GPU pads an extent to a multiple of this, unless it has a tile of about that size


class Geometry(NamedTuple):
    """How a convolution's window moves."""

    strides: Shape
    padding: Shape  # top, left, bottom and right
    dilation: Shape


class Product(NamedTuple):
    """A matrix product, or with a `geometry`, a convolution of an NHWC image by HWIO filters in one group."""

    operands: Tuple[int, int]  # their positions among the function's inputs
    first: Shape
    second: Shape
    result: Shape
    geometry: Optional[Geometry] = None
    transposed: bool = False  # the second matrix has a row for each column of the result
    channels_first: bool = False  # the image is NCHW, and the filters are OIHW
    rows_first: bool = False  # in a batch of products, the first operand and the result have the rows outermost
    parts: int = 1  # of its reduction. With several, the result has a first axis for them
    dtype: str = "float32"


class Pad(NamedTuple):
    """Adds zeros at the end of each axis."""

    shape: Shape


class Crop(NamedTuple):
    """Keeps the start of each axis."""

    shape: Shape


class Relayout(NamedTuple):
    """Reorders an image's axes, as from NHWC to NCHW."""

    source: str
    target: str

    @property
    def axes(self) -> List[int]:
        return [self.source.index(axis) for axis in self.target]


class WinogradInput(NamedTuple):
    """Cuts an image into overlapping tiles, and transforms each. `shape` is the result's."""

    grid: winograd.Grid
    shape: Shape


class WinogradOutput(NamedTuple):
    """Transforms the tiles' products, and joins them into an image of that shape."""

    grid: winograd.Grid
    shape: Shape


class SumOfParts(NamedTuple):
    """Adds up the results of a reduction's parts."""

    shape: Shape


Transform = Union[Pad, Crop, Relayout, WinogradInput, WinogradOutput, SumOfParts]


class Recipe(NamedTuple):
    """The steps of one algorithm. Whatever was fused after the product comes after `of_result`."""

    of_first: Optional[Transform]
    of_second: Optional[Transform]  # for an operand that is computed at every run
    weights: Optional[Shape]  # for a constant one, which a WeightTransform brings to this shape once
    product: Product
    of_result: Transform


def recipes_for(product: Product, constant: bool, device: Device) -> Dict[str, Recipe]:
    """Returns the algorithms besides the direct one, by name. `constant` says whether the second operand is."""
    recipes: Dict[str, Optional[Recipe]] = {}
    if product.geometry and constant and _suits_winograd(product, product.geometry):
        # The larger tile's transforms magnify rounding errors by more than half precision can spare.
        tiles = {name: tile for name, tile in WINOGRAD.items() if product.dtype == "float32" or tile == 2}
        recipes.update((name, _winograd(product, product.geometry, tile, device)) for name, tile in tiles.items())
    if device.kind == "gpu":
        recipes[PADDED] = _padded(product, constant, _gpu_rows, _gpu_columns)
        recipes[SPLIT] = _split(product, device)
    else:
        lanes = device.vector_bytes // 4
        if product.geometry and constant and _suits_channels_first(product, product.geometry, lanes):
            recipes[CHANNELS_FIRST] = _channels_first(product)
        recipes[PADDED] = _padded(product, constant, _padded_rows, lambda columns: _padded_columns(columns, lanes))
    is_offered = product.dtype == "float32" or (product.dtype, device.kind) == ("float16", "gpu")
    return {name: recipe for name, recipe in recipes.items() if recipe and is_offered}


def outputs_to_fill(device: Device) -> int:
    """A product with fewer results than this leaves much of a GPU idle, however it is tiled."""
    return 2 * device.multiprocessors * device.resident_threads


def _suits_winograd(product: Product, geometry: Geometry) -> bool:
    height, width, inputs, outputs = product.second
    is_dense = max(geometry.strides + geometry.dilation) == 1
    return (height, width) == (3, 3) and is_dense and min(inputs, outputs) >= _FEWEST_CHANNELS


def _winograd(product: Product, geometry: Geometry, tile: int, device: Device) -> Recipe:
    """On a CPU with few weights, the three kernels can be a chain, if each place's planes lie together.

    A GPU packs no weights, so its filters lie as its threads read them, with the output channels side by side.
    """
    (_, _, inputs, outputs), (top, left, _, _), on_cpu = product.second, geometry.padding, device.kind == "cpu"
    grid = winograd.Grid.over(product.result, tile, top, left)
    filters = (grid.planes, outputs, inputs) if on_cpu else (grid.planes, inputs, outputs)
    sizes = 4 * math.prod(filters), 4 * grid.planes * grid.places * (inputs + outputs)
    grid = grid._replace(by_places=on_cpu and has_few_weights(*sizes, device.l2_bytes))
    windows, sums = (grid.order(grid.planes, grid.places, channels) for channels in (inputs, outputs))
    batched = Product(
        product.operands, windows, filters, sums, transposed=on_cpu, rows_first=grid.by_places, dtype=product.dtype
    )
    return Recipe(WinogradInput(grid, windows), None, filters, batched, WinogradOutput(grid, product.result))


def _split(product: Product, device: Device) -> Optional[Recipe]:
    """Takes the fewest parts whose results fill the device, or else the most that are each long enough."""
    inner, window = product.first[-1], math.prod(product.second[:2]) if product.geometry else 1
    counts = [n for n in range(1, _MOST_PARTS + 1) if inner % n == 0 and window * inner // n >= _SHORTEST_PART] or [1]
    parts = next((n for n in counts if n * math.prod(product.result) >= outputs_to_fill(device)), counts[-1])
    in_parts = product._replace(result=(parts, *product.result), parts=parts)
    return Recipe(None, None, None, in_parts, SumOfParts(product.result)) if parts > 1 else None


def _suits_channels_first(product: Product, geometry: Geometry, lanes: int) -> bool:
    def filled(extent: int) -> float:
        return extent / (math.ceil(extent / lanes) * lanes)

    (_, _, columns, channels), (_, column_stride) = product.result, geometry.strides
    has_window = math.prod(product.second[:2]) > 1  # or turning the image costs more than the whole padded product
    return has_window and column_stride == 1 and filled(channels) < _WORTH_TURNING * filled(columns)


def _channels_first(product: Product) -> Recipe:
    def moved(shape: Shape, relayout: Relayout) -> Shape:
        return tuple(shape[axis] for axis in relayout.axes)

    there, filters = Relayout("NHWC", "NCHW"), moved(product.second, Relayout("HWIO", "OIHW"))
    turned = product._replace(
        first=moved(product.first, there), second=filters, result=moved(product.result, there), channels_first=True
    )
    return Recipe(there, None, filters, turned, Relayout("NCHW", "NHWC"))


def _padded(
    product: Product, constant: bool, rows: Callable[[int], int], columns: Callable[[int], int]
) -> Optional[Recipe]:
    """Tiles must divide their extents, and no good one divides 197 tokens or 255 channels."""
    first, second, result = list(product.first), list(product.second), list(product.result)
    if not product.geometry:
        first[-2] = result[-2] = rows(result[-2])
    second[-2 if product.transposed else -1] = result[-1] = columns(result[-1])
    larger = product._replace(first=tuple(first), second=tuple(second), result=tuple(result))
    if larger == product:
        return None
    return Recipe(
        of_first=Pad(larger.first) if larger.first != product.first else None,
        of_second=Pad(larger.second) if larger.second != product.second and not constant else None,
        weights=larger.second if constant else None,
        product=larger,
        of_result=Crop(product.result),
    )


def _padded_rows(rows: int) -> int:
    has_good_tile = rows < _FEWEST_ROWS or any(rows % tile == 0 for tile in (3, 4, 5))
    return rows if has_good_tile else rows + -rows % 4


def _padded_columns(columns: int, lanes: int) -> int:
    if columns % lanes == 0:
        return columns
    multiple = 2 * lanes if columns > 4 * lanes else lanes
    return columns + -columns % multiple


def _gpu_rows(rows: int) -> int:
    has_good_tile = any(rows % tile == 0 for tile in range(_GPU_GRAIN // 2, 4 * _GPU_GRAIN, 2))
    return rows if rows < _GPU_GRAIN or has_good_tile else rows + -rows % (_GPU_GRAIN // 2)


def _gpu_columns(columns: int) -> int:
    """Its tiles are made of vectors of four."""
    if columns < 4 * _GPU_GRAIN:
        return columns + -columns % 4
    has_good_tile = any(columns % tile == 0 for tile in range(_GPU_GRAIN, 8 * _GPU_GRAIN, 4))
    return columns if has_good_tile else columns + -columns % _GPU_GRAIN
