"""The other algorithms for a fused convolution or matrix product: Winograd's, and with padded shapes."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx, topi

from tkd_agent.engines.common import winograd
from tkd_agent.engines.metaschedule.functions import as_argument, block_in, blocks_of, nests_of, position_of, shape_of
from tkd_agent.engines.metaschedule.graph.operators import Geometry, convolution, geometry_of, product
from tkd_agent.graph.algorithms import PADDED, WINOGRAD, padded_columns, padded_rows, padding, suits_winograd

Shape = Tuple[int, ...]


class Stage(NamedTuple):
    name: str
    function: Any
    inputs: List[int]  # among the layer's inputs, followed by the result of each earlier stage


class Recipe(NamedTuple):
    weights: Shape  # in which it takes the second operand, if that is a constant
    stages: List[Stage]


class Alternatives(NamedTuple):
    group: str  # equal for the same product, whatever is fused after it
    weights: Optional[int]  # the position of the constant that each algorithm takes in a form of its own
    recipes: Dict[str, Recipe]


class _Layer:
    """A fused function, cut in two: a product of two of its inputs, and the nests after that."""

    def __init__(self, function: Any, main: int, operands: Sequence[int], geometry: Geometry) -> None:
        self._function, self._main, self._operands, self.geometry = function, main, operands, geometry
        self._product = blocks_of(function)[main].writes[0].source
        self._inputs = list(function.params)[:-1]
        self.first, self.second = (shape_of(self._inputs[position]) for position in operands)
        self.result = shape_of(self._product)

    def winograd(self, tile: int) -> Recipe:
        grid = winograd.Grid.over(self.result, tile, *self.geometry.padding[:2])
        planes = (tile + 2) ** 2, self.second[3], self.second[2]
        stages: List[Stage] = []
        image = self._add(stages, "winograd_input", lambda x: winograd.transform_input(x, grid), self._operand(0))
        sums = self._add(
            stages, "winograd_matmul", lambda x, w: product(x, w, True), image, (self._operands[1], planes)
        )
        self._add(stages, "winograd_output", lambda x: winograd.transform_output(x, self.result, grid), sums)
        return Recipe(planes, self._with_tail(stages))

    def padded(self, lanes: int, constant: bool) -> Optional[Recipe]:
        convolves = bool(self.geometry.strides)
        stages: List[Stage] = []
        first = self.first if convolves else (*self.first[:-2], padded_rows(self.first[-2]), self.first[-1])
        second = *self.second[:-1], padded_columns(self.second[-1], lanes)
        if (first, second) == (self.first, self.second):
            return None

        def grown(number: int, shape: Shape) -> Tuple[int, Shape]:
            position, own = operand = self._operand(number)
            if own == shape or (number and constant):
                return position, shape
            return self._add(stages, "pad", lambda x: topi.nn.pad(x, *zip(*padding(own, shape))), operand)

        multiply = (lambda x, w: convolution(x, w, self.geometry)) if convolves else product
        sums = self._add(stages, "conv2d" if convolves else "matmul", multiply, grown(0, first), grown(1, second))
        self._add(stages, "slice", lambda x: te.compute(self.result, lambda *at: x(*at), "sliced"), sums)
        return Recipe(second, self._with_tail(stages))

    def _operand(self, number: int) -> Tuple[int, Shape]:
        return self._operands[number], (self.first, self.second)[number]

    def _add(self, stages: List[Stage], name: str, compute: Any, *operands: Tuple[int, Shape]) -> Tuple[int, Shape]:
        given = [te.placeholder(shape) for _, shape in operands]
        function = te.create_prim_func([*given, compute(*given)], "int64")
        stages.append(Stage(name, function, [position for position, _ in operands]))
        return len(self._inputs) + len(stages) - 1, shape_of(function.params[-1])

    def _with_tail(self, stages: List[Stage]) -> List[Stage]:
        """The last stage goes on with the layer's later nests."""
        tail, (name, last, inputs) = nests_of(self._function)[self._main + 1 :], stages[-1]
        if not tail:
            return stages
        read = [region.source for nest in tail for region in block_in(nest).reads]
        extra = [position for position, each in enumerate(self._inputs) if position_of(each, read) is not None]
        *operands, result = last.params
        swap = tvm.ir.Var, lambda variable: self._product if variable.same_as(result) else variable
        nests = [*tvm_ffi.structural_map(nests_of(last), swap), *tail]
        made = [block_in(nest).writes[0].source for nest in nests[:-1]]
        root = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(nests), alloc_buffers=made)
        parameters = [*operands, *(self._inputs[position] for position in extra), self._function.params[-1]]
        fused = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root), last.ret_type, last.attrs)
        return [*stages[:-1], Stage(name, fused, inputs + extra)]


def _as_layer(function: Any) -> Optional[Tuple[_Layer, int]]:
    """With the position of its second operand."""
    blocks = blocks_of(function)
    for main, block in enumerate(blocks):
        geometry = geometry_of(block)
        if geometry and len(block.reads) == 2 and as_argument(block.writes[0].source).dtype == "float32":
            pads = int(any(geometry.padding))
            first, second = (position_of(b.reads[n].source, function.params) for b, n in ((blocks[0], 0), (block, 1)))
            if main == pads and first is not None and second is not None:
                return _Layer(function, main, (first, second), geometry), second
    return None


def alternatives(function: Any, constants: Sequence[bool], lanes: int) -> Optional[Alternatives]:
    found = _as_layer(function)
    if found is None:
        return None
    layer, position = found
    geometry, constant = layer.geometry, constants[position]
    suits = constant and geometry.strides and suits_winograd(layer.second, [*geometry.strides, *geometry.dilation])
    recipes = {name: layer.winograd(tile) for name, tile in WINOGRAD.items()} if suits else {}
    if padded := layer.padded(lanes, constant):
        recipes[PADDED] = padded
    group = f"{layer.first} by {layer.second} {geometry} {constant}"
    return Alternatives(group, position if constant else None, recipes) if recipes else None
