"""A convolution over a sequence as one over an image of a single column, which has tilings and the fast layout.

The activations, sums and pools between such convolutions become images too, so the layout changes only at the ends.
"""

from __future__ import annotations

from typing import Any, Dict

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor
from tkd_agent.frontend.rewriting.kinds import ACTIVATIONS, POOLS, has_one_input

_ARITHMETIC = "Add", "Div", "Mul", "Sub"


def as_images(editor: Editor) -> bool:
    """Rewrites each convolution of one dimension, and says whether there was one."""
    images: Dict[str, str] = {}  # the name of each sequence's image
    changed = False

    def image_of(name: str) -> str:
        if editor.is_constant(name):
            values = editor.constant(name)
            return editor.add_constant(values[..., None]) if values.ndim else name
        if name not in images:
            images[name] = editor.add_reshape(name, [*(editor.shape(name) or ()), 1])
        return images[name]

    for node in editor.nodes:
        result, shape = node.output[0], editor.shape(node.output[0]) or ()
        if len(shape) != 3 or not _suits(editor, node, any(name in images for name in node.input)):
            editor.keep(node)
            continue
        operands = len(node.input) if node.op_type in _ARITHMETIC else 2 if "Conv" in node.op_type else 1
        node.input[:operands] = map(image_of, node.input[:operands])
        node.output[0] = images[result] = editor.new_name(result)
        _add_a_column(node)
        editor.keep(node)
        editor.add_reshape(images[result], shape, result)  # which is dropped if only images are read
        changed = True
    editor.commit()
    return changed


def _suits(editor: Editor, node: Any, reads_an_image: bool) -> bool:
    if node.op_type in _ARITHMETIC and not node.domain:
        return reads_an_image and all(editor.is_constant(name) or editor.shape(name) for name in node.input)
    follows = reads_an_image and node.op_type in {*ACTIVATIONS, *POOLS}
    is_wanted = follows or node.op_type in ("Conv", "ConvTranspose")
    return is_wanted and has_one_input(editor, node) and editor.shape(node.input[0]) is not None


def _add_a_column(node: Any) -> None:
    for each in node.attribute:
        if each.name == "pads":
            each.ints[:] = np.array([[side, 0] for side in each.ints]).ravel().tolist()
        elif each.name in ("dilations", "kernel_shape", "output_padding", "output_shape", "strides"):
            each.ints.append(int(each.name != "output_padding"))
