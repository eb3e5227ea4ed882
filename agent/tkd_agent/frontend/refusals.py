"""Why a model cannot be compiled, by its own nodes, and the option that would get round them."""

from __future__ import annotations

import math
import re
import shlex
from contextlib import suppress
from typing import Any, List, Optional, Sequence

from tkd_agent.frontend.network import Network, origin_of
from tkd_core.errors import InputError, gist
from tkd_core.jobs.graphs import needed_nodes, reads, varying

_SETTING = 8  # elements, at most, of an input that is a setting and not data
# The inputs that decide what such a node does. For any other operator they are all but the first.
_DECIDING = {"If": slice(1), "Loop": slice(2)}
_DECIDING.update(dict.fromkeys(["ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"], slice(None)))
_UNKNOWN_TO_TVM = "not supported for frontend ONNX: "
_UNKNOWN_TO_RUNTIME = re.compile(r"(?P<operator>\w+)\(-?\d+\) (is not a registered|node with name '(?P<node>.*)')")


def label(node: Any) -> str:
    """Returns what a message calls a node."""
    return f"the {node.op_type} operator {node.name or next(filter(None, node.output))!r}"


def refusal(network: Network, faulty: Sequence[Any], reason: str) -> InputError:
    """The `faulty` nodes are of this network, or of the one that it was rewritten from. `reason` is the first's."""
    graph = network.as_given().graph().graph
    nodes = needed_nodes(graph.node, network.outputs)
    makers = {name: node for node in nodes for name in node.output}
    own = [makers.get(origin_of(next(filter(None, node.output))), node) for node in faulty]
    remedy = _fixing(network, graph, own[0]) if "the data" in reason else None
    return InputError(f"{label(own[0])} of {network.name} {reason}; {remedy or cutting(network, own)}")


def failed_import(network: Network, error: BaseException, node: Optional[Any]) -> InputError:
    """Returns the refusal for an importer's error. `node` is the one at fault, if that is known."""
    if _UNKNOWN_TO_TVM in str(error):
        operators = gist(error).rpartition(": ")[2].split(", ")
        faulty = [each for each in network.graph().graph.node if each.op_type in operators]
        others = sorted(set(operators) - {faulty[0].op_type})
        return refusal(network, faulty, "is one that TVM cannot import" + "".join(f", as is {each}" for each in others))
    if node:
        return refusal(network, [node], f"cannot be imported by TVM ({gist(error)})")
    return InputError(f"TVM cannot import {network.name} ({gist(error)}); --outputs ends it early, to find the cause")


def too_new(network: Network, runtime: str) -> InputError:
    """Returns the refusal for a model whose opset or format that version of ONNX Runtime does not know."""
    shapes = (f"{name}={','.join(map(str, network.inputs[name][1]))}" for name in network.sized)
    options = "".join(f" {_option('--shape', shape)}" for shape in shapes)
    return InputError(
        f"{network.name} is too new for the agent's ONNX Runtime, {runtime}; on a machine with a newer one, run "
        f"`tkd-agent simplify {shlex.quote(network.name)} --out simplified.onnx{options}` with any --outputs and --fix "
        "that you gave here, and tune that file with neither"
    )


def failed_run(network: Network, cause: str) -> InputError:
    """Returns the refusal for an error of ONNX Runtime's, which may be that it lacks an operator."""
    if lacked := _UNKNOWN_TO_RUNTIME.search(cause):
        alike = [node for node in network.graph().graph.node if node.op_type == lacked["operator"]]
        if faulty := [node for node in alike if node.name == lacked["node"]] or alike:
            return refusal(network, faulty, "is one that the agent's ONNX Runtime lacks, and the check needs it")
    remedy = "check --shape, give real data with --input, or end the model early with --outputs"
    return InputError(f"ONNX Runtime cannot run {network.name} ({cause}); {remedy}")


