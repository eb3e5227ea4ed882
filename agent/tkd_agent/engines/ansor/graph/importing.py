"""A network in Relay: imported, and then either compiled as TVM would, or fused for tuning."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

import tvm
from tvm import relay
from tvm.relay import transform
from tvm.relay.frontend.onnx import GraphProto
from tvm.relay.op.nn._nn import convert_conv2d

from tkd_agent.engines.ansor import codegen
from tkd_agent.engines.ansor.graph import converters, nodes
from tkd_agent.engines.ansor.graph.folding import fold_constants, simplify_expressions
from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name, rewrite_calls
from tkd_agent.engines.ansor.operators import dense, narrow, recurrence, rows, split, winograd
from tkd_agent.engines.common.constants import mapping_weights
from tkd_agent.engines.common.operators.narrow import intrinsics
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import announce
from tkd_agent.frontend.refusals import depends_on_data, failed_import

_GLOBAL_POOLS = {"nn.global_avg_pool2d": relay.nn.avg_pool2d, "nn.global_max_pool2d": relay.nn.max_pool2d}
_OF_IMAGES = "nn.max_pool2d", "nn.avg_pool2d", "image.resize2d", *_GLOBAL_POOLS
_LAYOUTS = {"nn.conv2d": ["NHWC", "default"], **{name: ["NHWC"] for name in _OF_IMAGES}}
_folding_kernels: Dict[int, Any] = {}


def set_up() -> None:
    """Registers TKD's operators and repairs with Relay. A process does this once."""
    os.environ["TOPHUB_LOCATION"] = "NONE"  # or Relay tries to download AutoTVM's logs
    # Relay asks for the build's options at every operator: a third of the time to import a transformer.
    tvm.support.libinfo = relay.backend.te_compiler.libinfo = functools.lru_cache(tvm.support.libinfo)
    tvm.runtime.Object.__getattr__ = _refusing_numpy(tvm.runtime.Object.__getattr__)
    codegen.register()
    converters.register()
    nodes.register()
    relay.op.op.register_convert_op_layout("nn.conv2d", _convert_convolution, level=11)
    dense.register()
    intrinsics.register()
    narrow.register()
    recurrence.register()
    rows.register()
    split.register()
    winograd.register()
    tvm.register_func("relay.backend.build", _build_folding_kernel, override=True)


def _convert_convolution(attributes: Any, inputs: Any, types: Any, layouts: Any) -> Any:
    """TVM takes one channel in and one out for a depthwise convolution here, and later does not."""
    return convert_conv2d(attributes, inputs, types, [layouts[0], "HWIO"] if attributes.groups == 1 else layouts)


