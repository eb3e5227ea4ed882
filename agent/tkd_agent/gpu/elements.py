"""Writes the statements that compute one element of a formula's tensor, with all that it reads inlined.

Arithmetic is in float32 whatever the tensors hold. A load tests its own bounds, so any element is safe to ask for,
and no choice between two values needs a branch.
"""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Callable, Dict, List, Optional, Sequence, Tuple, Union

import numpy as np

from tkd_agent.gpu.formula import AXIS, LOAD, NUMBER, Expression, Formula, Tensor, Unwritable
from tkd_agent.gpu.values import Block, Index, Scalar, Statements, offset_of

Value = Union[Index, Scalar]
Indices = Tuple[Index, ...]

STORED_AS = {"float32": "float", "float16": "half", "int8": "char", "int32": "int", "int64": "long"}
IN_VECTORS = "float32", "float16", "int8", "int32"  # the types whose neighbouring elements are moved at once
MOST_UNROLLED = 64  # terms of a reduction that one thread computes in line, such as a pool's window

_COMPUTED_AS = {**STORED_AS, "float16": "float", "int8": "int", "uint8": "int", "bool": "bool"}
_WORD = 4  # bytes, which a product reads together
_AS_IN_C = "exp", "log", "sqrt", "erf", "tanh", "fabs", "floor", "ceil", "sin", "cos"
_FUNCTIONS = {
    **{name: f"{name}({{}})" for name in _AS_IN_C},
    "nearbyint": "rint({})",
    "rsqrt": "1.0f / sqrt({})",
    "sigmoid": "1.0f / (1.0f + exp(-{}))",
    "pow": "pow({}, {})",
}
_OF_BITS = {"bitwise_or": "{} | {}", "shift_left": "(int)((uint){} << {})", "reinterpret": "as_int({})"}
_BYTES = {"int8": "(int)(char){}", "uint8": "{} & 255"}
_COMPARISONS = "<", "<=", ">", ">=", "==", "!="
_DIVISIONS = "/", "%", "floordiv", "floormod"


