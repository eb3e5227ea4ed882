"""The reductions that begin a kernel on narrow numbers: products of words, depthwise convolutions and pools."""

from __future__ import annotations

import math
from typing import Any, Optional, Tuple

import numpy as np
from msgspec.structs import replace

from tkd_agent.frontend.narrow.arithmetic import KernelWriter, Linear
from tkd_agent.frontend.narrow.grids import BFLOAT16, Grid, is_marked
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Dot, Window
from tkd_agent.frontend.narrow.storage import NHWC, Storage
from tkd_agent.frontend.rewriting.editor import attribute
from tkd_agent.frontend.rewriting.kinds import POOLS, is_dense, is_depthwise
from tkd_core.hardware.device import has_dot_product

_LANES = 16
_EXTREMES = {"ReduceMax": "max", "ReduceMin": "min"}
_PARTS, _WIDTH = 4, 64  # in which the extremes of a whole tensor are first found


def has_window(storage: Storage, node: Any) -> bool:
    """Says whether a node can begin a kernel, now that it is known how its input is stored."""
    editor = storage.editor
    if not node.input or not storage[node.input[0]].grid or not editor.shape(node.output[0]):
        return False
    rank = len(storage.shape(node.input[0]))
    if node.op_type in POOLS:
        return rank == 4 and len(node.output) == 1
    if node.op_type not in ("Conv", "MatMul") or not is_marked(node):
        return False
    is_float = editor.constant(node.input[1]).dtype.kind == "f"
    if is_float != (storage[node.input[0]].grid == BFLOAT16):
        return False
    return rank > 1 if node.op_type == "MatMul" else is_dense(editor, node) or is_depthwise(editor, node)


def begin_kernel(storage: Storage, node: Any) -> KernelWriter:
    """Returns a kernel in which the node's result is defined."""
    is_matrix, grid = node.op_type == "MatMul", storage[node.input[0]].grid
    writer = KernelWriter(storage, tuple(range(len(storage.shape(node.output[0])))) if is_matrix else NHWC)
    assert grid
    if node.op_type in POOLS:
        value = _pool(storage, writer, node, grid)
    else:
        levels, *biases, scales = map(storage.editor.constant, node.input[1:])
        levels = levels if is_matrix else levels.transpose(2, 3, 1, 0)
        is_product = is_matrix or is_dense(storage.editor, node)
        sums = (_product if is_product else _depthwise)(storage, writer, node, levels, grid)
        totals = levels.sum(axis=tuple(range(levels.ndim - 1)), dtype=float)
        scales = scales.astype(float) * (grid.step or 1)
        offset = sum(biases) - storage.zero(grid) * totals * scales
        value = Linear(sums, scales[0] if np.ptp(scales) == 0 else scales, offset)
    writer.define(node.output[0], value)
    return writer


def _window(kind: Any, node: Any, sizes: Tuple[int, ...], filling: int) -> Window:
    stated = {name: tuple(given) for name in ("strides", "dilations", "pads") if (given := attribute(node, name))}
    window = Window(kind, sizes, **stated)  # type: ignore[arg-type]
    return replace(window, filling=filling) if any(window.pads) else window


def _depthwise(storage: Storage, writer: KernelWriter, node: Any, levels: np.ndarray, grid: Grid) -> int:
    """A dot product takes a column of the window, if a word holds it. Otherwise floats are multiplied, exactly."""
    window, filters = _window("depthwise", node, levels.shape[:2], storage.zero(grid)), levels[:, :, 0]
    fits = grid != BFLOAT16 and np.array_equal(filters, filters.astype(np.int8))
    if fits and 2 < len(filters) <= WORD_BYTES and storage.device.kind == "cpu" and has_dot_product(storage.device):
        window = replace(window, dot=_dot(storage, filters))
        filters = _words(filters.astype(np.int8).transpose(1, 0, 2)).transpose(1, 0, 2)
    else:
        filters = filters.astype(np.float32)
    return writer.begin(window, [storage.in_order(node.input[0], NHWC), storage.editor.add_constant(filters)])


def _dot(storage: Storage, weights: np.ndarray) -> Dot:
    if not storage.is_signed:
        return Dot.UNSIGNED
    return Dot.SIGNED if weights.min() == -128 else Dot.SYMMETRIC


