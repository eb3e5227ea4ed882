"""Why TVM cannot take a model, in the model's own operators."""

from __future__ import annotations

import traceback
from typing import Any, Optional

import onnx
import tvm
from tvm import relay
from tvm.relay.frontend.common import infer_type

from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name
from tkd_agent.network import Network
from tkd_core.errors import InputError, gist

_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}


def failed_import(network: Network, error: Exception) -> InputError:
    if isinstance(error, tvm.error.OpNotImplemented) and "not supported for frontend ONNX: " in str(error):
        operators = gist(error).rpartition(": ")[2]
        return InputError(
            f"{network.name} uses operators that TVM cannot import: {operators}; export the model without them"
        )
    node = _culprit(error)
    where = f"the {node.op_type} operator {node.name or node.output[0]!r} of " if node else ""
    return InputError(
        f"TVM cannot import {where}{network.name} ({gist(error)}); check the input shapes, or export it at opset 13"
    )


def _culprit(error: Exception) -> Optional[Any]:
    """The importer's errors name no node, but its variables are on the stack."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    scope = next((frame.f_locals for frame in frames if frame.f_code.co_name == "from_onnx"), {})
    if "graph" not in scope:
        return None
    nodes, made = list(scope["graph"].node), scope["g"]._nodes

    def is_sound(count: int) -> bool:
        """Types are checked late, so the node in hand may be failing for an earlier one."""
        try:
            return bool(infer_type(relay.Tuple([made[node.output[0]] for node in nodes[:count]])))
        except Exception:
            return False

    sound, unsound = 0, len(nodes) + 1
    while unsound - sound > 1:
        middle = (sound + unsound) // 2
        sound, unsound = (middle, unsound) if is_sound(middle) else (sound, middle)
    return nodes[sound] if sound < len(nodes) else None


def dependence_on_data(network: Network, module: Any) -> Optional[InputError]:
    """None if every size and every branch is known before the network runs."""
    for node in in_order(module["main"].body):
        is_sized_by_data = isinstance(node, relay.Call) and relay.ty.is_dynamic(node.checked_type)
        if is_sized_by_data or isinstance(node, (relay.If, relay.Let)):
            suspects = sorted({each.op_type for each in onnx.load(network.path).graph.node} & _DATA_DEPENDENT)
            operators = ", ".join(suspects) or operator_name(node).rpartition(".")[2].title()
            return InputError(
                f"{network.name} has sizes or branches that depend on its data, through {operators}; "
                "export the part with fixed sizes"
            )
    return None
