"""Convolutions and products, with the loops that Relay gives them, so that both engines share source schedules.

Each notes its geometry in its block, from which a fused function's other algorithms are made.
"""

from __future__ import annotations

import json
from typing import Any, List, Optional, Sequence

import tvm
from tvm import te, topi

from tkd_agent.engines.common.operators import rows
from tkd_agent.graph.algorithms import Geometry

_NOTE = "tkd.geometry"


def is_product(block: Any) -> bool:
    """Says whether a block is one of this module's convolutions or matrix products."""
    return _NOTE in block.annotations


def geometry_of(block: Any) -> Optional[Geometry]:
    """Returns None for a matrix product's block, whose note has three empty lists."""
    geometry = Geometry(*map(tuple, json.loads(str(block.annotations[_NOTE]))))
    return geometry if geometry.strides else None


def _sizes(image: Sequence[Any], window: Sequence[Any], geometry: Geometry) -> List[int]:
    """Returns the height and width of a convolution's result, from those of its padded image and its window."""
    axes = zip(image, window, geometry.dilation, geometry.strides)
    return [(int(size) - (int(taps) - 1) * dilation - 1) // stride + 1 for size, taps, dilation, stride in axes]


def convolution(image: Any, filters: Any, geometry: Geometry, depthwise: bool = False) -> Any:
    """The image is NHWC, and the filters are HWIO."""
    strides, (top, left, bottom, right), dilation = geometry
    if any(geometry.padding):
        image = topi.nn.pad(image, [0, top, left, 0], [0, bottom, right, 0], name="padded")
    (batch, *sizes, _), (*taps, _, outputs) = image.shape, filters.shape
    names = ("ry", "rx") if depthwise else ("ry", "rx", "rc")
    window = [te.reduce_axis((0, extent), name) for extent, name in zip(filters.shape, names)]

    def element(n: Any, y: Any, x: Any, f: Any) -> Any:
        pixel = n, y * strides[0] + window[0] * dilation[0], x * strides[1] + window[1] * dilation[1]
        channel, tap = (f, 0) if depthwise else (window[2], window[2])
        return te.sum(image[(*pixel, channel)] * filters[window[0], window[1], tap, f], window)

    note = {} if depthwise else {_NOTE: json.dumps(geometry)}
    return te.compute((batch, *_sizes(sizes, taps, geometry), outputs), element, "convolution", attrs=note)


def channels_first_convolution(image: Any, filters: Any, geometry: Geometry) -> Any:
    """The image is NCHW, and the filters are OIHW."""
    strides, (top, left, bottom, right), dilation = geometry
    if any(geometry.padding):
        image = topi.nn.pad(image, [0, 0, top, left], [0, 0, bottom, right], name="padded")
    (batch, _, *sizes), (outputs, inputs, *taps) = image.shape, filters.shape
    rc, ry, rx = (te.reduce_axis((0, extent), name) for extent, name in zip((inputs, *taps), ("rc", "ry", "rx")))

    def element(n: Any, f: Any, y: Any, x: Any) -> Any:
        pixel = image[n, rc, y * strides[0] + ry * dilation[0], x * strides[1] + rx * dilation[1]]
        return te.sum(pixel * filters[f, rc, ry, rx], [rc, ry, rx])

    return te.compute((batch, outputs, *_sizes(sizes, taps, geometry)), element, "convolution")


def product(first: Any, second: Any, transposed: bool = False) -> Any:
    """`second` has the leading axes of `first`, or none."""
    k = te.reduce_axis((0, first.shape[-1]), "k")

    def element(*at: Any) -> Any:
        batch = at[: len(second.shape) - 2]
        return te.sum(first(*at[:-1], k) * (second(*batch, at[-1], k) if transposed else second(*batch, k, at[-1])), k)

    shape = *first.shape[:-1], second.shape[-2 if transposed else -1]
    return te.compute(shape, element, "product", attrs={_NOTE: json.dumps(Geometry((), (), ()))})


def _is_plain(call: Any) -> bool:
    return len({str(each.ty.dtype.dtype) for each in (call, *call.args)}) == 1


def _legalize_convolution(builder: Any, call: Any) -> Any:
    attributes, (_, _, inputs, outputs) = call.attrs, map(int, call.args[1].ty.shape.values)
    depthwise = attributes.groups > 1 and (inputs, outputs) == (1, attributes.groups)
    if (attributes.data_layout, attributes.kernel_layout) != ("NHWC", "HWIO") or not _is_plain(call):
        return call.op.get_attr("FLegalize")(builder, call)
    if attributes.groups > 1 and not depthwise:
        return call.op.get_attr("FLegalize")(builder, call)
    geometry = Geometry(*(tuple(map(int, getattr(attributes, name))) for name in Geometry._fields))
    name = "depthwise_conv2d" if depthwise else "conv2d"
    return builder.call_te(lambda x, w: convolution(x, w, geometry, depthwise), *call.args, primfunc_name_hint=name)


def _legalize_product(builder: Any, call: Any) -> Any:
    first, second = ([int(size) for size in operand.ty.shape.values] for operand in call.args)
    if min(len(first), len(second)) < 2 or second[:-2] not in ([], first[:-2]) or not _is_plain(call):
        return call.op.get_attr("FLegalize")(builder, call)
    return builder.call_te(product, *call.args, primfunc_name_hint="matmul")


def _legalize_softmax(builder: Any, call: Any) -> Any:
    *outer, length = map(int, call.ty.shape.values)
    is_long_row = outer and length >= rows.LANES and call.attrs.axis in (-1, len(outer))
    if not is_long_row or str(call.ty.dtype.dtype) != "float32" or tvm.target.Target.current().kind.name != "llvm":
        return call.op.get_attr("FLegalize")(builder, call)
    return builder.call_te(rows.softmax, *call.args, primfunc_name_hint="softmax")


LEGALIZERS = {
    "relax.nn.conv2d": _legalize_convolution,
    "relax.matmul": _legalize_product,
    "relax.nn.softmax": _legalize_softmax,
}
