"""Runs a library in TVM's own executor: one from before the runtime, or one whose sizes depend on its data."""

from __future__ import annotations

from typing import Any, Callable, Dict, List

import numpy as np
import tvm

from tkd_agent.engines.common.dialect import HAS_RELAY
from tkd_core.hardware.device import Device, backend_of


def can_drive(device: Device) -> bool:
    """Says whether this TVM's own runtime can run kernels on the device."""
    return device.kind == "cpu" or (backend_of(device.target) == "cuda" and bool(tvm.runtime.enabled("cuda")))


def load_in_tvm(path: str) -> Callable[[Dict[str, np.ndarray]], List[np.ndarray]]:
    """Loads a library, and returns a function from its named inputs to its outputs."""
    library = tvm.runtime.load_module(path)
    on_gpu = library._collect_from_import_tree(lambda module: (module.type_key if HAS_RELAY else module.kind) == "cuda")
    return (_graph_executor if HAS_RELAY else _virtual_machine)(library, tvm.cuda() if on_gpu else tvm.cpu())


def _graph_executor(library: Any, device: Any) -> Callable[[Dict[str, np.ndarray]], List[np.ndarray]]:
    from tvm.contrib.graph_executor import GraphModule

    executor = GraphModule(library["default"](device))

    def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
        for name, value in inputs.items():
            if executor.get_input_index(name) >= 0:  # Relay drops an input that nothing reads
                executor.set_input(name, value)
        executor.run()
        return [executor.get_output(n).numpy() for n in range(executor.get_num_outputs())]

    return run


def _virtual_machine(library: Any, device: Any) -> Callable[[Dict[str, np.ndarray]], List[np.ndarray]]:
    from tvm.relax import VirtualMachine

    machine = VirtualMachine(library, device)
    count = machine.module["get_function_arity"]("main")
    names, main = [str(machine.module["get_function_param_name"]("main", n)) for n in range(count)], machine["main"]

    def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
        result = main(*(tvm.runtime.tensor(inputs[name], device) for name in names))
        return [each.numpy() for each in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

    return run
