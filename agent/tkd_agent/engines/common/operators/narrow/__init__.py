"""A kernel on narrow numbers, as tensor expressions. Its product has the loops of one on floats, over words."""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import Any, Callable, Dict, List, Sequence

import numpy as np
from tvm import te

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, tir
from tkd_agent.engines.common.operators.narrow.intrinsics import ROUNDING, dot, saturate, saturate_plainly, word
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Dot, Kernel, Window

PADDED, VALUES = "padded", "values"  # the names of stages


def _rounded(value: Any) -> Any:
    """TVM makes no vectors of its own function that rounds to even."""
    return value + tir.const(ROUNDING, "float32") + tir.const(-ROUNDING, "float32")


_FUNCTIONS: Dict[str, Callable[..., Any]] = {
    "add": tir.Add, "mul": tir.Mul, "div": tir.Div, "max": tir.Max, "min": tir.Min, "round": _rounded,
    "erf": tir.erf, "sigmoid": tir.sigmoid, "tanh": tir.tanh,
}  # fmt: skip


def compute(kernel: Kernel, inputs: Sequence[Any]) -> Any:
    """Returns the kernel's result."""
    window = kernel.window
    reduced = _reduction(window, kernel.shape, *inputs[: window.inputs]) if window else None
    operands = inputs[window.inputs :] if window else inputs
    if reduced is not None and kernel.terms[kernel.result].operator == "window" and _dtype(reduced) == kernel.dtype:
        return reduced

    def element(*at: Any) -> Any:
        @lru_cache(maxsize=None)
        def value(number: int) -> Any:
            operator, of = kernel.terms[number]
            if operator == "number":
                return operands[-1][of[0]]
            if operator in ("window", "operand"):
                return _as_float(_broadcast(operands[of[0]] if of else reduced, at))
            return _FUNCTIONS[operator](*map(value, of))

        return value(kernel.result)

    def packed(n: Any, k: Any, y: Any, x: Any) -> Any:
        size, last = np.dtype(kernel.dtype).itemsize, kernel.packed_channels - 1
        count = WORD_BYTES // size
        parts = (
            _narrowed(element(n, tir.min(k * count + j, last), y, x), kernel.dtype, saturate_plainly)
            for j in range(min(count, last + 1))
        )
        return _joined([part.astype(f"uint{8 * size}").astype("int32") for part in parts], size)

    if kernel.packed_channels:
        return te.compute(kernel.shape, packed, "result")
    # Ansor would take a last stage that broadcasts two operands for a product, and tile it too.
    values = te.compute(kernel.shape, element, VALUES)
    to_byte = saturate if window else saturate_plainly  # any float at all may come to a kernel with no window
    return te.compute(kernel.shape, lambda *at: _narrowed(values(*at), kernel.dtype, to_byte), "result")


def _joined(parts: Sequence[Any], size: int) -> Any:
    """Returns the word of some elements of so many bytes, which have been widened with zeros."""
    return reduce(tir.bitwise_or, (part << (8 * size * place) for place, part in enumerate(parts)))


def _dtype(tensor: Any) -> str:
    return dtype_of(tensor(*[0] * len(tensor.shape)))


def _broadcast(tensor: Any, at: Sequence[Any]) -> Any:
    """Axes are matched from the last. One that the tensor has only one place along is not followed."""
    sizes = list(map(int, tensor.shape))
    indices = [*[0] * len(sizes), *at][len(at) :]
    return tensor(*(index if size > 1 else 0 for size, index in zip(sizes, indices)))


def _as_float(element: Any) -> Any:
    if dtype_of(element) == "uint16":
        return tir.reinterpret("float32", element.astype("int32") << 16)
    return element.astype("int32").astype("float32") if "int" in dtype_of(element) else element


def _narrowed(value: Any, dtype: str, to_byte: Callable[[Any, str], Any]) -> Any:
    if dtype == "float32":
        return value
    if dtype == "uint16":
        return ((tir.reinterpret("int32", value) + 0x8000) >> 16).astype(dtype)
    return to_byte(value, dtype)


