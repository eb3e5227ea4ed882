"""A library from a plan and a decision: the chosen kernels, their packed weights, and the virtual machine's program."""

from __future__ import annotations

import traceback
from typing import Any, Dict, List, Optional, Tuple

import msgspec
import numpy as np
import tvm
from tvm import relax
from tvm.relax.backend import cpu_generic, cuda

from tkd_agent.engines import Argument, Decision
from tkd_agent.engines.metaschedule import kernels
from tkd_agent.engines.metaschedule.database import Applied
from tkd_agent.engines.metaschedule.evolution import evolution_of
from tkd_agent.engines.metaschedule.fixed import schedule_fixed
from tkd_agent.engines.metaschedule.packing import pack, split_packing
from tkd_agent.engines.shared.plan import Call, Kept, Plan
from tkd_core.device import Device


def _type(tensor: Argument) -> Any:
    return relax.TensorType(tensor.shape, tensor.dtype)


def _constant(value: np.ndarray) -> Any:
    return relax.const(tvm.runtime.tensor(np.array(value, order="C")), value.dtype.name)


class _Assembler:
    def __init__(self, plan: Plan, stored: Any, decision: Decision, device: Device) -> None:
        self._plan, self._stored, self._decision, self._device = plan, stored, decision, device
        self._builder = relax.BlockBuilder()
        self._values: Dict[int, Any] = {t: relax.Var(name, _type(plan.tensors[t])) for name, t in plan.inputs.items()}
        self._kernels: Dict[Tuple[str, Optional[str]], Any] = {}
        self.schedules: Dict[str, Any] = {}  # by task

    def module(self) -> Any:
        builder = self._builder
        with builder.function("main", list(self._values.values())):
            with builder.dataflow():
                for call in self._plan.calls(self._decision):
                    self._emit(call)
                outputs: List[Any] = list(map(self._value, self._plan.outputs))
                result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
            builder.emit_func_output(result)
        return builder.get()

    def _value(self, tensor: int) -> Any:
        if tensor not in self._values:
            self._values[tensor] = _constant(self._plan.weight(tensor, self._stored))
        return self._values[tensor]

    def _emit(self, call: Call) -> None:
        key, plan = (call.function, call.task), self._plan
        if key not in self._kernels:
            function, packings = self._scheduled(call)
            name = self._builder.add_func(function.without_attr("global_symbol"), f"tkd_kernel_{len(self._kernels)}")
            self._kernels[key] = name, packings
        name, packings = self._kernels[key]
        inputs = [
            _constant(pack(plan.weight(tensor, self._stored), packings[n])) if n in packings else self._value(tensor)
            for n, tensor in enumerate(call.inputs)
        ]
        result = self._builder.emit(relax.call_tir(name, inputs, [_type(plan.tensors[t]) for t in call.outputs]))
        for n, tensor in enumerate(call.outputs):
            self._values[tensor] = result if len(call.outputs) == 1 else self._builder.emit(result[n])

    def _scheduled(self, call: Call) -> Tuple[Any, Dict[int, Any]]:
        if call.task in self._decision.programs:
            task = self._plan.tasks[str(call.task)]
            try:
                self.schedules[task.key] = evolution_of(task, self._device).schedule(self._decision.programs[task.key])
                return split_packing(self.schedules[task.key].mod)
            except (RuntimeError, ValueError):  # a program that was never tried must not cost the other layers theirs
                traceback.print_exc()
        function = tvm.ir.load_json(self._plan.functions[call.function])
        # Relax makes a view of a reshape, if it can still recognise it, and an output is never a view.
        is_view = (
            relax.analysis.has_reshape_pattern(function)
            and len(call.inputs) == 1
            and not {*call.outputs} & {*self._plan.outputs}
        )
        return function if is_view else schedule_fixed(function, self._device), {}


def assemble(kept: Kept, decision: Decision, device: Device) -> Tuple[Any, List[Applied]]:
    """The library, and the decision's programs that are in it."""
    plan = msgspec.json.decode(kept.plan.read_bytes(), type=Plan)
    with np.load(kept.weights) as stored:
        assembler = _Assembler(plan, stored, decision, device)
        module = assembler.module()
    target, pipeline = kernels.building(device)
    stock = (cuda if device.kind == "gpu" else cpu_generic).pipeline
    lowering = [*stock.dataflow_lower_passes(target), *stock.finalize_passes(target)]
    with target, kernels.passes():
        library = relax.build(module, target, relax_pipeline=tvm.transform.Sequential(lowering), tir_pipeline=pipeline)
    return library, [
        Applied(plan.tasks[key], each, decision.seconds.get(key)) for key, each in assembler.schedules.items()
    ]
