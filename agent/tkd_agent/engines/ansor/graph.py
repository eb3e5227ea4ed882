"""Whole networks in Relay. Tasks are extracted and libraries compiled from one and the same graph."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Dict, List, Optional, Set

import onnx
import tvm
from tvm import auto_scheduler, relay

from tkd_agent.engines.ansor import dense, winograd
from tkd_agent.network import Network
from tkd_core.errors import InputError, gist
from tkd_core.files import write_file

# This pass is quadratic in the size of an unrolled loop, and LLVM does its work again anyway.
LOWERING = {"tir.disable_cse_tir": True}
_POOLS = ("nn.max_pool2d", "nn.avg_pool2d", "nn.global_avg_pool2d", "nn.global_max_pool2d")
_LAYOUTS = {"nn.conv2d": ["NHWC", "default"], **{pool: ["NHWC"] for pool in _POOLS}}
_folding_kernels: Dict[int, Any] = {}


def set_up() -> None:
    os.environ["TOPHUB_LOCATION"] = "NONE"  # or Relay tries to download AutoTVM's logs
    # Relay asks for the build's options at every operator: a third of the time to import a transformer.
    tvm.support.libinfo = functools.lru_cache(tvm.support.libinfo)
    dense.register()
    winograd.register()
    tvm.register_func("relay.backend.build", _build_folding_kernel, override=True)


def _build_folding_kernel(module: Any, target: Any, target_host: Any = None) -> Any:
    """Relay compiles a kernel for every constant that it folds. Each runs once, and many are alike."""
    key = tvm.ir.structural_hash(module)
    if key not in _folding_kernels:
        quick = tvm.target.Target("llvm -opt-level=0", host="llvm -opt-level=0")
        functions = {name: function.without_attr("target") for name, function in module.functions.items()}
        with tvm.transform.PassContext(config=LOWERING):
            _folding_kernels[key] = tvm.build(tvm.IRModule(functions), target=quick)
    return _folding_kernels[key]


def import_network(network: Network) -> Any:
    shapes = {name: shape for name, (_, shape) in network.inputs.items()}
    try:
        module, _ = relay.frontend.from_onnx(onnx.load(network.path), shapes, freeze_params=True)
        module = relay.transform.InferType()(relay.transform.DynamicToStatic()(module))
    except tvm.error.OpNotImplemented as error:
        operators = gist(error).rpartition(": ")[2]
        raise InputError(
            f"{network.name} uses operators that TVM cannot import: {operators}; export the model without them"
        ) from None
    except Exception as error:  # the importer raises whatever its converters happen to
        raise InputError(
            f"TVM cannot import {network.name} ({gist(error)}); check the input shapes, or export it at opset 13"
        ) from None
    if relay.ty.is_dynamic(module["main"].ret_type):
        raise InputError(f"the size of {network.name}'s output depends on its data; export the part with fixed sizes")
    return module


def tunable_graph(network: Network) -> Any:
    """The graph in NHWC, which gives Ansor's convolutions their best search space. It is kept beside the model."""
    kept = Path(network.path + ".relay.json")
    if kept.exists():
        return tvm.ir.load_json(kept.read_text())
    # A Sequential also runs the passes that ConvertLayout needs.
    passes = tvm.transform.Sequential([relay.transform.ConvertLayout(_LAYOUTS), relay.transform.FoldConstant()])
    module = import_network(network)
    with tvm.transform.PassContext(opt_level=3):
        module = winograd.split_convolutions(passes(module))
    write_file(kept, tvm.ir.save_json(module).encode())
    return module


def compile_untuned(module: Any, target: Any) -> Any:
    with tvm.transform.PassContext(opt_level=3):
        return relay.build(module, target)


class Winners(auto_scheduler.dispatcher.DispatchContext):
    """Exactly the chosen programs. ApplyHistoryBest would take the lowest mean of any record, lucky or not."""

    def __init__(self, states: Dict[str, Any]) -> None:
        super().__init__()
        self._states = dict(states)
        self._chosen = set(states)
        self.applied: Set[str] = set()

    def query(self, target: Any, workload_key: str, *_: Any) -> Optional[Any]:
        self.applied |= self._chosen & {workload_key}
        return self._states.get(workload_key)

    def update(self, target: Any, workload_key: str, state: Any) -> None:
        self._states[workload_key] = state


def compile_tuned(module: Any, target: Any, winners: Winners) -> Any:
    config = {**LOWERING, "relay.backend.use_auto_scheduler": True}
    with winners, tvm.transform.PassContext(opt_level=3, config=config):
        return relay.build(module, target)


def extract_tasks(module: Any, target: Any) -> List[Any]:
    """Pairs of a search task and the number of times that the network runs it."""
    return list(zip(*auto_scheduler.extract_tasks(module["main"], {}, target)))
