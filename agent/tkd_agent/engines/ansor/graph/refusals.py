"""Finds what in a model Relay cannot take."""

from __future__ import annotations

import traceback
from typing import Any, Optional

from tvm import relay
from tvm.relay.frontend.common import infer_type

from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name
from tkd_agent.engines.common.refusals import depends_on_data
from tkd_agent.frontend.network import Network
from tkd_core.errors import InputError


def culprit(error: Exception) -> Optional[Any]:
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
            return depends_on_data(network, operator_name(node))
    return None
