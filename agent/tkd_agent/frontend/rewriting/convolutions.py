"""A transposed convolution as a plain one, which has tilings and does no arithmetic on zeros.

With a stride of s, each of the s x s phases of the result is a plain convolution of the input. One convolution makes
them all as its channels, and a copy then moves each phase to its pixels.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tkd_agent.frontend.rewriting.editor import Editor, attribute

_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def as_plain_convolutions(editor: Editor) -> bool:
    """Rewrites each transposed convolution that suits, and says whether there was one."""
    changed = False
    for node in editor.nodes:
        if _suits(editor, node):
            _rewrite(editor, node)
            changed = True
        else:
            editor.keep(node)
    editor.commit()
    return changed


def _suits(editor: Editor, node: Any) -> bool:
    return (
        node.op_type == "ConvTranspose"
        and [len(editor.shape(name) or ()) for name in (node.input[0], node.output[0])] == [4, 4]
        and all(map(editor.is_constant, filter(None, node.input[1:])))
        and (attribute(node, "group", 1), max(attribute(node, "dilations", [1]))) == (1, 1)
        and (attribute(node, "auto_pad", b"NOTSET"), attribute(node, "output_shape")) == (b"NOTSET", None)
    )


def _rewrite(editor: Editor, node: Any) -> None:
    filters, strides = editor.constant(node.input[1]), np.array(attribute(node, "strides", [1, 1]))
    inputs, outputs, *window = filters.shape
    batch, _, *given = editor.shape(node.input[0]) or ()
    _, _, *wanted = editor.shape(node.output[0]) or ()
    taps, cut = -(-np.array(window) // strides), np.array(attribute(node, "pads", [0, 0])[:2])

    # Pixel i of phase r is the result's pixel s * i + r before its padding is cut off. These are the i that it keeps.
    first, end = cut // strides, -(-(cut + wanted) // strides)
    before, after = taps - 1 - first, end - given
    padded = np.pad(filters, [(0, 0), (0, 0), *((0, extra) for extra in taps * strides - window)])
    by_phase = padded.reshape(inputs, outputs, taps[0], strides[0], taps[1], strides[1])[:, :, ::-1, :, ::-1]
    operands = [editor.add_constant(by_phase.transpose(3, 5, 1, 0, 2, 4).reshape(-1, inputs, *taps))]
    if len(node.input) > 2 and node.input[2]:
        operands.append(editor.add_constant(np.tile(editor.constant(node.input[2]), strides.prod())))
    image = node.input[0]
    if min(*before, *after) < 0:  # a convolution cannot pad by less than nothing
        image = editor.add_slice(image, [2, 3], np.maximum(-before, 0), given + np.minimum(after, 0))
    sides = np.maximum([*before, *after], 0).tolist()
    result = editor.add(
        "Conv", [image, *operands], editor.new_name(node.output[0]), kernel_shape=taps.tolist(), pads=sides
    )

    rows, columns = (end - first).tolist()
    if strides.prod() > 1:  # in NHWC, where both engines compute, this moves whole rows of channels
        result = editor.add("Transpose", [result], perm=_TO_NHWC)
        result = editor.add_reshape(result, [batch * rows, columns, strides[0], strides[1] * outputs])
        result = editor.add("Transpose", [result], perm=[0, 2, 1, 3])
        result = editor.add_reshape(result, [batch, rows * strides[0], columns * strides[1], outputs])
        result = editor.add("Transpose", [result], perm=_TO_NCHW)
    if ((end - first) * strides).tolist() != wanted:
        result = editor.add_slice(result, [2, 3], cut % strides, cut % strides + wanted)
    editor.add("Identity", [result], node.output[0])
