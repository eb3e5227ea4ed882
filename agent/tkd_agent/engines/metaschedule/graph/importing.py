"""A network in Relax: imported, and then either compiled as TVM would, or fused for tuning."""

from __future__ import annotations

import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, List, Optional

import tvm
from tvm import relax
from tvm.relax import transform
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from tkd_agent.engines.common.constants import mapping_weights
from tkd_agent.engines.common.operators.top_k import native_top_k
from tkd_agent.engines.metaschedule.graph import operators
from tkd_agent.engines.metaschedule.graph.anchors import fuse_operators, naming_variables
from tkd_agent.engines.metaschedule.graph.converters import NARROW
from tkd_agent.engines.metaschedule.graph.folding import fold_constants
from tkd_agent.engines.metaschedule.targets import target_of
from tkd_agent.frontend.folding import folded
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import announce
from tkd_agent.frontend.refusals import depends_on_data, failed_import
from tkd_core.hardware.device import Device

INPUT = "input_"  # and its position among the model's

_INJECTIVE, _OPAQUE = 2, 8  # the patterns of an operator that only moves elements, and of one that fuses with none
_LAYOUTS = {"relax.nn.conv2d": ["NHWC", "HWIO"], "relax.nn.conv2d_transpose": ["NCHW", "IOHW"]}


def _from_onnx(network: Network) -> Any:
    """ONNX Runtime spells some operators out in others that Relax cannot take. A refusal names the model's own."""
    announce("reading the model")
    with suppress(Exception), tempfile.TemporaryDirectory() as scratch:
        model = folded(network, Path(scratch, "folded.onnx"))
        with mapping_weights(ONNXGraphImporter, Path(scratch)):
            return from_onnx(model, sanitize_input_names=False)
    try:
        with mapping_weights(ONNXGraphImporter, Path(network.path).parent):
            return from_onnx(network.graph(), sanitize_input_names=False)
    except Exception as error:  # the importer raises whatever its converters happen to
        raise failed_import(network, error, _culprit(error)) from None


def _culprit(error: Exception) -> Optional[Any]:
    """The importer's errors name no node, but its variables are on the stack."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((frame.f_locals.get("node") for frame in frames if frame.f_code.co_name == "_construct_nodes"), None)


def _is_fixed(kind: Any) -> bool:
    if isinstance(kind, tvm.ir.TupleType):
        return all(map(_is_fixed, kind.fields))
    sizes = getattr(kind.shape if isinstance(kind, relax.TensorType) else kind, "values", None)
    return sizes is not None and all(isinstance(size, tvm.tirx.IntImm) for size in sizes)


def _values(module: Any) -> List[Any]:
    return [binding.value for block in module["main"].body.blocks for binding in block.bindings]


def _is_lowered(value: Any) -> bool:
    """Relax lowers some operators in one layout only."""
    return not isinstance(value, tvm.ir.Call) or getattr(value.op, "name", "") == "relax.call_tir"


def imported(network: Network) -> Any:
    """Imports the network, and refuses one whose sizes depend on its data."""
    with naming_variables():
        module = _from_onnx(network)
    if not all(_is_fixed(value.ty) for value in _values(module)):
        raise depends_on_data(network)
    module = transform.DecomposeOpsForInference()(fold_constants(module))
    return fold_constants(transform.ToMixedPrecision("float16")(module)) if network.is_half else module


def untuned_module(network: Network) -> Any:
    """Imports the network with its inputs named by number. TVM would copy a user's names into GPU kernels."""
    module = imported(network)
    main, names = module["main"], list(network.inputs)
    read = [each for each in main.params if _is_fixed(each.ty)]  # nothing reads an empty one, whose 0 TVM takes as open
    numbered = {each: relax.Var(f"{INPUT}{names.index(each.name)}", each.ty) for each in read}
    if main.params:
        module["main"] = relax.Function(
            list(numbered.values()), (main.bind_params(numbered) if read else main).body, main.ret_ty, attrs=main.attrs
        )
    return module


@tvm.transform.module_pass(opt_level=0)
def _kept_apart(module: Any, context: Any) -> Any:
    """Relax would fuse a slice from the start, or a global pool, after a convolution, which then has no tilings."""
    for name, function in module.functions_items():
        if name.name_hint.startswith("strided_slice"):
            module[name] = function.with_attr("op_pattern", _INJECTIVE)
        elif name.name_hint.startswith(NARROW) or (
            name.name_hint.startswith("mean") and len(function.params[0].ty.shape) == 4
        ):
            module[name] = function.with_attr("op_pattern", _OPAQUE)
    return module


def fused_graph(network: Network, device: Device) -> Any:
    """Imports and fuses the network in NHWC, where vectors run along the channels, whatever the image's size."""
    passes = tvm.transform.Sequential([
        fold_constants, transform.EliminateCommonSubexpr(), relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(operators.LEGALIZERS), transform.AnnotateTIROpPattern(), transform.FoldConstant(),
        transform.DeadCodeElimination(), _kept_apart, fuse_operators, transform.FuseTIR(),
    ])  # fmt: skip
    module = untuned_module(network)
    announce("optimising the graph")
    with native_top_k(), target_of(device), tvm.transform.PassContext(opt_level=3):
        try:
            fused = passes(transform.ConvertLayout(_LAYOUTS)(module))
            if all(map(_is_lowered, _values(fused))):
                return fused
        except (RuntimeError, ValueError):
            traceback.print_exc()
        return passes(module)  # in the model's own layout, it is still far faster tuned than not