def _refusing_numpy(get: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """NumPy asks each index of a convolution whether it is an array, and TVM's "no" costs a C++ stack trace."""

    def quick(self: Any, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)
        return get(self, name)

    return quick


def _build_folding_kernel(module: Any, target: Any, target_host: Any = None) -> Any:
    """Relay compiles a kernel for every constant that it folds. Each runs once, and many are alike."""
    key = tvm.ir.structural_hash(module)
    if key not in _folding_kernels:
        quick = tvm.target.Target("llvm -opt-level=0", host="llvm -opt-level=0")
        functions = {name: function.without_attr("target") for name, function in module.functions.items()}
        with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
            _folding_kernels[key] = tvm.build(tvm.IRModule(functions), target=quick)
    return _folding_kernels[key]


def _import(network: Network, transposed_products: bool) -> Any:
    shapes = {name: shape for name, (_, shape) in network.inputs.items()}
    options = {"use_nt_batch_matmul": transposed_products}
    announce("reading the model")
    try:
        with mapping_weights(GraphProto, Path(network.path).parent):
            module, _ = relay.frontend.from_onnx(network.graph(), shapes, convert_config=options)
        module = transform.InferType()(module)
    except nodes.NodeFailed as failure:
        raise failed_import(network, failure.__cause__ or failure, failure.node) from None
    except Exception as error:  # TVM's errors share no base class
        raise failed_import(network, error, None) from None
    calls = (node for node in in_order(module["main"].body) if isinstance(node, relay.Call))
    if any(relay.ty.is_dynamic(call.checked_type) for call in calls):
        raise depends_on_data(network)
    return _in_half_precision(module) if network.is_half else module


def _in_half_precision(module: Any) -> Any:
    """Inputs and outputs keep their types, and so do the operators that TVM knows to need float32."""
    passes = tvm.transform.Sequential([
        transform.SimplifyInference(), fold_constants, transform.BackwardFoldScaleAxis(), fold_constants,
        transform.ToMixedPrecision("float16", missing_op_mode=2), transform.InferType(), fold_constants,
    ])  # fmt: skip
    with tvm.transform.PassContext(3, config={"relay.ToMixedPrecision.keep_orig_output_dtype": True}):
        return passes(module)


def untuned_module(network: Network) -> Any:
    """Imports the network as stock TVM would compile it."""
    with tvm.transform.PassContext(opt_level=3):
        return _import(network, transposed_products=True)


def fuse(function: Any) -> Any:
    """Groups a function's operators into the primitive functions that become kernels."""
    with tvm.transform.PassContext(opt_level=3):
        module = transform.InferType()(tvm.IRModule.from_expr(function))
        return transform.InferType()(transform.FuseOps()(module))["main"]


def _apart(part: Any) -> Any:
    """Inside a concatenation, a bilinear resize has no vectors, and finds its four pixels again for each channel."""
    is_bilinear = operator_name(part) == "image.resize2d" and part.attrs.method == "linear"
    return relay.annotation.stop_fusion(part) if is_bilinear else part


def _tunable_operator(call: Any, arguments: List[Any]) -> Optional[Any]:
    name = operator_name(call)
    if name in _GLOBAL_POOLS and call.attrs.layout == "NHWC":  # TVM's has a window that is not a constant
        window = call.args[0].checked_type.concrete_shape[1:3]
        return _GLOBAL_POOLS[name](arguments[0], window, layout="NHWC")
    if name == "power" and isinstance(arguments[1], relay.Constant):  # a shared exponent would stay out of the kernel
        return relay.Call(call.op, [arguments[0], relay.Constant(arguments[1].data)], span=call.span)
    if tvm.target.Target.current().kind.name != "llvm":
        return dense.by_columns(call, arguments) if name == "nn.dense" else None
    if name == "concatenate" and isinstance(arguments[0], relay.Tuple):
        return relay.Call(call.op, [relay.Tuple(list(map(_apart, arguments[0].fields)))], call.attrs, span=call.span)
    return rows.in_vectors(call, arguments)


@transform.function_pass(opt_level=0)
def _tunable_operators(function: Any, module: Any, context: Any) -> Any:
    return relay.Function(function.params, rewrite_calls(function.body, _tunable_operator))


def _with_spans_of(imported: Any, optimised: Any) -> Any:
    """Relay's passes drop the span of a convolution, by which its kernel finds its ONNX node, but keep their order."""
    before, after = ([n for n in in_order(f.body) if operator_name(n) == "nn.conv2d"] for f in (imported, optimised))
    spans = {new: old.span for new, old in zip(after, before)} if len(before) == len(after) else {}

    def restore(call: Any, arguments: List[Any]) -> Optional[Any]:
        return relay.Call(call.op, arguments, call.attrs, span=spans[call]) if call in spans else None

    return relay.Function(optimised.params, rewrite_calls(optimised.body, restore))


def fused_graph(network: Network, target: Any) -> Any:
    """Imports and fuses the network in NHWC, where vectors run along the channels, whatever the image's size."""
    module = _import(network, transposed_products=False)  # as ONNX has them, a product's columns are contiguous
    is_quantised = any(operator_name(node).startswith("qnn.") for node in in_order(module["main"].body))
    for_quantised = [relay.qnn.transform.Legalize(), relay.qnn.transform.CanonicalizeOps()] if is_quantised else []
    # A Sequential also runs the passes that each of these needs. ForwardFoldScaleAxis is left out: it would multiply a
    # computed gate into the next layer's weights, at every run.
    passes = tvm.transform.Sequential([
        transform.RemoveUnusedFunctions(), *for_quantised, transform.Legalize(), transform.SimplifyInference(),
        fold_constants, transform.BackwardFoldScaleAxis(),
        transform.ConvertLayout(_LAYOUTS), transform.CanonicalizeOps(), fold_constants,
        simplify_expressions, transform.EliminateCommonSubexpr(), fold_constants,
        transform.ToGraphNormalForm(), transform.InferType(), _tunable_operators,
    ])  # fmt: skip
    announce("optimising the graph")
    with target, tvm.transform.PassContext(opt_level=3):
        return fuse(_with_spans_of(module["main"], passes(module)["main"]))
