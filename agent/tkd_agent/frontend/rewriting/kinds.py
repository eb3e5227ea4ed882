"""Tells the nodes apart by what they do with an image's channels."""

from __future__ import annotations

from typing import Any, Optional

from tkd_agent.frontend.rewriting.editor import Editor, attribute

POOLS = {"AveragePool", "GlobalAveragePool", "MaxPool"}
RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
ACTIVATIONS = {"Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}


def channels_of(editor: Editor, name: str) -> Optional[int]:
    """Returns how many channels a tensor has, if it is a float32 image that the graph computes."""
    shape = editor.shape(name) or ()
    return shape[1] if len(shape) == 4 else None


def has_one_input(editor: Editor, node: Any) -> bool:
    """Says whether it is a standard operator with one result, whose other inputs are all constants."""
    return not node.domain and len(node.output) == 1 and all(map(editor.is_constant, filter(None, node.input[1:])))


def is_dense(editor: Editor, node: Any) -> bool:
    """Says whether it is a convolution with fixed filters, in one group."""
    return _is_convolution(editor, node) and attribute(node, "group", 1) == 1


def is_depthwise(editor: Editor, node: Any) -> bool:
    """Says whether it is a convolution with one fixed filter for each channel."""
    is_kept = _is_convolution(editor, node) and _keeps_channels(editor, node)
    return is_kept and channels_of(editor, node.input[0]) == attribute(node, "group")


def is_channelwise(editor: Editor, node: Any) -> bool:
    """Says whether it computes each channel from the same one of its one input."""
    is_plain = node.op_type in {*POOLS, *ACTIVATIONS, "Resize"} and has_one_input(editor, node)
    return (is_plain and _keeps_channels(editor, node)) or is_depthwise(editor, node)


def set_groups(convolution: Any, groups: int) -> None:
    """Changes the count of a convolution that has one."""
    next(each for each in convolution.attribute if each.name == "group").i = groups


def _is_convolution(editor: Editor, node: Any) -> bool:
    return node.op_type == "Conv" and has_one_input(editor, node) and channels_of(editor, node.output[0]) is not None


def _keeps_channels(editor: Editor, node: Any) -> bool:
    channels = channels_of(editor, node.output[0])
    return channels is not None and channels == channels_of(editor, node.input[0])
