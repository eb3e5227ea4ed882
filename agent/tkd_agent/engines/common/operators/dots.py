"""The dot product of two words, as an operator that TVM makes vectors of, and the pass that lowers it.

So a product of narrow numbers has the tilings of one of floats: a word of the input is broadcast, and a vector of
weights has a word for each channel.
"""

from __future__ import annotations

from typing import Any, Collection, Dict

import tvm

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, map_nodes, tir
from tkd_agent.engines.common.expressions import called
from tkd_agent.engines.common.operators.dot_instructions import dot_function, dot_module
from tkd_agent.frontend.narrow.kernel import WORD_BYTES, Dot

_WORD = "word"
_DOTS = {f"dot_{kind.value}": kind for kind in Dot}
_PURE = 1  # the effect of a call that only computes


def register() -> None:
    """Defines the operators. A process does this once."""
    for name in (_WORD, *_DOTS):
        tvm.ir.register_op_attr(f"tkd.{name}", "TVectorizable", True)
        tvm.ir.register_op_attr(f"tkd.{name}", "TCallEffectKind", tir.IntImm("int32", _PURE) if HAS_RELAY else _PURE)


def word(element: Any) -> Any:
    """Returns the word that begins with an element of one of the kernel's inputs."""
    return tir.call_intrin("int32", tvm.ir.Op.get(f"tkd.{_WORD}"), element)


def dot(kind: Dot, first: Any, second: Any) -> Any:
    """Returns the dot product of two words."""
    operator = tvm.ir.Op.get(f"tkd.dot_{kind.value}")
    return tir.call_intrin("float32" if kind == Dot.BFLOAT16 else "int32", operator, first, second)


def _lanes(expression: Any) -> int:
    return int(dtype_of(expression).partition("x")[2] or 1)


def _load_words(load: Any) -> Any:
    buffer, (index,), lanes = load.buffer if HAS_RELAY else load.source, load.indices, _lanes(load)
    count = WORD_BYTES * 8 // tvm.DataType(dtype_of(load)).bits

    def words(first: Any, lanes: int) -> Any:
        elements = tir.BufferLoad(buffer, [tir.Ramp(first, tir.const(1, dtype_of(first)), count * lanes)])
        return tir.reinterpret(f"int32x{lanes}" if lanes > 1 else "int32", elements)

    if lanes == 1:
        return words(index, 1)
    if isinstance(index, tir.Ramp) and isinstance(index.stride, tir.IntImm) and int(index.stride) == count:
        return words(index.base, lanes)
    places = [tir.const(lane, "int32") for lane in range(lanes)]
    return tir.Shuffle([words(tir.Shuffle([index], [place]), 1) for place in places], places)


def lower_dots(instructions: Collection[str]) -> Any:
    """Returns the pass for a processor with those extensions. It must follow the making of vectors."""

    def run(function: Any, module: Any, context: Any) -> Any:
        needed: Dict[int, Dot] = {}  # by lanes; a kernel has one kind

        def load(call: Any) -> Any:
            if called(call) in _DOTS:
                needed[_lanes(call)] = _DOTS[called(call)]
            return _load_words(call.args[0]) if called(call) == _WORD else call

        def accumulate(store: Any) -> Any:
            total = store.value
            product = total.b if isinstance(total, tir.Add) else None
            if type(product).__name__ != "Call" or called(product) not in _DOTS:
                return store
            name = dot_function(_DOTS[called(product)], _lanes(total))
            return tir.BufferStore(store.buffer, tir.call_pure_extern(dtype_of(total), name, total.a, *product.args), store.indices)

        body = map_nodes(function.body, tir.Call if HAS_RELAY else tvm.ir.Call, load)
        if needed:
            text = dot_module(next(iter(needed.values())), sorted(needed), instructions)
            body = tir.AttrStmt(tir.const(0, "int32"), "pragma_import_llvm", (tir if HAS_RELAY else tvm.ir).StringImm(text), map_nodes(body, tir.BufferStore, accumulate))
        return function.with_body(body)

    return tir.transform.prim_func_pass(run, opt_level=0)
