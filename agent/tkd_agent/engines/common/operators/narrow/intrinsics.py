"""The operators on narrow numbers that TVM makes vectors of, and the pass that lowers them for one processor.

With them, a product of narrow numbers has the tilings of one of floats: a word of the input is broadcast, and a vector
of weights has a word for each channel.
"""

from __future__ import annotations

from typing import Any, Collection, Dict, Set

import numpy as np
import tvm

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, map_nodes, tir
from tkd_agent.engines.common.expressions import called
from tkd_agent.engines.common.operators.narrow import dots, saturation
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Dot

# A float of this size has no fraction, and its low byte is 0, so it then holds whatever is added to it, rounded.
ROUNDING = 1.28e7  # TVM writes only seven digits into a GPU's kernel

_WORD, _SATURATE = "word", "saturate"
_DOTS = {f"dot_{kind.value}": kind for kind in Dot}
_PURE = 1  # the effect of a call that only computes


def register() -> None:
    """Defines the operators. A process does this once."""
    for name in (_WORD, _SATURATE, *_DOTS):
        tvm.ir.register_op_attr(f"tkd.{name}", "TVectorizable", True)
        tvm.ir.register_op_attr(f"tkd.{name}", "TCallEffectKind", tir.IntImm("int32", _PURE) if HAS_RELAY else _PURE)


def _call(dtype: str, name: str, *operands: Any) -> Any:
    return tir.call_intrin(dtype, tvm.ir.Op.get(f"tkd.{name}"), *operands)


def word(element: Any) -> Any:
    """Returns the word that begins with an element of one of the kernel's inputs."""
    return _call("int32", _WORD, element)


def dot(kind: Dot, first: Any, second: Any) -> Any:
    """Returns the dot product of two words. It must be added straight to a sum."""
    return _call("float32" if kind == Dot.BFLOAT16 else "int32", f"dot_{kind.value}", first, second)


def saturate(value: Any, dtype: str) -> Any:
    """Returns the byte that is nearest to a float, which must be under 2^31."""
    return _call(dtype, _SATURATE, value)


def saturate_plainly(value: Any, dtype: str) -> Any:
    """Does the same with TVM's own operators, for one element or a vector."""
    limits, lanes = np.iinfo(dtype), _lanes(value)
    numbers = (tir.const(float(each), "float32") for each in (limits.min, limits.max, ROUNDING))
    least, most, rounding = (tir.Broadcast(each, lanes) if lanes > 1 else each for each in numbers)
    bits = tir.reinterpret(_vector("int32", lanes), tir.Min(tir.Max(value, least), most) + rounding)
    return bits.astype(_vector(dtype, lanes))


def _lanes(expression: Any) -> int:
    return int(dtype_of(expression).partition("x")[2] or 1)


def _vector(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def _load_words(load: Any) -> Any:
    buffer, (index,), lanes = load.buffer if HAS_RELAY else load.source, load.indices, _lanes(load)
    count = WORD_BYTES * 8 // tvm.DataType(dtype_of(load)).bits

    def words(first: Any, lanes: int) -> Any:
        elements = tir.BufferLoad(buffer, [tir.Ramp(first, tir.const(1, dtype_of(first)), count * lanes)])
        return tir.reinterpret(_vector("int32", lanes), elements)

    if lanes == 1:
        return words(index, 1)
    if isinstance(index, tir.Ramp) and isinstance(index.stride, tir.IntImm) and int(index.stride) == count:
        return words(index.base, lanes)
    places = [tir.const(lane, "int32") for lane in range(lanes)]
    return tir.Shuffle([words(tir.Shuffle([index], [place]), 1) for place in places], places)


class _Lowering:
    """Puts calls of LLVM's own functions in one kernel, and notes which those are."""

    def __init__(self, instructions: Collection[str]) -> None:
        self._instructions = instructions
        self.products: Dict[Dot, Set[int]] = {}  # the numbers of lanes
        self._saturations: Set[int] = set()

    def call(self, call: Any) -> Any:
        name, lanes = called(call), 1
        if name in (_SATURATE, *_DOTS):
            lanes = _lanes(call)
        if name in _DOTS:
            self.products.setdefault(_DOTS[name], set()).add(lanes)
        if name != _SATURATE:
            return _load_words(call.args[0]) if name == _WORD else call
        dtype = dtype_of(call).partition("x")[0]
        if not saturation.has_form(dtype, lanes, self._instructions):
            return saturate_plainly(call.args[0], dtype)
        self._saturations.add(lanes)
        return tir.call_pure_extern(dtype_of(call), saturation.function_name(lanes), call.args[0])

    def store(self, store: Any) -> Any:
        total = store.value
        product = total.b if isinstance(total, tir.Add) else None
        if type(product).__name__ != "Call" or called(product) not in _DOTS:
            return store
        name = dots.function_name(_DOTS[called(product)], _lanes(total))
        summed = tir.call_pure_extern(dtype_of(total), name, total.a, *product.args)  # type: ignore[union-attr]
        return tir.BufferStore(store.buffer, summed, store.indices)

    def text(self) -> str:
        modules = [dots.module(kind, sorted(lanes), self._instructions) for kind, lanes in self.products.items()]
        if self._saturations:
            modules.append(saturation.module(sorted(self._saturations), self._instructions))
        return "\n".join(modules)


def lower(instructions: Collection[str]) -> Any:
    """Returns the pass for a processor with those extensions. It must follow the making of vectors."""

    def run(function: Any, module: Any, context: Any) -> Any:
        lowering, names = _Lowering(instructions), tir if HAS_RELAY else tvm.ir
        body = map_nodes(function.body, names.Call, lowering.call)
        if lowering.products:
            body = map_nodes(body, tir.BufferStore, lowering.store)
        if text := lowering.text():
            body = tir.AttrStmt(tir.const(0, "int32"), "pragma_import_llvm", names.StringImm(text), body)
        return function.with_body(body)

    return tir.transform.prim_func_pass(run, opt_level=0)
