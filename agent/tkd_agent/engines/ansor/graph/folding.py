"""Relay's passes that fold constants and simplify expressions, as far as they have anything to do."""

from __future__ import annotations

import re
from typing import Any, List, Optional

import tvm
from tvm import relay
from tvm.relay.frontend.common import infer_type

from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name, rewrite_calls
from tkd_agent.engines.common.constants import as_array, as_tensor, is_large
from tkd_agent.engines.common.folding import FOLDED, TRANSPOSE, folded

_MERGED = {"reshape"}, {"transpose", "layout_transform"}, {"cast", "clip"}  # one of a set reads another
_SIMPLIFIED = re.compile(r"sqrt|full|zeros|ones|.*_like|qnn\..*")


def _fold(call: Any, arguments: List[Any]) -> Optional[Any]:
    if not arguments or not all(isinstance(argument, relay.Constant) for argument in arguments):
        return None
    name, axes = operator_name(call), None
    if name == TRANSPOSE:
        axes = [int(axis) for axis in call.attrs.axes or ()]
    elif name == "layout_transform":
        source, target = str(call.attrs.src_layout), str(call.attrs.dst_layout)
        if source.isalpha() and sorted(source) == sorted(target):
            name, axes = TRANSPOSE, [source.index(axis) for axis in target]
    if name not in FOLDED:
        return None
    values, kind = [as_array(argument.data) for argument in arguments], call.checked_type
    value = folded(name, values, kind.dtype, kind.concrete_shape, axes)
    return None if value is None else relay.Constant(as_tensor(value))


def _may_fold(node: Any) -> bool:
    """Folding begins at a call that reads only constants, or only a shape."""
    if not isinstance(node, relay.Call):
        return False
    reads_constants = all(isinstance(argument, (relay.Constant, relay.Tuple)) for argument in node.args)
    return reads_constants or operator_name(node) in ("shape_of", "ndarray_size")


def fold_large(expression: Any) -> Any:
    """Folds what NumPy can of an expression that holds a large constant, so that the result lies in a file."""
    if not any(isinstance(node, relay.Constant) and is_large(node.data) for node in in_order(expression)):
        return expression
    # Inference copies the variables, so they are put back.
    variables = relay.analysis.free_vars(expression)
    typed = infer_type(relay.Function(variables, expression))
    return relay.bind(rewrite_calls(typed.body, _fold), dict(zip(typed.params, variables)))


@tvm.transform.module_pass(opt_level=0, required=["InferType"])
def fold_constants(module: Any, context: Any) -> Any:
    """Folds in NumPy what it can, and leaves the rest to Relay."""
    main = module["main"]
    if not any(map(_may_fold, in_order(main.body))):  # each pass below would infer the whole graph's types again
        return module
    module = tvm.IRModule.from_expr(relay.Function(main.params, rewrite_calls(main.body, _fold)))
    return relay.transform.InferType()(relay.transform.FoldConstant()(relay.transform.InferType()(module)))


def _may_simplify(node: Any) -> bool:
    """Two sums with constants are not worth it, since they end in one kernel anyway."""
    name = operator_name(node)
    pairs = ({name, operator_name(argument)} for argument in (node.args if name else ()))
    return bool(_SIMPLIFIED.fullmatch(name)) or any(pair <= kind for pair in pairs for kind in _MERGED)


@tvm.transform.module_pass(opt_level=0)
def simplify_expressions(module: Any, context: Any) -> Any:
    """Relay's pass infers every type some fifty times, which takes seconds even if none of its patterns is there."""
    if not any(map(_may_simplify, in_order(module["main"].body))):
        return module
    return tvm.transform.Sequential([relay.transform.SimplifyExpr()])(module)
