"""The few names that differ between TVM 0.19 and today's, among those that shared code needs."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Dict

import tvm

HAS_RELAY = hasattr(tvm, "tir")
PREFIX = "tir" if HAS_RELAY else "tirx"  # of the names of intrinsics and of passes' options
CONVENTION = "PACKED_FUNC" if HAS_RELAY else "TVM_FFI"  # in which kernels take their tensors

tir = tvm.tir if HAS_RELAY else tvm.tirx
Analyzer = importlib.import_module("tvm.arith" if HAS_RELAY else "tvm.sym").Analyzer
structural_hash = (tvm.ir if HAS_RELAY else importlib.import_module("tvm_ffi")).structural_hash
copy_tensor = tvm.nd.array if HAS_RELAY else tvm.runtime.tensor
borrow_tensor = tvm.nd.from_dlpack if HAS_RELAY else tvm.runtime.from_dlpack


def dtype_of(expression: Any) -> str:
    """Returns an expression's type, such as `float32x8`."""
    return str(expression.dtype if HAS_RELAY else expression.ty.dtype)


def symbol_of(function: str) -> str:
    """Returns the name that a function has in an object file."""
    return function if HAS_RELAY else f"__tvm_ffi_{function}"


def write_object(module: Any, path: str) -> None:
    """Saves a built module as an object file."""
    (module.save if HAS_RELAY else module.write_to_file)(path)


def device_source(module: Any) -> str:
    """Returns the text of the GPU kernels that a built module launches."""
    (on_device,) = module.imported_modules if HAS_RELAY else module.imports
    return str(on_device.get_source() if HAS_RELAY else on_device.inspect_source())


def loaded_tensor(expression: Any) -> Any:
    """Returns what an expression loads an element of, or None if it is no load. In Relay's TVM that is an operation."""
    kind = type(expression).__name__
    if kind == "ProducerLoad":
        return expression.producer.op
    return expression.source if kind == "TensorLoad" else None


def map_nodes(root: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Returns a statement in which each node of one kind has become what `change` returns for it."""
    if HAS_RELAY:
        return tir.stmt_functor.ir_transform(root, None, change, [f"tir.{kind.__name__}"])
    return importlib.import_module("tvm_ffi").structural_map(root, (kind, change))


def substitute(expression: Any, values: Dict[Any, Any]) -> Any:
    """Returns an expression with values in the place of some of its variables."""
    if HAS_RELAY:
        return tir.stmt_functor.substitute(expression, values)
    return map_nodes(expression, tvm.ir.Var, lambda variable: values.get(variable, variable))


def prefetch(buffer: Any, index: Any) -> Any:
    """Returns a statement that asks for an element to be brought to the second cache. Any index is harmless."""
    operands = [tir.address_of(tir.BufferLoad(buffer, [index])), *(tir.const(n, "int32") for n in (0, 2, 1))]
    count = [tir.const(len(operands), "uint32")] if HAS_RELAY else []
    return tir.Evaluate(tir.call_llvm_intrin("void", "llvm.prefetch", *count, *operands))