def _product(storage: Storage, writer: KernelWriter, node: Any, levels: np.ndarray, grid: Grid) -> int:
    """Weights with a zero point may not fit signed bytes. They are shifted, and the input's sum makes up for it."""
    editor, (x, is_planar) = storage.editor, _whole_words(storage, node.input[0], writer, grid)
    window = replace(_window("product", node, levels.shape[:-2], storage.zero(grid)), is_planar=is_planar)
    if grid == BFLOAT16:
        halves = ((np.ascontiguousarray(levels).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        return writer.begin(replace(window, dot=Dot.BFLOAT16), [x, editor.add_constant(_words(halves))])

    def product(writer: KernelWriter, weights: np.ndarray) -> int:
        words = editor.add_constant(_words(weights.astype(np.int8)))
        return writer.begin(replace(window, dot=_dot(storage, weights)), [x, words])

    columns = levels.reshape(-1, levels.shape[-1])
    shifts = np.maximum(columns.max(axis=0) - 127, 0) + np.minimum(columns.min(axis=0) + 128, 0)
    sums = product(writer, levels - shifts)
    if not shifts.any():
        return sums
    summing, places = KernelWriter(storage, writer.order), storage.shape(node.output[0], writer.order)[:-1]
    ones = product(summing, np.ones((*levels.shape[:-1], _LANES)))
    totals = editor.add_slice(summing.emit((*places, _LANES), "float32", ones, node.output[0]), [len(places)], [0], [1])
    return writer.exact(writer.add(Linear(sums), Linear(writer.operand(totals), shifts)))


def _whole_words(storage: Storage, name: str, writer: KernelWriter, grid: Grid) -> Tuple[str, bool]:
    """Returns a product's input with whole words of channels, and whether it is planar."""
    if storage[name].is_planar:
        return storage[name].name, True
    x, (*places, channels) = storage.in_order(name, writer.order), storage.shape(name, writer.order)
    dtype = np.dtype(storage.dtype(grid))
    if missing := -channels % (WORD_BYTES // dtype.itemsize):
        zeros = storage.editor.add_constant(np.zeros((*places, missing), dtype))
        x = storage.editor.add("Concat", [x, zeros], axis=len(places))
    return x, False


def _words(weights: np.ndarray) -> np.ndarray:
    """Packs neighbours along the last axis but one, which is filled up with zeros."""
    by_column = np.moveaxis(weights, -2, -1)
    missing = -by_column.shape[-1] % (WORD_BYTES // weights.itemsize)
    padded = np.ascontiguousarray(np.pad(by_column, [(0, 0)] * (weights.ndim - 1) + [(0, missing)]))
    return np.moveaxis(padded.view(np.int32), -1, -2)


def _pool(storage: Storage, writer: KernelWriter, node: Any, grid: Grid) -> Linear:
    x, image = storage.in_order(node.input[0], NHWC), storage.shape(node.input[0])[2:]
    sizes = tuple(attribute(node, "kernel_shape", image))
    if node.op_type == "MaxPool":
        least = 0xFF80 if grid == BFLOAT16 else int(np.iinfo(storage.dtype(grid)).min)  # the first is minus infinity
        return writer.on_grid(writer.begin(_window("max", node, sizes, least), [x]), grid)
    window, count = _window("sum", node, sizes, storage.zero(grid)), math.prod(sizes)
    each, counts = writer.on_grid(writer.begin(window, [x]), grid), np.array(count)
    if any(window.pads) and not attribute(node, "count_include_pad", 0):
        places = zip(storage.shape(node.output[0])[2:], window.strides, window.pads, sizes, image)
        starts = [(np.arange(n) * stride - pad, size, end) for n, stride, pad, size, end in places]
        rows, columns = (np.minimum(first + size, end) - np.maximum(first, 0) for first, size, end in starts)
        counts = np.multiply.outer(rows, columns)[..., None]
    return Linear(each.term, each.scale / counts, each.offset * count / counts)


def partial_extremes(storage: Storage, node: Any) -> Optional[str]:
    """Returns a small tensor with the same extreme, if a node finds that of a large one, as dynamic quantisation does.

    An engine would go through the elements one by one, on one core.
    """
    name = node.input[0] if node.op_type in _EXTREMES else ""
    size, result = math.prod(storage.shape(name)), storage.editor.shape(node.output[0])
    if size <= _PARTS * _WIDTH or size % (_PARTS * _WIDTH) or result != () or storage[name].grid:
        return None
    rows, writer = size // (_PARTS * _WIDTH), KernelWriter(storage, NHWC)
    parts = storage.editor.add_reshape(storage[name].name, [1, _PARTS, rows, _WIDTH])
    extremes = writer.begin(Window(_EXTREMES[node.op_type], (1, rows)), [parts])  # type: ignore[arg-type]
    return writer.emit((1, _PARTS, 1, _WIDTH), "float32", extremes, node.output[0])
