"""The reduction that a kernel on narrow numbers begins with. A product has the loops of one on floats, over words."""

from __future__ import annotations

from typing import Any, Callable, List, Sequence

import numpy as np
from tvm import te

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, tir
from tkd_agent.engines.common.operators.narrow import intrinsics
from tkd_agent.engines.common.operators.narrow.elements import as_float, broadcast, joined, type_of, widened
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Dot, Window
from tkd_agent.gpu.formula import DOT

PADDED = "padded"  # the name of the stage that a reduction reads, if it does not read the input itself


class Reduction:
    """A GPU's product always reads a stage, since what it copies to shared memory must be whole words."""

    def __init__(self, window: Window, shape: Sequence[int], on_gpu: bool, x: Any, weights: Any = None) -> None:
        self._window, self._shape, self._on_gpu, self._x, self._weights = window, shape, on_gpu, x, weights
        self._size: int = np.dtype(type_of(x)).itemsize
        self._step = WORD_BYTES // self._size if window.dot else 1  # the elements that are read at once
        self._name = f"{window.kind}_{window.dot.value if window.dot else type_of(x)}"
        # Ansor can pack such a weight only if no axis has a digit in its name.
        self._notes = {"layout_free_placeholders": [weights]} if HAS_RELAY and window.kind == "product" else {}

    def compute(self) -> Any:
        if self._window.kind == "depthwise" and self._window.dot:
            return self._depthwise_by_words()
        return self._over_an_image() if self._window.sizes else self._matrix_product()

    def _dot(self, first: Any, second: Any) -> Any:
        assert self._window.dot
        if self._on_gpu:
            return tir.call_pure_extern("int32", DOT, first, second)
        return intrinsics.dot(self._window.dot, first, second)

    def _word(self, *at: Any) -> Any:
        """The last index counts words."""
        *outer, first = *at[:-1], at[-1] * self._step
        if self._on_gpu:
            return joined([widened(broadcast(self._x, (*outer, first + n)), 1) for n in range(self._step)], 1)
        return intrinsics.word(broadcast(self._x, (*outer, first)))

    def _matrix_product(self) -> Any:
        k, read = te.reduce_axis((0, self._weights.shape[0]), "k"), self._word
        if self._on_gpu:
            read = te.compute((*self._shape[:-1], self._weights.shape[0]), lambda *at: self._word(*at), PADDED)

        def element(*at: Any) -> Any:
            return te.sum(self._dot(read(*at[:-1], k), self._weights[k, at[-1]]), k)

        names = list("ijabcdefgh"[: len(self._shape)])
        return te.compute(self._shape, element, self._name, attrs=self._notes, varargs_names=names)

    def _over_an_image(self) -> Any:
        window, weights, image = self._window, self._weights, self._image()
        extents = (*window.sizes, weights.shape[2]) if window.dot else window.sizes
        taps = [te.reduce_axis((0, extent), name) for extent, name in zip(extents, ("ry", "rx", "rc"))]

        def element(n: Any, y: Any, x: Any, f: Any) -> Any:
            places = zip((y, x), window.strides, taps, window.dilations)
            row, column = (place * stride + tap * dilation for place, stride, tap, dilation in places)
            read = image(n, row, column, taps[2] if window.dot else f)
            if window.dot:
                return te.sum(self._dot(read, weights[(*taps, f)]), taps)
            if window.kind == "depthwise":
                return te.sum(read * weights[(*taps, f)], taps)
            return {"max": te.max, "min": te.min, "sum": te.sum}[window.kind](read, taps)

        return te.compute(self._shape, element, self._name, attrs=self._notes)

    def _filling(self) -> Any:
        """Returns the border, in the type in which the window reads: a word, a byte for a maximum, or else a float."""
        window = self._window
        if window.dot:
            byte = 0 if window.dot == Dot.BFLOAT16 else window.filling % 256
            return tir.const(int.from_bytes(bytes([byte] * WORD_BYTES), "little", signed=True), "int32")
        if window.kind == "max" and self._size == 1:
            return tir.const(window.filling, type_of(self._x))
        real = float(np.uint32(window.filling << 16).view(np.float32) if self._size == 2 else window.filling)
        return tir.const(max(real, float(np.finfo(np.float32).min)), "float32")

    def _image(self) -> Callable[..., Any]:
        """Returns what the window reads at an image, a row, a column and a channel."""
        window, x, filling, (top, left, bottom, right) = self._window, self._x, self._filling(), self._window.pads

        def arranged(n: Any, row: Any, column: Any, channel: Any) -> List[Any]:
            return [n, channel, row, column] if window.is_planar else [n, row, column, channel]

        def read(*at: Any) -> Any:
            if self._step > 1:
                return self._word(*at)
            return as_float(x(*arranged(*at))) if dtype_of(filling) == "float32" else x(*arranged(*at))

        if not any(window.pads) and not (self._on_gpu and window.inputs > 1):
            return read
        axes = arranged(0, 1, 2, 3)
        batch, height, width, channels = (int(x.shape[axes.index(axis)]) for axis in range(4))

        def bordered(*at: Any) -> Any:
            n, row, column, channel = (at[axes.index(axis)] for axis in range(4))
            is_inside = tir.all(row >= top, row < top + height, column >= left, column < left + width)
            return tir.if_then_else(is_inside, read(n, row - top, column - left, channel), filling)

        shape = arranged(batch, top + height + bottom, left + width + right, channels // self._step)
        padded = te.compute(shape, bordered, PADDED)
        return lambda *at: padded(*arranged(*at))

    def _depthwise_by_words(self) -> Any:
        """The padded image has, for each row of the result, words of the pixels that lie above each other."""
        window, image, (top, left, _, right) = self._window, self._x, self._window.pads
        batch, height, width, channels = map(int, image.shape)

        def gathered(n: Any, y: Any, column: Any, channel: Any) -> Any:
            def byte(number: int) -> Any:
                row = y * window.strides[0] + number * window.dilations[0] - top
                is_inside = tir.all(row >= 0, row < height, column >= left, column < left + width)
                return tir.if_then_else(
                    is_inside, widened(image[n, row, column - left, channel], 1), window.filling % 256
                )

            return joined(list(map(byte, range(window.sizes[0]))), 1)

        padded = te.compute((batch, self._shape[1], left + width + right, channels), gathered, PADDED)
        ry, rx = te.reduce_axis((0, 1), "ry"), te.reduce_axis((0, window.sizes[1]), "rx")  # as in floats

        def element(n: Any, y: Any, x: Any, f: Any) -> Any:
            pixels = padded[n, y + ry, x * window.strides[1] + rx * window.dilations[1], f]
            return te.sum(self._dot(pixels, self._weights[ry, rx, f]), [ry, rx])

        return te.compute(self._shape, element, self._name)