def depends_on_data(network: Network) -> InputError:
    """Returns the refusal for a simplified network in which an engine has found a size that is open."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(network.graph()).graph
    settled = {weight.name for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(size.HasField("dim_value") for size in tensor.shape.dim):
            settled.add(value.name)
    unsettled = [node for node in graph.node if not settled.issuperset(filter(None, node.output))]
    firsts = [node for node in unsettled if not node.domain and reads(node) <= settled]
    return refusal(network, firsts or unsettled or graph.node[-1:], "has a size that depends on the data")


def refuse_branches_on_settings(network: Network) -> None:
    """Both branches could run, but a model's user knows the setting, such as a sample rate, and needs only one."""
    graph = network.graph().graph
    nodes = needed_nodes(graph.node, network.outputs)
    for node in (node for node in nodes if node.op_type == "If"):
        remedy = _fixing(network, graph, node, kinds=("bool", "int", "uint"))
        if remedy and not _is_computed_with(network, nodes, _deciding_inputs(network, graph, node)):
            raise InputError(f"{label(node)} of {network.name} branches on an input; {remedy}")


def _is_computed_with(network: Network, nodes: Sequence[Any], inputs: Sequence[str]) -> bool:
    """Says whether some inputs reach the outputs other than by choosing a branch, as a token does and no setting."""
    names = set(inputs)
    for node in nodes:
        if names & (reads(node) - set(node.input) if node.op_type == "If" else reads(node)):
            names.update(filter(None, node.output))
    return not names.isdisjoint(network.outputs)


def cutting(network: Network, faulty: Sequence[Any]) -> str:
    """Returns the advice to end the model before some of its own nodes."""
    nodes = needed_nodes(network.as_given().graph().graph.node, network.outputs)
    lost = {name for node in faulty for name in node.output if name}
    wanted: List[str] = []
    for node in nodes:
        if lost.intersection(node.output) or lost & reads(node):
            lost.update(filter(None, node.output))
            wanted += [*node.input, *sorted(reads(node))]
    computed = varying(nodes, network.inputs) - set(network.inputs) - lost
    outputs = [name for name in dict.fromkeys([*network.outputs, *wanted]) if name in computed]
    if not outputs:
        return "export the model without it, and do that step in your own code"
    options = " ".join(_option("--outputs", name) for name in outputs)
    return f"end the model before it, and do the rest in your own code: {options}"


def _deciding(node: Any) -> Sequence[str]:
    return list(node.input[_DECIDING.get(node.op_type, slice(1, None))])


def _deciding_inputs(network: Network, graph: Any, node: Any) -> List[str]:
    before = needed_nodes(graph.node, _deciding(node))
    return [name for name in network.inputs if varying(before, [name]).intersection(_deciding(node))]


def _fixing(network: Network, graph: Any, node: Any, kinds: Sequence[str] = ("",)) -> Optional[str]:
    """Returns the advice to fix the inputs that decide what a node does, if all are settings of those kinds."""
    before, sources = needed_nodes(graph.node, _deciding(node)), _deciding_inputs(network, graph, node)
    facts = [network.inputs[name] for name in sources]
    if len(facts) in (0, len(network.inputs)):  # the library must be left some input
        return None
    if any(math.prod(shape) > _SETTING or not dtype.startswith(tuple(kinds)) for dtype, shape in facts):
        return None
    options = (_option("--fix", f"{name}={_likely_value(network, graph, before, name)}") for name in sources)
    return f"make it a constant: {' '.join(options)}"


def _likely_value(network: Network, graph: Any, nodes: Sequence[Any], name: str) -> str:
    """That is the number to which the model compares the input, if there is one."""
    from onnx import numpy_helper

    from tkd_agent.frontend.simplify.standard import constant_of
    from tkd_agent.frontend.simplify.values import Unsupported

    dtype, shape = network.inputs[name]
    if math.prod(shape) > 1 or name in network.sized:
        return "FILE.npy"
    constants = {weight.name: weight for weight in graph.initializer}
    for node in (node for node in nodes if node.op_type == "Constant"):
        with suppress(Unsupported):
            constants[node.output[0]] = constant_of(node.attribute[0])
    copies = {name}
    for node in nodes:
        if node.op_type in ("Cast", "Identity", "Reshape", "Squeeze") and node.input[0] in copies:
            copies.update(node.output)
        if node.op_type == "Equal" and copies.intersection(node.input):
            for other in (constants[each] for each in node.input if each in constants):
                if math.prod(other.dims) == 1:
                    return str(numpy_helper.to_array(other).item() + 0)
    return "1" if dtype == "bool" else "NUMBER"


def _option(flag: str, value: str) -> str:
    return f"{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
