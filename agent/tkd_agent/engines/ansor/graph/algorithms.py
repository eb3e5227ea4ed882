"""Finds the product in a fused Relay function, and spells an algorithm's recipe in Relay's operators."""

from __future__ import annotations

from typing import Any, Optional, Sequence

from tvm import relay, topi

from tkd_agent.engines.ansor.graph.importing import fuse
from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name, rewrite_calls
from tkd_agent.engines.ansor.operators import split, winograd
from tkd_agent.graph.algorithms import (
    Crop,
    Geometry,
    Pad,
    Product,
    Recipe,
    Relayout,
    SumOfParts,
    Transform,
    WinogradInput,
)
from tkd_agent.graph.weights import padding

_PRODUCTS = "nn.conv2d", "nn.dense", "nn.matmul", "nn.batch_matmul"


def product_of(function: Any) -> Optional[Product]:
    """Returns the function's convolution or matrix product, if it multiplies two of its inputs, all of one type."""
    call, parameters = _product_call(function), list(function.params)
    if call is None or len({*call.args} & {*parameters}) < 2:
        return None
    dtype, *others = {str(each.checked_type.dtype) for each in (call, *call.args)}
    if others:
        return None
    first, second = call.args
    shapes = (each.checked_type.concrete_shape for each in (first, second, call))
    product, attributes = (
        Product((parameters.index(first), parameters.index(second)), *shapes)._replace(dtype=dtype),
        call.attrs,
    )
    if operator_name(call) == "nn.dense":
        return product._replace(transposed=True)
    if operator_name(call) in ("nn.matmul", "nn.batch_matmul"):
        return None if attributes.transpose_a else product._replace(transposed=bool(attributes.transpose_b))
    if (attributes.data_layout, attributes.kernel_layout, int(attributes.groups)) != ("NHWC", "HWIO", 1):
        return None
    numbers = topi.utils.get_const_tuple
    sides = topi.nn.get_pad_tuple(numbers(attributes.padding), product.second[:2])
    return product._replace(geometry=Geometry(numbers(attributes.strides), tuple(sides), numbers(attributes.dilation)))


def rewrite(function: Any, recipe: Recipe) -> Any:
    """Returns a function that calls the recipe's fused functions. Its inputs are named by their positions."""
    call, (_, position) = _product_call(function), recipe.product.operands
    given = [relay.var(str(number), each.checked_type) for number, each in enumerate(function.params)]
    if recipe.weights:
        given[position] = relay.var(str(position), shape=recipe.weights, dtype=recipe.product.dtype)
    first, second = (
        _transformed(given[operand], transform, own.checked_type.concrete_shape)
        for operand, transform, own in zip(recipe.product.operands, (recipe.of_first, recipe.of_second), call.args)
    )
    result = _transformed(_multiplied(first, second, recipe.product), recipe.of_result, recipe.product.result)
    renamed = dict(zip(function.params, given))
    body = rewrite_calls(function.body, lambda node, _: result if node.same_as(call) else None, renamed)
    return fuse(relay.Function(given, body))


def _product_call(function: Any) -> Any:
    return next((node for node in in_order(function.body) if operator_name(node) in _PRODUCTS), None)


def _transformed(x: Any, transform: Optional[Transform], shape: Sequence[int]) -> Any:
    if transform is None:
        return x
    if isinstance(transform, Pad):
        return relay.nn.pad(x, padding(shape, transform.shape))
    if isinstance(transform, Crop):
        return relay.strided_slice(x, [0] * len(shape), list(transform.shape))
    if isinstance(transform, Relayout):
        return relay.layout_transform(x, transform.source, transform.target)
    if isinstance(transform, SumOfParts):
        return split.sum_of_parts(x, transform.shape)
    operator = winograd.transform_input if isinstance(transform, WinogradInput) else winograd.transform_output
    return operator(x, transform.grid, transform.shape)


def _multiplied(first: Any, second: Any, product: Product) -> Any:
    if product.parts > 1:
        return split.product_in_parts(first, second, product)
    if product.geometry:
        image, filters = ("NCHW", "OIHW") if product.channels_first else ("NHWC", "HWIO")
        window = [product.second[filters.index(axis)] for axis in "HW"]
        geometry = product.geometry._asdict()
        return relay.nn.conv2d(first, second, data_layout=image, kernel_layout=filters, kernel_size=window, **geometry)
    if product.rows_first:
        return winograd.product_by_places(first, second, product.result)
    if len(product.second) == 2:
        return (relay.nn.dense if product.transposed else relay.nn.matmul)(first, second)
    return relay.nn.batch_matmul(first, second, transpose_b=product.transposed)
