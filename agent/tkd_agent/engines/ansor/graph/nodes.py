"""Makes Relay's ONNX importer take a time in proportion to the model's nodes.

After each node, the importer infers the types and folds the constants of all that came before it. So each node here
reads variables that stand for its inputs, and those are replaced by what computes them at the end.
"""

from __future__ import annotations

import copy
from functools import partialmethod
from types import SimpleNamespace
from typing import Any, Callable, Dict, List, Optional, Tuple

from tvm import relay
from tvm.relay.frontend import onnx
from tvm.relay.frontend.common import infer_type
from tvm.relay.frontend.onnx import GraphProto

from tkd_agent.engines.ansor.graph.folding import fold_large
from tkd_agent.engines.ansor.graph.rewriting import ANCHOR
from tkd_agent.frontend.progress import counted

_SPAN = relay.Span(relay.SourceName("tkd"), 0, 0, 0, 0)  # the importer would replace a variable that has none


class NodeFailed(Exception):
    """The importer's errors name no node, so this one carries the node at fault. Its cause is the error."""

    def __init__(self, node: Any) -> None:
        self.node = node


def register() -> None:
    """Puts this way of reading nodes in the place of the importer's own."""
    stock_fold = onnx.fold_constant
    onnx.fold_constant = lambda expression, module=None: stock_fold(fold_large(expression), module)
    GraphProto._construct_nodes = partialmethod(_construct_nodes, GraphProto._construct_nodes)


def _construct_nodes(importer: Any, stock: Callable[[Any, Any], None], graph: Any) -> None:
    values: Dict[str, Any] = importer._nodes
    definitions: List[Tuple[List[Any], Any]] = []  # each node's variables, and the tuple that they stand for
    unsound: Optional[Any] = None
    for node in counted(graph.node, "reading node"):
        renamed = copy.copy(node)  # the importer gives its operators a span with the node's name
        renamed.name = ANCHOR + next(iter(node.output), "")
        try:
            stock(importer, SimpleNamespace(node=[renamed]))
        except Exception as error:  # the importer raises whatever its converters happen to
            raise NodeFailed(unsound or node) from error
        names = [name for name in node.output if isinstance(values.get(name), (relay.Call, relay.TupleGetItem))]
        results = relay.Tuple([values[name] for name in names])
        try:
            kinds = list(infer_type(results).checked_type.fields) if names else []
        except Exception:  # it fails the import only if an output needs it
            unsound = unsound or node
            continue
        # An open size may yet be settled by what computes it, so that must stay in sight.
        if names and all(isinstance(kind, relay.TensorType) and not relay.ty.is_dynamic(kind) for kind in kinds):
            variables = [relay.Var(f"tkd {len(definitions)}.{n}", kind, _SPAN) for n, kind in enumerate(kinds)]
            definitions.append((variables, results))
            values.update(zip(names, variables))

    meanings: Dict[Any, Any] = {}

    def resolved(expression: Any) -> Any:
        used = [variable for variable in relay.analysis.free_vars(expression) if variable in meanings]
        return relay.bind(expression, {variable: meanings[variable] for variable in used})

    for variables, results in definitions:
        meanings.update(zip(variables, resolved(results).fields))
    names = [output.name for output in graph.output]
    outputs = resolved(relay.Tuple([values[name] for name in names]))
    values.update(zip(names, outputs.fields))
    if unsound:
        try:
            infer_type(outputs)
        except Exception as error:
            raise NodeFailed(unsound) from error
