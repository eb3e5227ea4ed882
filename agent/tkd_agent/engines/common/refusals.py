"""Why TVM cannot take a model, in the model's own operators."""

from __future__ import annotations

from typing import Any, Optional

from tkd_agent.frontend.network import Network
from tkd_core.errors import InputError, gist

_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}


def failed_import(network: Network, error: BaseException, node: Optional[Any]) -> InputError:
    """Returns the refusal for an importer's error. `node` is the ONNX node at fault, if that is known."""
    if "not supported for frontend ONNX: " in str(error):
        operators = ", ".join(sorted(gist(error).rpartition(": ")[2].split(", ")))
        return InputError(
            f"{network.name} uses operators that TVM cannot import: {operators}; export the model without them"
        )
    where = f"the {node.op_type} operator {node.name or node.output[0]!r} of " if node else ""
    return InputError(
        f"TVM cannot import {where}{network.name} ({gist(error)}); check the input shapes, or export it at opset 13"
    )


def depends_on_data(network: Network, operator: str) -> InputError:
    """`operator` is TVM's name for the one at fault."""
    suspects = sorted({each.op_type for each in network.graph().graph.node} & _DATA_DEPENDENT)
    operators = ", ".join(suspects) or operator.rpartition(".")[2].title()
    return InputError(
        f"{network.name} has sizes or branches that depend on its data, through {operators}; "
        "export the part with fixed sizes"
    )
