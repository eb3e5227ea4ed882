"""Rewrites from ONNX to ONNX that make the tuned library faster. They come before either engine."""

from __future__ import annotations

import traceback
from pathlib import Path

from msgspec.structs import replace

from tkd_agent.frontend.network import Network
from tkd_agent.frontend.rewriting.channels import fold_channel_moves
from tkd_agent.frontend.rewriting.convolutions import as_plain_convolutions
from tkd_agent.frontend.rewriting.editor import Editor
from tkd_agent.frontend.simplify import simplified

_REWRITES = as_plain_convolutions, fold_channel_moves
_WORTH_A_LOOK = {"ConvTranspose", "Gather", "Slice", "Split", "Transpose"}  # beside a convolution


def rewritten(network: Network, path: Path) -> Network:
    """Returns a network at `path` that computes the same with less work between its layers, or else `network`."""
    operators = {node.op_type for node in network.graph().graph.node}
    if not operators & {"Conv", "ConvTranspose"} or not operators & _WORTH_A_LOOK:
        return network
    try:
        editor = Editor(simplified(network, path), path.parent)
        changed = [rewrite(editor) for rewrite in _REWRITES]
    except Exception:  # ONNX's and its runtime's errors share no base class, and the model is still right as it was
        traceback.print_exc()
        return network
    if not any(changed):
        return network
    editor.write(path)
    return replace(network, path=str(path))
