"""One fused Relay function, with a tuned program or with its own schedule, as a kernel of the library."""

from __future__ import annotations

import math
import re
from typing import Any, Dict, List, Optional, Tuple

import tvm
from tvm import te, tir

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.graph.tasks import as_tunable, packed_argument
from tkd_agent.engines.ansor.programs import read_state
from tkd_agent.engines.common.formulas import COMBINERS
from tkd_agent.engines.common.origins import Stage, Stages
from tkd_agent.engines.protocol import Lowered, Task
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.packing import Layout
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program


def lower_tuned(function: Any, task: Task, program: Program, device: Device, name: str, stem: str) -> Lowered:
    """The program is applied to this function's own graph, since tasks of one key may differ in where they pad."""
    tunable = as_tunable(function)
    assert tunable
    module = kernels.lower_program(tunable.dag, program, device, name, task.arguments)
    code = kernels.build_code(module, device, name, stem)
    packs = program.heading.layout_option != kernels.layout_option(False)
    return Lowered(code, tunable.order, _layouts(tunable.dag, program) if packs else {})


def stages_of(function: Any) -> Optional[Stages]:
    """Returns a fused function as tensor expressions, unless one of its operators brings its own loops."""
    try:
        lowered = tvm.get_global_func("relay.backend.LowerToTE")(function)
    except Exception:  # some operators exist only for a real target
        return None
    return stages_between(list(lowered.inputs), list(lowered.outputs))


def stages_between(inputs: List[Any], results: List[Any]) -> Optional[Stages]:
    """Returns the stages that make some of TVM's tensors from others."""
    outputs, stages = [tensor.op for tensor in results], []
    for operation in (stage.op for stage in te.create_schedule(outputs).stages):
        if not isinstance(operation, te.PlaceholderOp):
            stages.append(_stage(operation))
    given = [(tensor.op, Argument(str(tensor.dtype), tuple(map(int, tensor.shape)))) for tensor in inputs]
    return Stages(given, list(filter(None, stages)), outputs) if all(stages) else None


def _stage(operation: Any) -> Optional[Stage]:
    if not isinstance(operation, te.ComputeOp) or operation.num_outputs != 1:
        return None
    axes, (value,) = [axis.var for axis in (*operation.axis, *operation.reduce_axis)], operation.body
    stage = Stage(operation, tuple(map(int, operation.output(0).shape)), axes, value, str(operation.name))
    if not isinstance(value, tir.Reduce):
        return stage
    combiner = COMBINERS.get(type(value.combiner.result[0]).__name__)
    bounds = [value.condition, *(bound for axis in value.axis for bound in (axis.dom.min, axis.dom.extent))]
    if not combiner or value.init or not all(isinstance(bound, tir.IntImm) for bound in bounds):
        return None
    extents = tuple(int(axis.dom.extent) for axis in value.axis)
    is_plain = extents and not any(int(axis.dom.min) for axis in value.axis)
    return stage._replace(value=value.source[0], reduction=extents, combiner=combiner) if is_plain else None


def _layouts(dag: Any, program: Program) -> Dict[int, Layout]:
    argument = packed_argument(dag)
    for operation in dag.rewrite_layout_from_state(read_state(program)).get_init_state().stage_ops:
        if argument is not None and "new_placeholder_layout" in (operation.attrs or {}):
            old, new = (_axes(operation.attrs[f"{age}_placeholder_layout"]) for age in ("ori", "new"))
            return {argument: _layout(old, new)}
    return {}


def _axes(layout: Any) -> List[Tuple[int, str]]:
    """Ansor writes a layout as each axis's extent and then its name, such as 3ry3rx64rc64ff."""
    return [(int(extent), name) for extent, name in re.findall(r"(\d+)(\D+)", str(layout))]


def _layout(old: List[Tuple[int, str]], new: List[Tuple[int, str]]) -> Layout:
    """The parts of one old axis come outermost first."""
    old_strides = {name: math.prod(extent for extent, _ in old[n + 1 :]) for n, (_, name) in enumerate(old)}
    strides = [
        old_strides.get(name, 0) * math.prod(extent for extent, other in new[n + 1 :] if other == name)
        for n, (_, name) in enumerate(new)
    ]
    return Layout(tuple(extent for extent, _ in new), tuple(strides))
