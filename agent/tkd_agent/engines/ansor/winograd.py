"""Winograd's F(4x4, 3x3) convolution as three operators: two transforms with fixed schedules, around a tuned product.

Relay makes it one task, and then every trial spends seconds on lowering the unrolled transforms, which Ansor
cannot vectorise anyway.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import Any, Callable, List, Sequence

import numpy as np
import tvm
from tvm import relay, te, tir, topi

_TILE, _WINDOW = 4, 6
_LANES = 16  # a cache line: the 36 planes that a transform touches may all fall in one set
_INPUT, _OUTPUT = "tkd.winograd_input", "tkd.winograd_output"

# For the interpolation points 0, 1, -1, 2, -2 and infinity. Each matrix M is applied as M X M^T.
_OF_INPUT = [
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
]  # fmt: skip
_OF_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OF_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


class _Splitter(relay.ExprMutator):
    def visit_call(self, original: Any) -> Any:
        call = super().visit_call(original)
        if not _suits(call):
            return call
        batch, height, width, outputs = map(int, original.checked_type.shape)
        filters = call.args[1].data.numpy()
        grid = _WINDOW, _WINDOW, batch, -(-height // _TILE), -(-width // _TILE)
        top, left, _, _ = topi.nn.get_pad_tuple(topi.utils.get_const_tuple(call.attrs.padding), (3, 3))
        planes = np.kron(_OF_FILTER, _OF_FILTER) @ filters.transpose(0, 1, 3, 2).reshape(9, -1)

        windows = _call(_INPUT, call.args[0], (*grid, filters.shape[2]), top=top, left=left)
        products = relay.nn.batch_matmul(
            relay.reshape(windows, (_WINDOW**2, -1, filters.shape[2])),
            relay.const(planes.reshape(_WINDOW**2, outputs, -1).astype("float32")),
        )
        return _call(_OUTPUT, relay.reshape(products, (*grid, outputs)), (batch, height, width, outputs))


def _suits(call: Any) -> bool:
    """The convolutions that Relay's own rule gives to Winograd."""
    if call.op != relay.op.get("nn.conv2d") or not isinstance(call.args[1], relay.Constant):
        return False
    attributes, filters = call.attrs, call.args[1].data
    return (
        (attributes.data_layout, attributes.kernel_layout, filters.dtype) == ("NHWC", "HWIO", "float32")
        and filters.shape[:2] == (3, 3)
        and all(int(one) == 1 for one in (*attributes.strides, *attributes.dilation, attributes.groups))
        and 64 < filters.shape[3] < 512
    )


def split_convolutions(module: Any) -> Any:
    """Of a typed graph in NHWC."""
    return relay.transform.InferType()(tvm.IRModule.from_expr(_Splitter().visit(module["main"])))


def _call(name: str, argument: Any, shape: Sequence[int], **attributes: int) -> Any:
    return relay.Call(relay.op.get(name), [argument], tvm.ir.make_node("DictAttrs", shape=list(shape), **attributes))


def _transform(matrix: List[List[int]], source: Any) -> Any:
    """M X M^T over the first two axes, by rows and then by columns."""

    def product(index: Any, element: Callable[[int], Any]) -> Any:
        sums = [reduce(add, [element(n) * float(factor) for n, factor in enumerate(row) if factor]) for row in matrix]
        # The choice folds away when its loop is unrolled.
        return reduce(lambda other, n: tir.Select(index == n, sums[n], other), range(1, len(sums)), sums[0])

    size, others = len(matrix), source.shape[2:]
    rows = te.compute((size, _WINDOW, *others), lambda i, *at: product(i, lambda n: source(n, *at)), "rows")
    return te.compute((size, size, *others), lambda i, j, *at: product(j, lambda n: rows(i, n, *at)), "columns")


def _compute_input(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    (data,) = inputs

    def element(i: Any, j: Any, n: Any, y: Any, x: Any, c: Any) -> Any:
        h, w = y * _TILE + i - attributes["top"], x * _TILE + j - attributes["left"]
        return tir.if_then_else(tir.all(h >= 0, h < data.shape[1], w >= 0, w < data.shape[2]), data[n, h, w, c], 0.0)

    return [_transform(_OF_INPUT, te.compute(out_type.shape, element, "windows"))]


def _compute_output(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    tiles = _transform(_OF_OUTPUT, inputs[0])
    return [te.compute(out_type.shape, lambda n, h, w, c: tiles[h % _TILE, w % _TILE, n, h // _TILE, w // _TILE, c])]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    """One tile and one vector of channels at a time, with whatever Relay fused after the transform."""
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    if output.op.name == "columns":
        i, j, n, y, x, c = last.op.axis
    else:
        n, h, w, c = last.op.axis
        y, x, i, j = last.tile(h, w, _TILE, _TILE)
    vectors, lanes = last.split(c, math.gcd(int(output.shape[-1]), _LANES))
    last.reorder(n, y, x, vectors, i, j, lanes)
    last.parallel(last.fuse(n, y, x))
    last.vectorize(lanes)
    if output.op.name == "columns":
        last.unroll(i)
        last.unroll(j)
    for stage in schedule.stages:
        if stage.same_as(last) or not isinstance(stage.op, te.ComputeOp):
            continue
        if stage.op.name in ("windows", "rows", "columns"):
            stage.compute_at(last, vectors)
            stage.vectorize(stage.op.axis[-1])
            if stage.op.name != "windows":
                stage.unroll(stage.op.axis[stage.op.name == "columns"])
        else:
            stage.compute_inline()
    return schedule


def _register(name: str, compute: Callable[..., List[Any]], pattern: int) -> None:
    def strategy(*_: Any) -> Any:
        found = relay.op.OpStrategy()
        found.add_implementation(compute, _schedule, name=name)
        return found

    relay.op.op.register(name)
    operator = relay.op.get(name)
    operator.set_num_inputs(1)
    operator.set_attrs_type_key("DictAttrs")
    operator.add_type_rel(name, lambda _, attributes: relay.TensorType(attributes["shape"], "float32"))
    relay.op.op.register_pattern(name, pattern)
    relay.op.op.register_stateful(name, False)
    relay.op.op.register_strategy(name, tvm.target.override_native_generic_func(name)(strategy))


def register() -> None:
    _register(_INPUT, _compute_input, relay.op.OpPattern.OPAQUE)
    _register(_OUTPUT, _compute_output, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE)
