"""One fused Relay function, with a tuned program or with its own schedule, as a kernel of the library."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Dict

import msgspec
import numpy as np

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.graph.tasks import as_tunable, packed_argument
from tkd_agent.engines.protocol import Lowered, Packer
from tkd_core.hardware.device import Device


def pack(weights: np.ndarray, old: str, new: str) -> np.ndarray:
    """The layouts are as Ansor writes them, such as 3ry3rx64rc64ff."""
    names = [name for _, name in re.findall(r"(\d+)(\D+)", old)]
    parts = [(int(extent), name) for extent, name in re.findall(r"(\d+)(\D+)", new)]
    split = [(extent, name) for extent, name in parts if extent > 1]
    stored = sorted(range(len(split)), key=lambda n: names.index(split[n][1]))
    moved = weights.reshape([split[n][0] for n in stored]).transpose(np.argsort(stored).tolist())
    return np.ascontiguousarray(moved).reshape([extent for extent, _ in parts])


def lower_tuned(function: Any, program: str, device: Device, name: str, stem: str) -> Lowered:
    """From this function's own graph, since tasks of one key may differ in where they pad."""
    tunable = as_tunable(function)
    assert tunable
    packs, state = msgspec.json.decode(program)[0][4] != kernels.layout_option(False), read_state(program)
    module, _ = kernels.lower_program(tunable.dag, state, packs, device, name)
    packers = _packers(tunable.dag, state) if packs else {}
    return Lowered(kernels.build_code(module, device, name, stem), tunable.order, packers)


def _packers(dag: Any, state: Any) -> Dict[int, Packer]:
    argument = packed_argument(dag)
    for operation in dag.rewrite_layout_from_state(state).get_init_state().stage_ops:
        if argument is not None and "new_placeholder_layout" in (operation.attrs or {}):
            old, new = (str(operation.attrs[f"{age}_placeholder_layout"]) for age in ("ori", "new"))
            return {argument: partial(pack, old=old, new=new)}
    return {}
