"""Mends TVM 0.19's code generation under a recent LLVM.

TVM writes a debug note for every `let`, and LLVM now refuses one on a float or a vector. A bilinear Resize has such
a `let`, and so has the integer division behind ONNX's automatic padding.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, List, Optional

import tvm
from tvm import tir

_BUILD = "target.build.llvm"


def register() -> None:
    """Puts the mended build in the place of TVM's own."""
    tvm.register_func(_BUILD, partial(_build, tvm.get_global_func(_BUILD)), override=True)


def _build(stock: Callable[[Any, Any], Any], module: Any, target: Any) -> Any:
    try:
        return stock(module, target)
    except tvm.TVMError as error:
        if "dbg_declare" not in str(error):
            raise
    for name, function in module.functions_items():
        body = tir.stmt_functor.ir_transform(function.body, None, _inlined, ["tir.Let", "tir.LetStmt"])
        module[name] = function.with_body(body)
    return stock(module, target)


def _inlined(let: Any) -> Optional[Any]:
    """LLVM finds the shared expressions again. A statement's body may write what its value reads."""
    dtype = tvm.DataType(let.var.dtype)
    if dtype.lanes == 1 and "float" not in let.var.dtype:
        return None
    nodes: List[Any] = []
    tir.stmt_functor.post_order_visit(let.value, nodes.append)
    if isinstance(let, tir.LetStmt) and any(isinstance(node, tir.BufferLoad) for node in nodes):
        return None
    return tir.stmt_functor.substitute(let.body, {let.var: let.value})
