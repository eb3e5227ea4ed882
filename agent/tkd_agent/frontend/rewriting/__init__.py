"""Rewrites from ONNX to ONNX that make the tuned library faster. They come before either engine."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

from tkd_agent.frontend.folding import folded
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.rewriting.channels import fold_channel_moves
from tkd_agent.frontend.rewriting.convolutions import as_plain_convolutions
from tkd_agent.frontend.rewriting.editor import Editor, attribute
from tkd_agent.frontend.rewriting.groups import split_groups
from tkd_agent.frontend.rewriting.padding import pad_channels, padded_count
from tkd_agent.frontend.rewriting.sequences import as_images

_WORTH_A_LOOK = {"ConvTranspose", "Gather", "Slice", "Split", "Transpose"}  # beside a convolution


def rewritten(network: Network, path: Path, lanes: int = 1, splits_groups: bool = True) -> Network:
    """Returns a network at `path` with less work between its layers than this simplified one, or else that one.

    `lanes` are those of the vectors that will run along its channels.
    """
    if not _is_worth_a_look(network.graph().graph, lanes):
        return network
    try:
        editor = Editor(folded(network, path), path.parent)
        is_changed = rewrite(editor, lanes, splits_groups)
    except Exception:  # ONNX's and its runtime's errors share no base class, and the model is still right as it was
        traceback.print_exc()
        return network
    if not is_changed:
        return network
    editor.write(path)
    return network.rewritten_at(path)


def rewrite(editor: Editor, lanes: int, splits_groups: bool = True) -> bool:
    """Runs every rewrite, and says whether any changed the graph."""
    changed = [as_images(editor), as_plain_convolutions(editor), splits_groups and split_groups(editor, lanes)]
    return any([*changed, fold_channel_moves(editor), pad_channels(editor, lanes)])


def _is_worth_a_look(graph: Any, lanes: int) -> bool:
    """Folding the constants takes a second, and a copy of the weights."""
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type in ("Conv", "ConvTranspose")]
    if convolutions and any(node.op_type in _WORTH_A_LOOK for node in graph.node):
        return True
    filters = [
        (shapes[node.input[1]], attribute(node, "group", 1)) for node in convolutions if shapes.get(node.input[1])
    ]
    return any(
        padded_count(shape[0], lanes) > shape[0] or len(shape) == 3 or min(groups, shape[1]) > 1
        for shape, groups in filters
    )
