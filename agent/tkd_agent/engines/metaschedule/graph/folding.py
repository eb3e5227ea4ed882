"""Relax's pass for the constants that NumPy can fold."""

from __future__ import annotations

from typing import Any, List, Optional

import numpy as np
import tvm
from tvm import relax

from tkd_agent.engines.common.constants import as_array, as_tensor
from tkd_agent.engines.common.folding import FOLDED, TRANSPOSE, folded


def _value(call: Any, arguments: List[Any]) -> Optional[np.ndarray]:
    name, axes = getattr(call.op, "name", "").rpartition(".")[2], None
    if name == "shape_to_tensor":  # every shape is fixed by now
        return np.array([int(size) for size in call.args[0].ty.values], "int64")
    if name == "permute_dims":
        name, axes = TRANSPOSE, [int(axis) for axis in call.attrs.axes or ()]
    operands = arguments[:1] if name == "reshape" else arguments  # its second is the shape
    if name not in FOLDED or not all(isinstance(operand, tvm.ir.GenericConst) for operand in operands):
        return None
    values, shape = [as_array(operand.value) for operand in operands], [int(size) for size in call.ty.shape.values]
    return folded(name, values, str(call.ty.dtype.dtype), shape, axes)


@relax.expr_functor.mutator
class _Folder(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        bound = [self.lookup_binding(each) if isinstance(each, relax.Var) else each for each in call.args]
        value = _value(call, bound)
        return call if value is None else relax.const(as_tensor(value), value.dtype.name)


@tvm.transform.module_pass(opt_level=0)
def fold_constants(module: Any, context: Any) -> Any:
    """Folds in NumPy what it can, and drops the constants that nothing reads any more."""
    module = module.clone()
    module["main"] = _Folder(module).visit_expr(module["main"])
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
