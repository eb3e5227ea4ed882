"""Folds the usual operators on constants in NumPy. Relax would compile a kernel for each."""

from __future__ import annotations

from typing import Any, Optional

import numpy as np
import tvm
from tvm import relax


def _value(name: str, call: Any, first: Any) -> Optional[np.ndarray]:
    if name == "shape_to_tensor":  # every shape is fixed by now
        return np.array([int(size) for size in call.args[0].ty.values], "int64")
    if not isinstance(first, tvm.ir.GenericConst):
        return None
    if name in ("reshape", "expand_dims", "squeeze"):
        return np.reshape(first.value.numpy(), [int(size) for size in call.ty.shape.values])
    if name == "permute_dims":
        return np.transpose(first.value.numpy(), call.attrs.axes and [int(axis) for axis in call.attrs.axes])
    if name == "astype" and str(call.ty.dtype.dtype) in ("float16", "float32"):
        with np.errstate(all="ignore"):
            return np.asarray(first.value.numpy(), str(call.ty.dtype.dtype))
    return None


@relax.expr_functor.mutator
class _Folder(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        first = call.args[0] if call.args else None
        first = self.lookup_binding(first) if isinstance(first, relax.Var) else first
        value = _value(getattr(call.op, "name", "").rpartition(".")[2], call, first)
        return call if value is None else relax.const(tvm.runtime.tensor(np.array(value, order="C")), value.dtype.name)


@tvm.transform.module_pass(opt_level=0)
def fold_constants(module: Any, context: Any) -> Any:
    module = module.clone()
    module["main"] = _Folder(module).visit_expr(module["main"])
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
