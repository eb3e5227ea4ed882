"""Which nodes of an ONNX graph matter, and the two edits that a user can ask for: `--outputs` and `--fix`."""

from __future__ import annotations

import difflib
import io
from typing import Any, Iterable, List, Mapping, Sequence, Set, Union

from tkd_core.errors import InputError, gist
from tkd_core.system.files import PathLike, read_file
from tkd_core.system.limits import NETWORK_BYTES

Fixed = Mapping[str, Union[float, PathLike]]  # a number or a .npy file, by an input's name

_WEIGHTS_APART = 4  # the first IR version in which a weight need not be an input


def branches(node: Any) -> List[Any]:
    """Returns the graphs inside a node, such as an If's two or a Loop's body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: Any) -> Set[str]:
    """Returns the tensors that a node reads. A branch or a loop's body also reads those of the graph around it."""
    names = set(node.input)
    for graph in branches(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}.union(*(inner.output for inner in graph.node))
        names |= {value.name for value in graph.output}.union(*map(reads, graph.node)) - own
    return names - {""}


def needed_nodes(nodes: Sequence[Any], outputs: Iterable[str]) -> List[Any]:
    """Returns the nodes that reach the outputs, each after those that it reads. Not every exporter sorts them."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sources = [sorted({makers[name] for name in reads(node) if name in makers}) for node in nodes]
    needed, waiting = set(), [makers[name] for name in outputs if name in makers]
    while waiting:
        if (number := waiting.pop()) not in needed:
            needed.add(number)
            waiting += sources[number]
    ordered, met, path = [], set(), [(number, False) for number in sorted(needed, reverse=True)]
    while path:
        number, is_ready = path.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in met:
            met.add(number)
            path += [(number, True), *((source, False) for source in reversed(sources[number]))]
    return ordered


def varying(nodes: Iterable[Any], inputs: Iterable[str]) -> Set[str]:
    """Returns the tensors that change with the data of some inputs. The nodes must be in order."""
    names = set(inputs)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and names & reads(node):
            names.update(filter(None, node.output))
    return names


def end_at(model: Any, name: str, outputs: Sequence[str]) -> None:
    """Makes some tensors the model's outputs, and drops the nodes, weights and inputs that they do not need."""
    import onnx

    graph = model.graph
    computed = [tensor for node in graph.node for tensor in node.output if tensor]
    for output in outputs:
        if output not in computed:
            by_node = [node.output[0] for node in graph.node if node.name == output and node.output]
            close = by_node or difflib.get_close_matches(output, computed, 3, 0.5) or computed[-3:]
            raise InputError(
                f"--outputs names {output!r}, which no node of {name} computes; "
                f"give the name of a tensor, such as {' or '.join(map(repr, close))}"
            )
    declared = {value.name: value for value in graph.output}
    values = [declared.get(output, onnx.ValueInfoProto(name=output)) for output in dict.fromkeys(outputs)]
    nodes = needed_nodes(list(graph.node), outputs)
    read = set().union(*map(reads, nodes))
    kept = [(graph.output, values), (graph.node, nodes)]
    kept += [(field, [each for each in field if each.name in read]) for field in (graph.input, graph.initializer)]
    for field, messages in kept:
        del field[:]
        field.extend(messages)


def fix_inputs(model: Any, name: str, fixed: Fixed) -> None:
    """Turns some inputs into weights."""
    from onnx import numpy_helper

    graph = model.graph
    weights = {weight.name for weight in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    for input_name, given in fixed.items():
        if input_name not in inputs:
            known = ", ".join(map(repr, inputs))
            raise InputError(f"--fix names {input_name!r}, which is not an input of {name}; its inputs are {known}")
        graph.initializer.append(numpy_helper.from_array(_fixed_array(inputs[input_name], given), input_name))
        graph.input.remove(inputs[input_name])
    model.ir_version = max(model.ir_version, _WEIGHTS_APART)


def parse_array(name: str, content: bytes) -> Any:
    """Reads the content of a .npy file for the input `name`. It unpickles nothing."""
    import numpy as np

    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever Python's tokenizer does
        raise InputError(
            f"the file for input {name!r} is not an array ({gist(error)}); write it with numpy.save"
        ) from None


def _fixed_array(value: Any, given: Union[float, PathLike]) -> Any:
    """A number fills the input's whole shape."""
    import numpy as np
    from onnx import helper

    tensor, name = value.type.tensor_type, value.name
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise InputError(f"input {name!r} is no tensor, so --fix cannot give it a value; export the model without it")
    dtype, sizes = helper.tensor_dtype_to_np_dtype(tensor.elem_type), [size.dim_value for size in tensor.shape.dim]
    if not isinstance(given, (int, float)):
        array = parse_array(name, read_file(given, NETWORK_BYTES))
    elif min(sizes, default=1) > 0:
        array = np.full(sizes, given)
    else:
        raise InputError(f"the model leaves a size of input {name!r} open; give its values as --fix {name}=FILE.npy")
    fits = len(sizes) == array.ndim and all(size <= 0 or size == own for size, own in zip(sizes, array.shape))
    if tensor.HasField("shape") and not fits:
        wanted = ", ".join(str(size) if size > 0 else "any" for size in sizes)
        raise InputError(f"input {name!r} takes the shape ({wanted}), not {array.shape}; correct the file of --fix")
    with np.errstate(all="ignore"):
        kept = np.isfinite if dtype.kind == "f" else np.asarray  # a float may be rounded, and must not overflow
        if array.dtype.kind not in "biuf" or not np.array_equal(kept(array.astype(dtype)), kept(array)):
            raise InputError(
                f"input {name!r} takes {dtype}, which cannot hold that value of --fix; give one that it can"
            )
        return array.astype(dtype)
