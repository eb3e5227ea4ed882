"""Convolutions: with stated padding, transposed, deformable, and fused with an activation."""

from __future__ import annotations

import math
from typing import Dict

import numpy as np

from tkd_agent.frontend.simplify.rules.arithmetic import activated
from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, total
from tkd_agent.frontend.simplify.windows import Window


def _convolution(call: Call) -> Replacement:
    window = Window.over(call, call.input(1).shape[2:])
    attributes = {**window.attributes, "dilations": window.dilations.tolist(), "group": call.get("group", 1)}
    return call.changed(*call.inputs, **attributes)


def _fused_convolution(call: Call) -> Replacement:
    plain = {name: value for name, value in call.attributes.items() if not name.startswith("activation")}
    x, residual = call.graph.add("Conv", *call.inputs[:3], **plain), call.optional(3)
    return activated(x + residual if residual else x, call.get("activation"), call.get("activation_params", ()))


def _spread(x: Value, strides: np.ndarray) -> Value:
    """Puts each pixel at the start of a block of zeros, whose sides are the strides."""
    for axis, stride in enumerate(strides.tolist(), 2):
        if stride > 1:
            after = [0] * (x.rank + 1)
            after[axis + 1] = stride - 1
            blocks = x.apply("Unsqueeze", [axis + 1]).pad([0] * len(after), after)
            x = blocks.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return x


def _transposed(call: Call) -> Replacement:
    """The usual kind is kept, for a faster rewrite. Any other is a plain one with turned filters, on a spread image."""
    x, filters, groups = call.input(), call.input(1), call.get("group", 1)
    window, image = Window.stated(call, filters.shape[2:]), np.array(x.shape[2:])
    extra, automatic = np.array(call.get("output_padding", [0] * len(image))), call.get("auto_pad", "")
    whole = (image - 1) * window.strides + window.reach + extra
    wanted = whole - window.before - window.after
    if call.get("output_shape") or automatic.startswith("SAME"):
        wanted = np.array(call.get("output_shape", image * window.strides)[-len(image) :])
        if not call.get("output_shape"):
            wanted = np.minimum(wanted, whole)
        window = window.padded_by(np.maximum(whole - wanted, 0), more_after=automatic == "SAME_UPPER")
    is_usual = x.rank <= 4 and groups == 1 and max(window.dilations) == 1 and all(window.before < window.sizes)
    if is_usual and all(wanted == whole - window.before - window.after) and all(extra < window.strides):
        return call.changed(*call.inputs, **window.attributes, output_padding=extra.tolist())

    inputs, outputs, *sizes = filters.shape
    turned = filters.reshape(groups, inputs // groups, outputs, -1).transpose(0, 2, 1, 3)
    turned = turned.take(3, range(math.prod(sizes))[::-1]).reshape(groups * outputs, inputs // groups, *sizes)
    before = window.reach - 1 - window.before
    after = wanted + window.reach - 1 - before - image * window.strides
    cut = _spread(x, window.strides).pad([0, 0, *np.minimum(before, 0)], [0, 0, *np.minimum(after, 0)])
    pads = np.maximum([*before, *after], 0).tolist()
    return cut.apply("Conv", turned, call.optional(2), pads=pads, dilations=window.dilations.tolist(), group=groups)


def _columns_to_image(call: Call) -> Replacement:
    """Each element of the window adds its columns to the image, at its own offset."""
    x, image, window = call.input(), np.array(call.numbers(1)), Window.stated(call, call.numbers(2))
    places = window.places(image.tolist())
    columns, terms = x.reshape(x.shape[0], -1, int(window.sizes.prod()), *places.tolist()), []
    for number, tap in enumerate(np.ndindex(*window.sizes)):
        before = tap * window.dilations - window.before
        after = image - before - places * window.strides
        spread = _spread(columns.take(2, number), window.strides)
        roomy = spread.pad([0, 0, *np.maximum(before, 0)], [0, 0, *np.maximum(after, 0)])
        terms.append(roomy.pad([0, 0, *np.minimum(before, 0)], [0, 0, *np.minimum(after, 0)]))
    return total(terms)


def _deformable(call: Call) -> Replacement:
    """Each element of the window samples the image at its own offsets, and a pointwise convolution sums those."""
    x, filters, offsets, mask = call.input(0), call.input(1), call.input(2), call.optional(4)
    window, image, places = Window.stated(call, filters.shape[2:]), np.array(x.shape[2:]), offsets.shape[2:]
    if len(image) != 2:
        raise Unsupported("is not over an image")
    taps, starts = (np.array(list(np.ndindex(*sizes))) for sizes in (window.sizes, places))
    regular = (taps * window.dilations)[:, None] + starts * window.strides - window.before
    moved = offsets.reshape(-1, len(taps), 2, len(starts)).transpose(0, 1, 3, 2) + regular.astype(x.dtype)
    grid = ((moved * 2 + 1) / image.astype(x.dtype) - 1).take(3, [1, 0])
    sampled = x.reshape(moved.shape[0], -1, *x.shape[2:]).apply("GridSample", grid)
    columns = sampled * mask.reshape(-1, 1, len(taps), len(starts)) if mask else sampled
    pointwise = filters.reshape(filters.shape[0], -1, 1, 1)
    return columns.reshape(x.shape[0], -1, *places).apply(
        "Conv", pointwise, call.optional(3), group=call.get("group", 1)
    )


RULES: Dict[str, Rule] = {
    "Col2Im": _columns_to_image,
    "Conv": _convolution,
    "ConvTranspose": _transposed,
    "DeformConv": _deformable,
    "com.microsoft.FusedConv": _fused_convolution,
}
