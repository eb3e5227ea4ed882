"""Writes a kernel's terms. Scales, zero points, biases and limits are gathered here, so that few of them run."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from tkd_agent.frontend.narrow.grids import BFLOAT16, LEVELS, Grid, grid_of
from tkd_agent.frontend.narrow.kernel import ATTRIBUTE, DOMAIN, OPERATOR, WORD_BYTES, Kernel, Term, Window
from tkd_agent.frontend.narrow.storage import Order, Storage, Stored
from tkd_agent.frontend.rewriting.editor import attribute

_FUNCTIONS = "Erf", "Sigmoid", "Tanh"
ELEMENTWISE = {"Add", "BatchNormalization", "Clip", "Div", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Min"}
ELEMENTWISE |= {"Mul", "Neg", "Relu", "Sub", *_FUNCTIONS}


class Linear(NamedTuple):
    """A term times `scale`, plus `offset`, and then held between two limits. With a grid, the term is its element."""

    term: int
    scale: Any = 1.0  # a number, or an array that broadcasts against the kernel's result
    offset: Any = 0.0
    least: float = -math.inf
    most: float = math.inf
    grid: Optional[Grid] = None


Operand = Union[Linear, np.ndarray]


class KernelWriter:
    """Gathers one kernel, whose result has the model's axes in `order`."""

    def __init__(self, storage: Storage, order: Order) -> None:
        self._storage, self._editor, self.order = storage, storage.editor, order
        self._terms: List[Term] = []
        self._operands: List[str] = []
        self._numbers: List[float] = []
        self._values: Dict[str, Linear] = {}  # by the model's names
        self._exact: Dict[int, Tuple[Linear, int]] = {}  # by identity, so that what is read twice is computed once
        self._unrounded: Dict[int, Linear] = {}  # by the rounded term
        self._may_be_huge = False  # so that it would overflow as it is converted to an integer
        self._window: Optional[Window] = None
        self._window_inputs: Sequence[str] = ()

    def begin(self, window: Window, inputs: Sequence[str]) -> int:
        """Gives the kernel its reduction, and returns that term."""
        self._window, self._window_inputs = window, inputs
        return self.term("window")

    def term(self, operator: str, *of: int) -> int:
        if Term(operator, of) not in self._terms:
            self._terms.append(Term(operator, of))
        return self._terms.index(Term(operator, of))

    def operand(self, name: str) -> int:
        """Returns the term that reads a tensor of the rewritten graph."""
        if name not in self._operands:
            self._operands.append(name)
        return self.term("operand", self._operands.index(name))

    def constant(self, values: Any) -> int:
        if np.size(values) > 1:
            return self.operand(self._editor.add_constant(np.asarray(values, np.float32)))
        self._numbers.append(float(np.ravel(values)[0]))
        return self.term("number", len(self._numbers) - 1)

    def on_grid(self, term: int, grid: Optional[Grid]) -> Linear:
        """Returns what a stored element stands for."""
        if grid is None or grid == BFLOAT16:
            return Linear(term, grid=grid)
        return Linear(term, grid.step, -self._storage.zero(grid) * grid.step, grid=grid)

    def define(self, name: str, value: Linear) -> None:
        self._values[name] = value

    def read(self, name: str) -> Linear:
        """Returns one of the model's tensors that is no constant."""
        if name not in self._values:
            storage, shape = self._storage, self._storage.shape(name)
            if len(shape) == len(self.order):
                tensor = storage.in_order(name, self.order)
            else:
                tensor = storage.in_order(name, tuple(range(len(shape))))
                if math.prod(shape) > 1 and list(self.order) != sorted(self.order):
                    whole = self._editor.add_reshape(tensor, (1,) * (len(self.order) - len(shape)) + shape)
                    tensor = self._editor.add("Transpose", [whole], perm=self.order)
            self._may_be_huge |= storage[name].grid in (None, BFLOAT16)
            self._values[name] = self.on_grid(self.operand(tensor), storage[name].grid)
        return self._values[name]

    def _turned(self, values: np.ndarray) -> np.ndarray:
        return values.reshape((1,) * (len(self.order) - values.ndim) + values.shape).transpose(self.order).astype(float)

    def exact(self, x: Operand) -> int:
        """Returns the term that is the value itself."""
        if not isinstance(x, Linear):
            return self.constant(x)
        if id(x) not in self._exact:
            term = x.term
            steps = ("mul", x.scale, 1), ("add", x.offset, 0), ("max", x.least, -math.inf), ("min", x.most, math.inf)
            for operator, values, neutral in steps:
                if np.any(values != neutral):
                    term = self.term(operator, term, self.constant(values))
            self._exact[id(x)] = x, term
        return self._exact[id(x)][1]

    def _unlimited(self, x: Linear) -> Linear:
        return x._replace(grid=None) if (x.least, x.most) == (-math.inf, math.inf) else Linear(self.exact(x))

    def _scaled(self, x: Linear, scale: Any, offset: Any = 0.0) -> Linear:
        x = self._unlimited(x)
        return Linear(x.term, x.scale * scale, x.offset * scale + offset)

    def add(self, x: Operand, y: Operand) -> Linear:
        if not isinstance(x, Linear) or not isinstance(y, Linear):
            return self._scaled(x, 1, y) if isinstance(x, Linear) else self.add(y, x)
        x, y = self._unlimited(x), self._unlimited(y)
        if np.size(x.scale) > 1 or not x.scale:  # a channel's scale may be 0, and cannot be taken out
            x = Linear(self.exact(Linear(x.term, x.scale)), 1.0, x.offset)
        total = self.term("add", self.exact(Linear(y.term, y.scale / x.scale)), x.term)
        return Linear(total, x.scale, x.offset + y.offset)

    def _multiply(self, x: Operand, y: Operand) -> Linear:
        if not isinstance(x, Linear) or not isinstance(y, Linear):
            return self._scaled(x, y) if isinstance(x, Linear) else self._multiply(y, x)
        return self._function("mul", x, y)

    def _negated(self, x: Operand) -> Any:
        return self._scaled(x, -1) if isinstance(x, Linear) else -x

    def _divide(self, x: Operand, y: Operand) -> Linear:
        return self._function("div", x, y) if isinstance(y, Linear) or not y.all() else self._multiply(x, 1 / y)

    def _function(self, name: str, *operands: Operand) -> Linear:
        self._may_be_huge |= name == "div"
        return Linear(self.term(name, *map(self.exact, operands)))

    def _limited(self, x: Linear, least: Any = -math.inf, most: Any = math.inf) -> Linear:
        low, high = (min(max(own, float(np.ravel(least)[0])), float(np.ravel(most)[0])) for own in (x.least, x.most))
        return Linear(x.term, x.scale, x.offset, low, high)

    def _rounded(self, x: Linear, grid: Grid) -> Linear:
        if x.grid == grid:
            return x
        if grid == BFLOAT16:  # which is rounded only where it is stored
            return Linear(self.exact(x), grid=grid)
        zero = self._storage.zero(grid)
        lowest, highest = zero - grid.zero, zero - grid.zero + LEVELS - 1
        least, most = (limit / grid.step + zero for limit in (x.least, x.most))
        steps = Linear(x.term, x.scale / grid.step, x.offset / grid.step)
        if zero % 2 and not (self._window and self._window.inputs > 1):  # a half goes to the even step, not level
            steps = Linear(self.term("round", self.exact(steps)))
        least = least if least >= lowest + 0.5 else -math.inf
        most = min(most, highest) if most <= highest - 0.5 or self._may_be_huge else math.inf
        unrounded = Linear(self.exact(self._scaled(steps, 1, zero)), 1.0, 0.0, least, most)
        rounded = self.term("round", self.exact(self._limited(unrounded, lowest, highest)))
        self._unrounded[rounded] = unrounded
        return self.on_grid(rounded, grid)

    def _gate(self, x: Linear, slope: float, offset: float) -> Linear:
        return self._limited(self._scaled(x, slope, offset), 0, 1)

    def _leaky(self, x: Linear, slope: float) -> Linear:
        x = Linear(self.exact(x))
        return self._function("max" if slope <= 1 else "min", x, self._scaled(x, slope))

    def _normalised(self, node: Any) -> Linear:
        trailing = (1,) * (len(self.order) - 2)
        scale, bias, mean, variance = (
            self._turned(self._editor.constant(n).reshape(-1, *trailing)) for n in node.input[1:]
        )
        scale = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return self._scaled(self.read(node.input[0]), scale, bias - mean * scale)

    def compute(self, node: Any) -> None:
        """Adds one of the ELEMENTWISE operators, or a mark that rounds."""
        editor, option = self._editor, partial(attribute, node)
        if grid := grid_of(editor, node):
            return self.define(node.output[0], self._rounded(self.read(node.input[0]), grid))
        if node.op_type == "BatchNormalization":
            return self.define(node.output[0], self._normalised(node))
        rules: Dict[str, Callable[..., Linear]] = {
            **{name: partial(self._function, name.lower()) for name in (*_FUNCTIONS, "Max", "Min")},
            "Add": self.add,
            "Clip": self._limited,
            "Div": self._divide,
            "HardSigmoid": lambda x: self._gate(x, option("alpha", 0.2), option("beta", 0.5)),
            "HardSwish": lambda x: self._multiply(x, self._gate(x, 1 / 6, 0.5)),
            "LeakyRelu": lambda x: self._leaky(x, option("alpha", 0.01)),
            "Mul": self._multiply,
            "Neg": self._negated,
            "Relu": lambda x: self._limited(x, 0),
            "Sub": lambda x, y: self.add(x, self._negated(y)),
        }
        operands = (self._turned(editor.constant(n)) if editor.is_constant(n) else self.read(n) for n in node.input)
        return self.define(node.output[0], rules[node.op_type](*operands))

    def store(self, name: str, is_narrow: bool = False, is_planar: bool = False) -> Stored:
        """Adds the kernel that gives the model's tensor `name`. It is in float32 unless it may stay narrow."""
        value, shape = self.read(name), self._storage.shape(name, self.order)
        grid = value.grid if is_narrow else None
        result = value.term if grid else self.exact(value)
        if grid and result in self._unrounded:  # storing rounds it, and keeps it within a byte's limits
            result = self.exact(self._unrounded[result])
        dtype, channels = self._storage.dtype(grid), shape[1] if grid and is_planar else 0
        if channels:
            shape = (shape[0], -(-channels * np.dtype(dtype).itemsize // WORD_BYTES), *shape[2:])
        return Stored(self.emit(shape, dtype, result, name, channels), self.order, grid, bool(channels))

    def emit(self, shape: Tuple[int, ...], dtype: str, result: int, origin: str, packed_channels: int = 0) -> str:
        """Adds the kernel's node, and returns the name of its result, which a profile counts with `origin`."""
        editor, own = self._editor, shape
        if self._window and not self._window.sizes:  # a batch of one matrix has the tilings of a matrix
            own = (*(size for size in shape[:-2] if math.prod(shape[:-2]) > 1), *shape[-2:])
        on_gpu = self._storage.device.kind == "gpu"
        kernel = Kernel(own, dtype, tuple(self._terms), result, self._window, packed_channels, on_gpu)
        numbers = [editor.add_constant(np.array(self._numbers, np.float32))] if self._numbers else []
        inputs, notes = (
            [*self._window_inputs, *self._operands, *numbers],
            {ATTRIBUTE: kernel.encode(), "domain": DOMAIN},
        )
        name = editor.add(OPERATOR, inputs, editor.new_name(origin), **notes)
        return name if own == shape else editor.add_reshape(name, shape)
