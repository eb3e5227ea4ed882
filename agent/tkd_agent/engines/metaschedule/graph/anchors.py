"""Follows ONNX tensors through Relax's passes, which keep no spans but do keep the names of variables."""

from __future__ import annotations

import re
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Dict, Iterator, List, Tuple
from unittest.mock import patch

import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from tkd_agent.frontend.progress import counted

# A variable's name may reach a GPU kernel's text, so it holds the tensor's name as hexadecimal digits.
_NAME = re.compile(r"onnx_([0-9a-f]*)_")
_ANCHORS = "tkd.anchors"  # the attribute of a module that holds them


@contextmanager
def naming_variables() -> Iterator[None]:
    """Has the importer bind the result of each node to a variable that is named after the node's first output."""
    construct, convert = ONNXGraphImporter._construct_nodes, ONNXGraphImporter._convert_operator
    outputs: List[str] = []

    def construct_nodes(importer: Any, graph: Any) -> None:
        for node in counted(graph.node, "reading node"):
            outputs[:] = node.output
            construct(importer, SimpleNamespace(node=[node]))

    def convert_operator(importer: Any, *arguments: Any) -> Any:
        name, result = f"onnx_{outputs[0].encode().hex()}_", convert(importer, *arguments)
        is_tensor = isinstance(result, tvm.ir.Call) and isinstance(result.ty, relax.TensorType)
        return importer.bb.emit(result, name) if is_tensor else result

    with patch.multiple(ONNXGraphImporter, _construct_nodes=construct_nodes, _convert_operator=convert_operator):
        yield


@tvm.transform.module_pass(opt_level=0)
def fuse_operators(module: Any, context: Any) -> Any:
    """Runs FuseOps, which renames every variable, and notes in the module which of the old ones each kernel computes.

    It walks the two graphs backwards in step, from their results.
    """
    fused = relax.transform.FuseOps()(module)
    unfused = {binding.var: binding.value for binding in _bindings(module["main"])}

    def walk(function: Any, result: Any) -> Tuple[Dict[Any, Any], List[List[str]]]:
        """Returns the old expression of each of the function's variables, and the old names of each of its kernels."""
        olds: Dict[Any, Any] = {}
        kernels = []
        pair(function.body.body, result, olds)
        for binding in reversed(_bindings(function)):
            old, value = olds.get(binding.var), binding.value
            if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.GlobalVar):
                inner, names = walk(fused[value.op], old)
                kernels.append([name for some in names for name in some])
                for argument, parameter in zip(value.args, fused[value.op].params):
                    pair(argument, inner.get(parameter), olds)
                continue
            if isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == "relax.call_tir":
                kernels.append([getattr(old, "name", "")])
            pair(value, unfused.get(old), olds)
        return olds, kernels[::-1]

    def pair(new: Any, old: Any, olds: Dict[Any, Any]) -> None:
        if isinstance(new, relax.Var):
            if old is not None:
                olds[new] = old
        elif type(new) is type(old):
            for new_part, old_part in zip(_operands(new), _operands(old)):
                pair(new_part, old_part, olds)

    _, kernels = walk(fused["main"], module["main"].body.body)
    return fused.with_attr(_ANCHORS, [" ".join(names) for names in kernels])


def anchors_of(module: Any) -> List[Tuple[str, ...]]:
    """Returns the ONNX tensors that each of a fused module's calls gives, in the order of the calls."""
    found = (_NAME.findall(str(names)) for names in module.attrs[_ANCHORS])
    return [tuple(bytes.fromhex(name).decode() for name in dict.fromkeys(names)) for names in found]


def _bindings(function: Any) -> List[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _operands(expression: Any) -> List[Any]:
    if isinstance(expression, relax.Tuple):
        return list(expression.fields)
    if isinstance(expression, relax.TupleGetItem):
        return [expression.tuple_value]
    return list(expression.args) if isinstance(expression, tvm.ir.Call) else []
