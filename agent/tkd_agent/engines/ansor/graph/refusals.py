"""Finds what in a model Relay cannot take."""

from __future__ import annotations

from typing import Any, Optional

from tvm import relay

from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name
from tkd_agent.engines.common.refusals import depends_on_data
from tkd_agent.frontend.network import Network
from tkd_core.errors import InputError


def dependence_on_data(network: Network, module: Any) -> Optional[InputError]:
    """Returns None if every size and every branch is known before the network runs."""
    for node in in_order(module["main"].body):
        is_sized_by_data = isinstance(node, relay.Call) and relay.ty.is_dynamic(node.checked_type)
        if is_sized_by_data or isinstance(node, (relay.If, relay.Let)):
            return depends_on_data(network, operator_name(node))
    return None
