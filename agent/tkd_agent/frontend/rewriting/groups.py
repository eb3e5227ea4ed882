"""A convolution in groups as a few plain ones, which have tilings and Winograd's algorithms.

Groups that are narrower than the vectors are taken together, with zeros between their filters.
"""

from __future__ import annotations

import copy
from typing import Any, List, Optional

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.kinds import ACTIVATIONS, channels_of, has_one_input, is_depthwise, set_groups

_FEWEST_LANES = 4
_MOST_PARTS = 32


def split_groups(editor: Editor, lanes: int) -> bool:
    """Rewrites each convolution in groups that is not depthwise, and says whether there was one."""
    taken: List[str] = []  # the results that a rewrite has given
    for node in editor.nodes:
        parts = _parts(editor, node, lanes)
        if parts:
            taken.append(_split(editor, node, parts))
        elif node.output[0] not in taken:
            editor.keep(node)
    editor.commit()
    return bool(taken)


def _parts(editor: Editor, node: Any, lanes: int) -> Optional[int]:
    """Returns the most plain convolutions that each fill a vector."""
    groups, outputs = attribute(node, "group", 1), channels_of(editor, node.output[0])
    if node.op_type != "Conv" or groups == 1 or not outputs or lanes < _FEWEST_LANES:
        return None
    if not has_one_input(editor, node) or is_depthwise(editor, node):
        return None
    counts = [parts for parts in range(1, min(groups, _MOST_PARTS) + 1) if groups % parts == 0]
    return max((parts for parts in counts if outputs // parts >= lanes), default=1)


def _split(editor: Editor, node: Any, parts: int) -> str:
    """An activation that follows goes into each part, ahead of the concatenation. It returns the result."""
    filters, merged = editor.constant(node.input[1]), attribute(node, "group") // parts
    by_group = filters.reshape(parts, merged, -1, *filters.shape[1:])
    blocks = np.einsum("pgoihw,gk->pgokihw", by_group, np.eye(merged, dtype=filters.dtype))
    inputs, biases = merged * filters.shape[1], [editor.constant(name) for name in filter(None, node.input[2:])]
    first, *others = editor.readers(node.output[0]) or [node]
    is_alone = not others and node.output[0] not in editor.outputs and has_one_input(editor, first)
    tail = [first] if is_alone and first.op_type in ACTIVATIONS else []

    results = []
    for part in range(parts):
        weights = (
            blocks[part].reshape(-1, inputs, *filters.shape[2:]),
            *(np.split(each, parts)[part] for each in biases),
        )
        result = editor.add_slice(node.input[0], [1], [part * inputs], [(part + 1) * inputs])
        steps = copy.deepcopy([node, *tail])
        steps[0].input[1:] = map(editor.add_constant, weights)
        set_groups(steps[0], 1)
        for step in steps:
            step.name, step.input[0] = "", result
            step.output[0] = result = editor.new_name(step.output[0])
            editor.keep(step)
        results.append(result)
    return editor.add("Concat", results, (tail or [node])[0].output[0], axis=1)
