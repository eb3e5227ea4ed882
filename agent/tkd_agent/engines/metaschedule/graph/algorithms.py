"""Finds the product in a fused function, and spells an algorithm's recipe in tensor expressions."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, List, Optional, Tuple

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx, topi

from tkd_agent.engines.common.operators import split, winograd
from tkd_agent.engines.metaschedule.functions import as_argument, block_in, blocks_of, nests_of, position_of, shape_of
from tkd_agent.engines.metaschedule.graph import operators
from tkd_agent.graph.algorithms import Crop, Pad, Product, Recipe, Relayout, SumOfParts, Transform, WinogradInput
from tkd_agent.graph.fused import Callee, Graph
from tkd_agent.graph.weights import padding

_Stage = Tuple[str, Callable[..., Any]]  # a name, and what it computes from its operands


def product_of(function: Any) -> Optional[Product]:
    """Returns the function's convolution or matrix product, if it multiplies two of its inputs."""
    blocks = blocks_of(function)
    main = _product_nest(blocks)
    if main is None:
        return None
    geometry, result = operators.geometry_of(blocks[main]), blocks[main].writes[0].source
    image, weights = blocks[0].reads[0].source, blocks[main].reads[1].source
    first, second = position_of(image, function.params), position_of(weights, function.params)
    nests_before = 1 if geometry and any(geometry.padding) else 0
    if main != nests_before or first is None or second is None:
        return None
    shapes = shape_of(image), shape_of(weights), shape_of(result)
    return Product((first, second), *shapes, geometry, dtype=as_argument(result).dtype)


def rewrite(function: Any, recipe: Recipe, callee: Callable[[Any, str], Callee]) -> Graph[Callee]:
    """Each step of the recipe becomes a function. The last goes on with whatever was fused after the product."""
    graph: Graph[Callee] = Graph()
    *given, _ = map(as_argument, function.params)
    first, second = recipe.product.operands
    if recipe.weights:
        given[second] = given[second]._replace(shape=recipe.weights)
    graph.inputs = {str(position): graph.add(tensor) for position, tensor in enumerate(given)}

    def compute(stage: _Stage, *operands: int, is_last: bool = False) -> int:
        name, expression = stage
        tensors = [te.placeholder(graph.tensors[operand].shape, recipe.product.dtype) for operand in operands]
        made = te.create_prim_func([*tensors, expression(*tensors)], "int64")
        made, further = _with_tail(made, function) if is_last else (made, [])
        (result,) = graph.call(callee(made, name), [*operands, *further], [as_argument(made.params[-1])])
        return result

    if recipe.of_first:
        first = compute(_transform(recipe.of_first), first)
    if recipe.of_second:
        second = compute(_transform(recipe.of_second), second)
    sums = compute(_multiplication(recipe.product), first, second)
    graph.outputs = [compute(_transform(recipe.of_result), sums, is_last=True)]
    return graph


def _product_nest(blocks: List[Any]) -> Optional[int]:
    return next((n for n, block in enumerate(blocks) if operators.is_product(block) and len(block.reads) == 2), None)


def _transform(transform: Transform) -> _Stage:
    if isinstance(transform, Pad):
        return "pad", lambda x: topi.nn.pad(x, *zip(*padding(list(map(int, x.shape)), transform.shape)))
    if isinstance(transform, Crop):
        return "slice", lambda x: te.compute(transform.shape, lambda *at: x(*at), "sliced")
    if isinstance(transform, Relayout):
        return "transpose", lambda x: topi.transpose(x, transform.axes)
    if isinstance(transform, SumOfParts):
        return "sum_of_parts", split.sum_of_parts
    if isinstance(transform, WinogradInput):
        return "winograd_input", lambda x: winograd.transform_input(x, transform.grid)
    return "winograd_output", lambda x: winograd.transform_output(x, transform.shape, transform.grid)


def _multiplication(product: Product) -> _Stage:
    if product.parts > 1:
        return "product_in_parts", partial(split.product_in_parts, product=product)
    if product.rows_first:
        return "winograd_product", winograd.product_by_places
    if not product.geometry:
        return "matmul", partial(operators.product, transposed=product.transposed)
    convolution = operators.channels_first_convolution if product.channels_first else operators.convolution
    return "conv2d", partial(convolution, geometry=product.geometry)


def _with_tail(last: Any, layer: Any) -> Tuple[Any, List[int]]:
    """Appends the nests that follow the layer's product. Also returns which of the layer's inputs those read."""
    blocks = blocks_of(layer)
    main = _product_nest(blocks) or 0
    tail, product = nests_of(layer)[main + 1 :], blocks[main].writes[0].source
    if not tail:
        return last, []
    *inputs, output = layer.params
    read = [region.source for nest in tail for region in block_in(nest).reads]
    further = [position for position, each in enumerate(inputs) if position_of(each, read) is not None]
    *operands, result = last.params
    swap = tvm.ir.Var, lambda variable: product if variable.same_as(result) else variable
    nests = [*tvm_ffi.structural_map(nests_of(last), swap), *tail]
    made = [block_in(nest).writes[0].source for nest in nests[:-1]]
    root = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(nests), alloc_buffers=made)
    parameters = [*operands, *(inputs[position] for position in further), output]
    return tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root), last.ret_type, last.attrs), further
