"""The statements of one kernel, and the values that they compute.

Whole numbers stay symbolic, as sums of variables with known ranges. That is how the writer drops a test that cannot
fail, and finds the loads that are aligned. Each value is computed once, in the outermost block that has its operands.
"""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

from tkd_agent.gpu.formula import Unwritable

_LARGEST = (1 << 31) - 1


class Block:
    """The statements between two braces."""

    def __init__(self, parent: Optional[Block] = None, heading: Sequence[str] = ()) -> None:
        self.parent, self.heading = parent, heading
        self.depth: int = parent.depth + 1 if parent else 0
        self.lines: List[str] = []
        self.named: Dict[str, Scalar] = {}  # by the text that computes each

    def close(self) -> None:
        """Appends it to its parent, behind whatever was hoisted out of it."""
        assert self.parent
        *before, last = self.heading
        self.parent.lines += [*before, f"{last} {{", *(f"  {line}" for line in self.lines), "}"]


class Scalar(NamedTuple):
    """A value of a C type, as a name or a literal. It can be used in `block`, and in those inside that."""

    text: str
    ctype: str
    block: Block


class Variable(NamedTuple):
    """A whole number from `low` to `high`."""

    name: str
    low: int
    high: int
    block: Block


class Index(NamedTuple):
    """A constant, plus some variables that each have a factor."""

    constant: int
    terms: Tuple[Tuple[Variable, int], ...] = ()

    @classmethod
    def of(cls, variable: Variable) -> Index:
        return cls(variable.low) if variable.low == variable.high else cls(0, ((variable, 1),))

    @property
    def low(self) -> int:
        return self.constant + sum([min(factor * each.low, factor * each.high) for each, factor in self.terms])

    @property
    def high(self) -> int:
        return self.constant + sum([max(factor * each.low, factor * each.high) for each, factor in self.terms])

    @property
    def grain(self) -> int:
        """The variables move it in multiples of this, which is 0 if it has none."""
        return reduce(math.gcd, (factor for _, factor in self.terms), 0)

    def plus(self, other: Union[Index, int]) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        terms = sorted((term for term in factors.items() if term[1]), key=lambda t: (t[0].block.depth, t[0].name))
        return Index(self.constant + other.constant, tuple(terms))

    def times(self, factor: int) -> Index:
        return Index(self.constant * factor, tuple((each, own * factor) for each, own in self.terms if factor))

    def minus(self, other: Index) -> Index:
        return self.plus(other.times(-1))

    def coarser(self, grain: int) -> Index:
        """Divides it, rounding down, by a number that divides every variable's factor."""
        return Index(self.constant // grain, tuple((each, factor // grain) for each, factor in self.terms))


def offset_of(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """Returns an element's position in a tensor whose last axis is contiguous."""
    return reduce(lambda offset, axis: offset.times(axis[1]).plus(axis[0]), zip(indices, shape), Index(0))


class Statements:
    """The body of one kernel as it is written."""

    def __init__(self) -> None:
        self.top = Block()
        self.true, self.false = Scalar("true", "bool", self.top), Scalar("false", "bool", self.top)
        self._numbers = itertools.count()
        self._conjuncts: Dict[Scalar, List[Scalar]] = {}

    def fresh_name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def innermost(self, *operands: Union[Scalar, Variable]) -> Block:
        return max((each.block for each in operands), key=lambda block: block.depth, default=self.top)

    def define(self, ctype: str, text: str, block: Block) -> Scalar:
        """Names a value in a block, unless that block already has it."""
        if text not in block.named:
            block.named[text] = Scalar(self.fresh_name(), ctype, block)
            block.lines.append(f"{ctype} {block.named[text].text} = {text};")
        return block.named[text]

    def compute(self, ctype: str, template: str, *operands: Scalar) -> Scalar:
        return self.define(ctype, template.format(*(each.text for each in operands)), self.innermost(*operands))

    def ranged(self, value: Scalar, low: int, high: int) -> Index:
        """Takes a value of type int, which lies from `low` to `high`, as an index."""
        return Index.of(Variable(value.text, low, high, value.block))

    def builtin(self, call: str, count: int) -> Index:
        """Returns a thread's or a block's number, of which there are `count`."""
        return self.ranged(self.define("int", f"(int){call}", self.top), 0, count - 1) if count > 1 else Index(0)

    def loop(self, parent: Block, count: int, pragma: str = "") -> Tuple[Block, Index]:
        """Opens a loop, which the caller closes."""
        name = self.fresh_name("i")
        block = Block(parent, [*filter(None, [pragma]), f"for (int {name} = 0; {name} < {count}; {name}++)"])
        return block, Index.of(Variable(name, 0, count - 1, block))

    def scalar(self, index: Index) -> Scalar:
        """The constant stays out of the named sum, so that neighbouring elements share that."""
        if not index.terms:
            return Scalar(f"({index.constant})" if index.constant < 0 else str(index.constant), "int", self.top)
        if max(index.high, -index.low) > _LARGEST:
            raise Unwritable("an index needs more than 32 bits")
        (first, factor), *others = index.terms
        total = Scalar(first.name, "int", first.block)
        if others or factor != 1:
            text = " + ".join(each.name if own == 1 else f"{each.name} * {own}" for each, own in index.terms)
            total = self.define("int", text, self.innermost(*(each for each, _ in index.terms)))
        sign = "-" if index.constant < 0 else "+"
        return total._replace(text=f"({total.text} {sign} {abs(index.constant)})") if index.constant else total

    def divided(self, index: Index, divisor: int) -> Tuple[Index, Index]:
        """Returns the quotient, rounded down, and the remainder. Only what the divisor cuts through is computed."""
        whole = Index(0, tuple(term for term in index.terms if term[1] % divisor == 0))
        rest = index.minus(whole)
        carried = rest.low // divisor
        quotient, rest = whole.coarser(divisor).plus(carried), rest.plus(-carried * divisor)
        if rest.high < divisor:
            return quotient, rest
        grain = math.gcd(rest.grain, divisor)
        coarse, divisor = rest.coarser(grain), divisor // grain
        value = self.scalar(coarse)
        more = self.ranged(self.compute("int", f"(uint){{}} / {divisor}u", value), 0, coarse.high // divisor)
        left = self.ranged(self.compute("int", f"(uint){{}} % {divisor}u", value), 0, divisor - 1)
        return quotient.plus(more), left.times(grain).plus(rest.constant % grain)

    def clamped(self, index: Index, count: int) -> Tuple[Index, Scalar]:
        """Returns an index that stops at the last of `count` places, and whether it was among them as it was."""
        inside = self.is_less(index, Index(count))
        if inside == self.true:
            return index, inside
        return self.ranged(self.compute("int", f"min({{}}, {count - 1})", self.scalar(index)), 0, count - 1), inside

    def unravel(self, index: Index, shape: Sequence[int]) -> List[Index]:
        """Returns the indices of the element at a position. One beyond the end is beyond the first long axis."""
        first = next((axis for axis, extent in enumerate(shape) if extent > 1), len(shape) - 1)
        indices = []
        for extent in reversed(shape[first + 1 :]):
            index, own = self.divided(index, extent)
            indices.append(own)
        return [*[Index(0)] * first, index, *reversed(indices)] if shape else []

    def is_less(self, one: Index, other: Index) -> Scalar:
        """Neighbours in one vector get the very same test, where its outcome cannot differ between them."""
        gap = one.minus(other)
        if gap.high < 0 or gap.low >= 0:
            return self.true if gap.high < 0 else self.false
        gap = gap.coarser(gap.grain)
        if gap.terms[0][1] > 0:
            return self.compute("bool", f"{{}} < {-gap.constant}", self.scalar(Index(0, gap.terms)))
        return self.compute("bool", f"{{}} > {gap.constant}", self.scalar(Index(0, gap.terms).times(-1)))

    def all_of(self, *conditions: Scalar) -> Scalar:
        """The same tests give the same value, however they are grouped."""
        parts = {part for each in conditions for part in self._conjuncts.get(each, [each])} - {self.true}
        needed = sorted(parts, key=lambda part: part.text)
        if self.false in needed or len(needed) < 2:
            return self.false if self.false in needed else next(iter(needed), self.true)
        whole = self.compute("bool", " && ".join(["{}"] * len(needed)), *needed)
        self._conjuncts[whole] = needed
        return whole

    def negated(self, condition: Scalar) -> Scalar:
        known = {self.true: self.false, self.false: self.true}
        return known.get(condition) or self.compute("bool", "!{}", condition)

    def is_inside(self, indices: Sequence[Index], shape: Sequence[int]) -> Scalar:
        def tests() -> Iterator[Scalar]:
            for index, extent in zip(indices, shape):
                yield from (self.is_less(Index(-1), index), self.is_less(index, Index(extent)))

        return self.all_of(*tests())