class Elements(Statements):
    """`lanes` is the width of the vectors in which neighbouring elements are loaded, where they are aligned.

    `long_reduction` gives an element of a tensor whose reduction is not computed in line.
    """

    def __init__(self, formula: Formula) -> None:
        super().__init__()
        self.formula, self.lanes = formula, 1
        self.long_reduction: Optional[Callable[[int, Indices], Scalar]] = None
        self.in_line = MOST_UNROLLED
        self._known: Dict[Tuple[int, Indices], Value] = {}
        self._zero_unless: Dict[Scalar, Scalar] = {}  # each load's test of its bounds
        self._halves: Dict[Scalar, Scalar] = {}  # from which floats were made

    def element(self, number: int, indices: Indices) -> Scalar:
        """Returns one element of the tensor at that position in the formula."""
        return self.as_scalar(self._element(number, indices), self.formula[number].dtype)

    def term(self, tensor: Tensor, indices: Indices) -> Scalar:
        """Returns one term of a reduction, at its spatial indices and then its own."""
        assert tensor.element
        return self.as_scalar(self.evaluate(tensor.element, indices), tensor.dtype)

    def combined(self, combiner: str, one: Scalar, other: Scalar) -> Scalar:
        return self.compute(one.ctype, combination(combiner), one, other)

    def _element(self, number: int, indices: Indices) -> Value:
        if (number, indices) not in self._known:
            self._known[number, indices] = self._computed(number, indices)
        return self._known[number, indices]

    def _computed(self, number: int, indices: Indices) -> Value:
        tensor = self.formula[number]
        if tensor.element is None:
            inside = self.is_inside(indices, tensor.shape)
            loaded = self.load(f"x{number}", "__global", tensor, offset_of(indices, tensor.shape), inside)
            value = self.converted(loaded, _computed_as(tensor.dtype))
            self._zero_unless[value] = inside
            return value
        if not tensor.reduction:
            return self.evaluate(tensor.element, indices)
        if math.prod(tensor.reduction) <= self.in_line:
            places = itertools.product(*map(range, tensor.reduction))
            terms = [self.term(tensor, indices + tuple(map(Index, place))) for place in places]
            return reduce(lambda one, other: self.combined(tensor.combiner, one, other), terms)
        if self.long_reduction is None:
            raise Unwritable("a reduction is too long for one thread")
        return self.long_reduction(number, indices)

    def load(
        self, array: str, space: str, tensor: Tensor, offset: Index, inside: Scalar, block: Optional[Block] = None
    ) -> Scalar:
        """Returns an element as it is stored, or zero outside. It is read in `block`, if what it holds can change."""
        ctype = stored_as(tensor.dtype)
        if inside == self.false:
            return Scalar(_zero(ctype), ctype, self.top)
        wanted = _WORD if tensor.dtype == "int8" else self.lanes if tensor.dtype in IN_VECTORS else 1
        lanes = reduce(math.gcd, (offset.grain, math.prod(tensor.shape), wanted))
        lane, vector = offset.constant % lanes, f"{ctype}{lanes}"
        start = self.scalar(offset.plus(-lane))
        text = f"{array}[{start.text}]" if lanes == 1 else f"*(const {space} {vector}*)({array} + {start.text})"
        if inside != self.true:
            text = f"{inside.text} ? {text} : {_zero(ctype) if lanes == 1 else f'({vector})({_zero(ctype)})'}"
        loaded = self.define(ctype if lanes == 1 else vector, text, block or self.innermost(start, inside))
        return loaded if lanes == 1 else Scalar(f"{loaded.text}.s{lane}", ctype, loaded.block)

    def store(self, array: str, space: str, dtype: str, offset: Index, values: Sequence[Scalar]) -> str:
        """Returns the statement that writes neighbouring elements. If there are several, they are aligned."""
        ctype, start = stored_as(dtype), self.scalar(offset).text
        parts = [self.converted(value, ctype).text for value in values]
        if len(values) == 1:
            return f"{array}[{start}] = {parts[0]};"
        vector = f"{ctype}{len(values)}"
        return f"*({space} {vector}*)({array} + {start}) = ({vector})({', '.join(parts)});"

    def converted(self, value: Scalar, ctype: str) -> Scalar:
        if value.ctype == ctype:
            return value
        if ctype == "half" and value in self._halves:
            return self._halves[value]
        given = self.converted(value, "float") if ctype == "half" else value
        result = self.compute(ctype, "{} != 0" if ctype == "bool" else f"({ctype}){{}}", given)
        if (value.ctype, ctype) == ("half", "float"):
            self._halves[result] = value
        return result

    def as_scalar(self, value: Value, dtype: str) -> Scalar:
        ctype = _computed_as(dtype)
        if isinstance(value, Index) and not value.terms:
            return self._literal(value.constant, ctype)
        return self.converted(self.scalar(value) if isinstance(value, Index) else value, ctype)

    def _literal(self, number: Union[int, float], ctype: str) -> Scalar:
        if ctype == "bool":
            return self.true if number else self.false
        if ctype != "float":
            return Scalar(f"({max(int(number), 1 - (1 << 63))}{'L' if ctype == 'long' else ''})", ctype, self.top)
        with np.errstate(over="ignore"):
            text = f"{np.float32(number):.9e}f"
        return Scalar(f"({text.replace('inff', 'INFINITY').replace('nanf', 'NAN')})", ctype, self.top)

    def evaluate(self, expression: Expression, axes: Indices) -> Value:
        """Returns an expression's value at one place."""
        operator, dtype = expression.operator, expression.dtype
        if operator == AXIS:
            return axes[int(expression.value)]
        if operator == NUMBER:
            is_whole = _computed_as(dtype) in ("int", "long")
            return Index(int(expression.value)) if is_whole else self._literal(expression.value, _computed_as(dtype))
        if operator == "select":
            return self._selected(expression, axes)
        if operator == LOAD:
            return self._element(int(expression.value), self.indices_of(expression, axes))
        operands = [self.evaluate(operand, axes) for operand in expression.operands]
        indices = [operand for operand in operands if isinstance(operand, Index)]
        exact = self._of_indices(operator, dtype, indices) if len(indices) == len(operands) else None
        scalars = () if exact else [self.as_scalar(*pair) for pair in zip(operands, _dtypes(expression))]
        return exact or self._of_scalars(expression, scalars)

    def indices_of(self, load: Expression, axes: Indices) -> Indices:
        """An index that comes from data is clamped, which keeps its element's offset within 32 bits."""
        indices = []
        for operand, extent in zip(load.operands, self.formula[int(load.value)].shape):
            index = self.evaluate(operand, axes)
            if isinstance(index, Scalar):
                clamped = self.compute("int", f"(int)min(max((long){{}}, 0L), {extent - 1}L)", index)
                index = self.ranged(clamped, 0, extent - 1)
            indices.append(index)
        return tuple(indices)

    def _selected(self, expression: Expression, axes: Indices) -> Value:
        first, *choices = expression.operands
        condition = self.as_scalar(self.evaluate(first, axes), "bool")
        if condition in (self.true, self.false):
            return self.evaluate(choices[condition == self.false], axes)
        yes, no = (self.as_scalar(self.evaluate(choice, axes), expression.dtype) for choice in choices)
        if self._zero_unless.get(yes) == condition and no == self._literal(0, no.ctype):  # as in a padded image
            return yes
        return self.compute(yes.ctype, "{} ? {} : {}", condition, yes, no)

    def _of_indices(self, operator: str, dtype: str, indices: List[Index]) -> Optional[Value]:
        """Returns None where the result is no sum of variables."""
        if len(indices) != 2:
            return indices[0] if operator == "cast" and dtype in ("int32", "int64") else None
        one, other = indices
        if operator in ("+", "-"):
            return one.plus(other) if operator == "+" else one.minus(other)
        if operator == "*" and not (one.terms and other.terms):
            return one.times(other.constant) if one.terms else other.times(one.constant)
        if operator in _DIVISIONS and not other.terms and other.constant > 0 and (one.low >= 0 or "floor" in operator):
            return self.divided(one, other.constant)[operator in ("%", "floormod")]
        if operator in ("min", "max"):
            gap, pick = one.minus(other), min if operator == "min" else max
            if gap.high <= 0 or gap.low >= 0:
                return one if (gap.high <= 0) == (operator == "min") else other
            picked = self.compute("int", f"{operator}({{}}, {{}})", self.scalar(one), self.scalar(other))
            return self.ranged(picked, pick(one.low, other.low), pick(one.high, other.high))
        return self._compared(operator, one, other) if operator in _COMPARISONS else None

    def _compared(self, operator: str, one: Index, other: Index) -> Scalar:
        if operator in ("==", "!="):
            equal = self.all_of(self._compared("<=", one, other), self._compared(">=", one, other))
            return equal if operator == "==" else self.negated(equal)
        low, high = (one, other) if operator.startswith("<") else (other, one)
        return self.is_less(low, high.plus(int(operator.endswith("="))))

    def _of_scalars(self, expression: Expression, operands: Sequence[Scalar]) -> Scalar:
        operator, ctype = expression.operator, _computed_as(expression.dtype)
        if operator == "cast" and expression.dtype in _BYTES:
            return self.compute(ctype, _BYTES[expression.dtype], self.converted(operands[0], ctype))
        if operator in _OF_BITS and expression.dtype == "int32":
            return self.compute(ctype, _OF_BITS[operator], *operands)
        if operator == "cast":
            rounded = self.converted(operands[0], "half") if expression.dtype == "float16" else operands[0]
            return self.converted(rounded, ctype)
        if operator in ("&&", "!"):
            return self.all_of(*operands) if operator == "&&" else self.negated(operands[0])
        if operator == "||":
            return self.negated(self.all_of(*map(self.negated, operands)))
        if operator == "pow" and operands[1] == self._literal(2, "float"):
            return self.combined("*", operands[0], operands[0])
        if operator in _FUNCTIONS and ctype == "float":
            return self.compute(ctype, _FUNCTIONS[operator], *operands)
        if operator in ("+", "-", "*", "min", "max", *_COMPARISONS) or (operator, ctype) == ("/", "float"):
            return self.compute(ctype, combination(operator), *operands)
        raise Unwritable(f"there is no {operator} of {expression.dtype}")


def combination(operator: str) -> str:
    """Returns the template of a binary operator."""
    return f"{operator}({{}}, {{}})" if operator.isalpha() else f"{{}} {operator} {{}}"


def stored_as(dtype: str) -> str:
    if dtype not in STORED_AS:
        raise Unwritable(f"a tensor holds {dtype}")
    return STORED_AS[dtype]


def _computed_as(dtype: str) -> str:
    if dtype not in _COMPUTED_AS:
        raise Unwritable(f"a value is a {dtype}")
    return _COMPUTED_AS[dtype]


def _dtypes(expression: Expression) -> List[str]:
    return [operand.dtype for operand in expression.operands]


def _zero(ctype: str) -> str:
    return f"({ctype})0.0f" if ctype in ("half", "float") else f"({ctype})0"
