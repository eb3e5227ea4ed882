"""A kernel on narrow numbers, as tensor expressions: its window, its arithmetic in float32, and its rounding."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Dict, Sequence

import numpy as np
from tvm import te

from tkd_agent.engines.common.dialect import tir
from tkd_agent.engines.common.operators.narrow.elements import as_float, broadcast, joined, type_of, widened
from tkd_agent.engines.common.operators.narrow.intrinsics import ROUNDING, saturate, saturate_plainly
from tkd_agent.engines.common.operators.narrow.windows import Reduction
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Kernel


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
    reduced = Reduction(window, kernel.shape, kernel.on_gpu, *inputs[: window.inputs]).compute() if window else None
    operands = inputs[window.inputs :] if window else inputs
    if reduced is not None and kernel.terms[kernel.result].operator == "window" and type_of(reduced) == kernel.dtype:
        return reduced

    def element(*at: Any) -> Any:
        @lru_cache(maxsize=None)
        def value(number: int) -> Any:
            operator, of = kernel.terms[number]
            if operator == "number":
                return operands[-1][of[0]]
            if operator in ("window", "operand"):
                return as_float(broadcast(operands[of[0]] if of else reduced, at))
            return _FUNCTIONS[operator](*map(value, of))

        return value(kernel.result)

    def packed(n: Any, k: Any, y: Any, x: Any) -> Any:
        size, last = np.dtype(kernel.dtype).itemsize, kernel.packed_channels - 1
        count = WORD_BYTES // size
        parts = (
            _narrowed(element(n, tir.min(k * count + j, last), y, x), kernel.dtype, saturate_plainly)
            for j in range(min(count, last + 1))
        )
        return joined([widened(part, size) for part in parts], size)

    if kernel.packed_channels:
        return te.compute(kernel.shape, packed, "result")
    # Ansor would take a last stage that broadcasts two operands for a product, and tile it too.
    values = te.compute(kernel.shape, element, "values")
    to_byte = saturate_plainly if kernel.on_gpu else saturate
    return te.compute(kernel.shape, lambda *at: _narrowed(values(*at), kernel.dtype, to_byte), "result")


def _narrowed(value: Any, dtype: str, to_byte: Callable[[Any, str], Any]) -> Any:
    if dtype == "float32":
        return value
    if dtype == "uint16":
        return ((tir.reinterpret("int32", value) + 0x8000) >> 16).astype(dtype)
    return to_byte(value, dtype)
