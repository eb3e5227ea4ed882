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
def note_anchors(module: Any, context: Any) -> Any:
    """Runs between FuseOps and FuseTIR, when a fused function's parameters still have the names of what they take."""
    bindings = _bindings(module)
    names: Dict[Any, List[str]] = {binding.var: [binding.var.name] for binding in bindings}
    for binding in bindings:
        if isinstance(binding.value, tvm.ir.Call) and isinstance(binding.value.op, tvm.ir.GlobalVar):
            for argument, parameter in zip(binding.value.args, module[binding.value.op].params):
                names.get(argument, []).append(parameter.name)
    return module.with_attr(_ANCHORS, [" ".join(names[binding.var]) for binding in bindings if _is_kernel(binding)])


def anchors_of(module: Any) -> List[Tuple[str, ...]]:
    """Returns the ONNX tensors that each of a fused module's calls gives, in the order of the calls."""
    found = (_NAME.findall(str(names)) for names in module.attrs[_ANCHORS])
    return [tuple(bytes.fromhex(name).decode() for name in dict.fromkeys(names)) for names in found]


def _bindings(module: Any) -> List[Any]:
    return [binding for block in module["main"].body.blocks for binding in block.bindings]


def _is_kernel(binding: Any) -> bool:
    callee = binding.value.op if isinstance(binding.value, tvm.ir.Call) else None
    return isinstance(callee, tvm.ir.GlobalVar) or getattr(callee, "name", "") == "relax.call_tir"