def _reduction(window: Window, shape: Sequence[int], x: Any, weights: Any = None) -> Any:
    """Ansor can pack a weight only if no axis has a digit in its name."""
    dtype = _dtype(x)
    if window.dot and window.kind == "depthwise":
        return _depthwise_by_words(window, window.dot, shape, x, weights)
    notes = {"layout_free_placeholders": [weights]} if HAS_RELAY and window.dot else {}
    if not window.sizes:
        assert window.dot
        k, step = te.reduce_axis((0, weights.shape[0]), "k"), WORD_BYTES // np.dtype(dtype).itemsize
        kind = window.dot

        def entry(*at: Any) -> Any:
            return te.sum(dot(kind, word(_broadcast(x, (*at[:-1], k * step))), weights[k, at[-1]]), k)

        names = list("ijabcdefgh"[: len(shape)])
        return te.compute(shape, entry, f"product_{kind.value}", attrs=notes, varargs_names=names)

    image = _image(window, x)
    extents = (*window.sizes, weights.shape[2]) if window.dot else window.sizes
    taps = [te.reduce_axis((0, extent), name) for extent, name in zip(extents, ("ry", "rx", "rc"))]

    def element(n: Any, y: Any, x: Any, f: Any) -> Any:
        places = zip((y, x), window.strides, taps, window.dilations)
        row, column = (place * stride + tap * dilation for place, stride, tap, dilation in places)
        read = image(n, row, column, taps[2] if window.dot else f)
        if window.dot:
            return te.sum(dot(window.dot, read, weights[(*taps, f)]), taps)
        if window.kind == "depthwise":
            return te.sum(read * weights[(*taps, f)], taps)
        return {"max": te.max, "min": te.min, "sum": te.sum}[window.kind](read, taps)

    return te.compute(shape, element, f"{window.kind}_{window.dot.value if window.dot else dtype}", attrs=notes)


def _depthwise_by_words(window: Window, kind: Dot, shape: Sequence[int], image: Any, weights: Any) -> Any:
    """The padded image has, for each row of the result, words of the pixels that lie above each other."""
    top, left, _, right = window.pads
    batch, height, width, channels = map(int, image.shape)

    def gathered(n: Any, y: Any, column: Any, channel: Any) -> Any:
        def byte(number: int) -> Any:
            row = y * window.strides[0] + number * window.dilations[0] - top
            is_inside = tir.all(row >= 0, row < height, column >= left, column < left + width)
            element = image[n, row, column - left, channel].astype("uint8").astype("int32")
            return tir.if_then_else(is_inside, element, window.filling % 256)

        return _joined(list(map(byte, range(window.sizes[0]))), 1)

    padded = te.compute((batch, shape[1], left + width + right, channels), gathered, PADDED)
    ry, rx = te.reduce_axis((0, 1), "ry"), te.reduce_axis((0, window.sizes[1]), "rx")  # as in floats

    def element(n: Any, y: Any, x: Any, f: Any) -> Any:
        pixels = padded[n, y + ry, x * window.strides[1] + rx * window.dilations[1], f]
        return te.sum(dot(kind, pixels, weights[ry, rx, f]), [ry, rx])

    return te.compute(shape, element, f"depthwise_{kind.value}")


def _image(window: Window, x: Any) -> Callable[..., Any]:
    """Returns what a window reads at a pixel and a channel: a word for a product, a byte for a maximum, or a float."""
    dtype, (top, left, bottom, right) = _dtype(x), window.pads
    size: int = np.dtype(dtype).itemsize
    if window.dot:
        step, byte = WORD_BYTES // size, window.filling if window.dot != Dot.BFLOAT16 else 0
        filling = tir.const(int.from_bytes(bytes([byte % 256] * WORD_BYTES), "little", signed=True), "int32")
    elif window.kind == "max" and size == 1:
        step, filling = 1, tir.const(window.filling, dtype)
    else:
        real = float(np.uint32(window.filling << 16).view(np.float32) if size == 2 else window.filling)
        step, filling = 1, tir.const(max(real, float(np.finfo(np.float32).min)), "float32")

    def arranged(n: Any, row: Any, column: Any, channel: Any) -> List[Any]:
        return [n, channel, row, column] if window.is_planar else [n, row, column, channel]

    def read(n: Any, row: Any, column: Any, channel: Any) -> Any:
        element = x(*arranged(n, row, column, channel * step))
        return word(element) if step > 1 else _as_float(element) if dtype_of(filling) == "float32" else element

    if not any(window.pads):
        return read
    axes = arranged(0, 1, 2, 3)
    batch, height, width, channels = (int(x.shape[axes.index(axis)]) for axis in range(4))

    def bordered(*at: Any) -> Any:
        n, row, column, channel = (at[axes.index(axis)] for axis in range(4))
        is_inside = tir.all(row >= top, row < top + height, column >= left, column < left + width)
        return tir.if_then_else(is_inside, read(n, row - top, column - left, channel), filling)

    padded = te.compute(
        arranged(batch, top + height + bottom, left + width + right, channels // step), bordered, PADDED
    )
    return lambda *at: padded(*arranged(*at))
