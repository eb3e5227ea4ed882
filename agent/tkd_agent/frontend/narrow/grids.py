"""The marks that round a tensor to narrow numbers, and their best places in the graph."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Optional, Sequence, Set

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.kinds import POOLS, RESHAPES, has_one_input

_MOVES = {*RESHAPES, "Concat", "Gather", "Resize", "Slice", "Transpose"}
LEVELS = 256

_SMOOTH = {*POOLS, "Add", "Mul"}  # whose results move as little as their inputs
_STANDARD_INPUTS = {"Clip": 3, "Conv": 3, "MatMul": 2}


class Grid(NamedTuple):
    """The values of a quantised tensor are `step` apart, and so many as `zero` of them are negative."""

    step: float
    zero: int


BFLOAT16 = Grid(0.0, 0)


def is_marked(node: Any) -> bool:
    """Says whether a node has the further inputs that `simplify/marking.py` describes."""
    return not node.domain and len(node.input) > _STANDARD_INPUTS.get(node.op_type, len(node.input))


def grid_of(editor: Editor, node: Any) -> Optional[Grid]:
    """Returns the grid to which a node rounds, if it is such a mark."""
    if node.op_type != "Clip" or not is_marked(node):
        return None
    least, _, step = (editor.constant(name).item() for name in node.input[1:])
    return Grid(step, round(-least / step)) if step else BFLOAT16


def is_move(node: Any) -> bool:
    """Says whether each element of a node's result is one of its inputs'."""
    return node.op_type in _MOVES and attribute(node, "mode", b"nearest") == b"nearest"


def _keeps_grid(node: Any) -> bool:
    return is_move(node) or node.op_type == "MaxPool"


def data_of(node: Any) -> Sequence[str]:
    """Returns the inputs whose elements a move takes."""
    return list(node.input if node.op_type == "Concat" else node.input[:1])


def place_marks(editor: Editor) -> None:
    """Rounds each tensor once, and before it is concatenated, so that the kernel which makes it can do that."""
    _drop_repeats(editor)
    while _lift(editor):
        _drop_repeats(editor)


def _drop_repeats(editor: Editor) -> None:
    grids: Dict[str, Optional[Grid]] = {}
    renamed: Dict[str, str] = {}
    for node in editor.nodes:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        result, grid = node.output[0], grid_of(editor, node)
        if grid and grid == grids.get(node.input[0]):
            renamed[result] = node.input[0]
            editor.add("Identity", node.input[:1], result)  # which stays only if it is an output
            continue
        if _keeps_grid(node) and len(given := set(map(grids.get, data_of(node)))) == 1:
            grid = given.pop()
        grids[result] = grid
        editor.keep(node)
    editor.commit()


def _lift(editor: Editor) -> bool:
    lifted: Set[str] = set()
    for node in editor.nodes:
        readers = editor.readers(node.output[0])
        is_alone = len(readers) == 1 and node.output[0] not in editor.outputs
        joins_tensors = node.op_type == "Concat" and not any(map(editor.is_constant, node.input))
        if joins_tensors and is_alone and grid_of(editor, readers[0]):
            mark = readers[0]
            parts = [editor.add("Clip", [name, *mark.input[1:]], editor.new_name(name)) for name in node.input]
            lifted.add(editor.add("Concat", parts, mark.output[0], axis=attribute(node, "axis")))
        elif node.output[0] not in lifted:
            editor.keep(node)
    editor.commit()
    return bool(lifted)


def mark_bfloat16(editor: Editor) -> None:
    """Marks each convolution and product with fixed weights, and rounds what it reads where that is computed."""
    _split_gemms(editor)
    products = [node for node in editor.nodes if _is_float_product(editor, node)]
    leading = {node.output[0] for node in products}  # the results of the nodes that must read rounded tensors
    wanted = {node.input[0] for node in products}
    for node in reversed(editor.nodes):
        result = node.output[0]
        may_pass = (
            _keeps_grid(node) and not any(map(editor.is_constant, data_of(node))) and result not in editor.outputs
        )
        if result in wanted and may_pass and _all_take_rounding(editor, result, leading):
            wanted.remove(result)
            wanted.update(data_of(node))
            leading.add(result)
    # A residual sum reads the rounded tensor too, or a kernel would have to write it twice.
    shared = {node.output[0] for node in editor.nodes if _all_take_rounding(editor, node.output[0], leading)}
    for node in products:
        ones = np.ones(editor.constant(node.input[1]).shape[0 if node.op_type == "Conv" else 1], np.float32)
        if node.op_type == "Conv":
            node.input[2:] = [*filter(None, node.input[2:])] or [editor.add_constant(0 * ones)]
        node.input.append(editor.add_constant(ones))

    limits = [editor.add_constant(np.array(each, np.float32)) for each in (-np.inf, np.inf, BFLOAT16.step)]
    rounded: Dict[str, str] = {}
    for node in editor.nodes:
        for name in wanted.intersection(node.input).difference(rounded):
            rounded[name] = editor.add("Clip", [name, *limits], editor.new_name(name))
        is_leading = node.output[0] in leading
        node.input[:] = [rounded.get(name, name) if is_leading or name in shared else name for name in node.input]
        editor.keep(node)
    editor.commit()


def _all_take_rounding(editor: Editor, name: str, leading: Set[str]) -> bool:
    return all(each.output[0] in leading or each.op_type in _SMOOTH for each in editor.readers(name))


def _split_gemms(editor: Editor) -> None:
    for node in editor.nodes:
        if node.op_type != "Gemm" or attribute(node, "transA") or not has_one_input(editor, node):
            editor.keep(node)
            continue
        weights = editor.constant(node.input[1]) * np.float32(attribute(node, "alpha", 1))
        bias = sum(map(editor.constant, filter(None, node.input[2:])), np.float32(0)) * attribute(node, "beta", 1)
        product = editor.add(
            "MatMul", [node.input[0], editor.add_constant(weights.T if attribute(node, "transB") else weights)]
        )
        editor.add("Add", [product, editor.add_constant(np.asarray(bias, weights.dtype))], node.output[0])
    editor.commit()


def _is_float_product(editor: Editor, node: Any) -> bool:
    if node.op_type not in ("Conv", "MatMul") or is_marked(node) or not has_one_input(editor, node):
        return False
    rank = 4 if node.op_type == "Conv" else 2
    return editor.constant(node.input[1]).ndim == rank and len(editor.shape(node.input[0]) or ()) >= rank
