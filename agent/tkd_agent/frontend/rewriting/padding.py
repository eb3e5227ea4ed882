"""Gives images a whole number of vectors of channels, from the convolution that makes them to those that read them.

The added channels have filters of zeros on both sides. So a depthwise convolution of 72 channels runs in full vectors
of 16, and nothing is cut off or copied on the way.
"""

from __future__ import annotations

from typing import Any, Dict, List, Set

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor
from tkd_agent.frontend.rewriting.kinds import POOLS, channels_of, is_channelwise, is_dense, is_depthwise, set_groups

_ARITHMETIC = "Add", "Mul", "Sub"
_MOST_WASTE = 4 / 3


def padded_count(channels: int, lanes: int) -> int:
    """Returns the next whole number of vectors, unless that is too many more."""
    padded = channels + -channels % lanes
    return padded if padded <= _MOST_WASTE * channels else channels


def pad_channels(editor: Editor, lanes: int) -> bool:
    """Rewrites the graph for vectors of so many lanes, and says whether it padded anything."""
    counts = {}
    for family in _families(editor):
        channels = channels_of(editor, family[0]) or 0
        if padded_count(channels, lanes) > channels and _gains(editor, family):
            counts.update(dict.fromkeys(family, padded_count(channels, lanes)))
    if not counts:
        return False
    # A padded tensor has a new name, and the old one goes to its real channels, for whatever else reads those.
    names = {name: editor.new_name(name) for name in counts}
    wanted = editor.outputs | {name for node in editor.nodes if not _takes_padding(editor, node) for name in node.input}
    for node in editor.nodes:
        if not _takes_padding(editor, node):
            editor.keep(node)
            continue
        result = node.output[0]
        if node.op_type == "Conv":
            _pad_filters(editor, node, counts.get(node.input[0], 0), counts.get(result, 0))
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[0] = names.get(result, result)
        editor.keep(node)
        if result in counts and result in wanted:
            editor.add_slice(names[result], [1], [0], [channels_of(editor, result) or 0], result)
    editor.commit()
    return True


def _passes_padding_on(editor: Editor, node: Any) -> bool:
    """Its result has the channels of its inputs, and a finite value in each that is added."""
    if node.op_type not in _ARITHMETIC or node.domain:
        return node.op_type != "Resize" and is_channelwise(editor, node)  # whose sizes may count the channels
    channels = channels_of(editor, node.output[0])
    return channels is not None and all(
        editor.constant(name).size == 1 if editor.is_constant(name) else channels_of(editor, name) == channels
        for name in node.input
    )


def _takes_padding(editor: Editor, node: Any) -> bool:
    return is_dense(editor, node) or _passes_padding_on(editor, node)


def _families(editor: Editor) -> List[List[str]]:
    """Returns the sets of tensors that must have the same channels, if convolutions make all of them."""
    families: Dict[str, List[str]] = {}
    made: Set[str] = set()
    for node in filter(lambda node: _takes_padding(editor, node), editor.nodes):
        made.add(node.output[0])
        family = [node.output[0]]
        for name in () if is_dense(editor, node) else node.input:
            if name and not editor.is_constant(name) and name not in family:
                family += families.get(name, [name])
        families.update(dict.fromkeys(family, family))
    return [family for name, family in families.items() if name == family[0] and made.issuperset(family)]


def _gains(editor: Editor, family: List[str]) -> bool:
    """A convolution can pad its own result. More channels cost those that read them, unless a window gains too."""
    readers = [reader for name in family for reader in editor.readers(name)]
    has_window = any(is_depthwise(editor, reader) or reader.op_type in POOLS for reader in readers)
    return has_window or not any(is_dense(editor, reader) for reader in readers)


def _pad_filters(editor: Editor, node: Any, inputs: int, outputs: int) -> None:
    """A count of 0 leaves that side as it is."""
    if is_depthwise(editor, node) and outputs:
        set_groups(node, outputs)
        inputs = 0
    for position, name in enumerate(node.input) if inputs or outputs else ():
        if position and name:
            weights = editor.constant(name)
            wanted = [outputs, inputs, 0, 0][: weights.ndim]
            sides = [(0, max(count - size, 0)) for count, size in zip(wanted, weights.shape)]
            node.input[position] = editor.add_constant(np.pad(weights, sides))
