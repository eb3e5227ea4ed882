"""A fused function as plain data: the expression of each of its tensors' elements, in no engine's terms."""

from __future__ import annotations

import json
from typing import Iterator, NamedTuple, Optional, Tuple, Union

import msgspec
from msgspec import Struct

AXIS, NUMBER, LOAD = "axis", "number", "load"
DOT = "tkd_dot"  # the function that sums the products of two words' signed bytes


class Unwritable(Exception):
    """The function has something that TKD writes no kernel for, so it is left to TVM."""


class Expression(Struct, frozen=True, cache_hash=True):
    """`value` is a number's own, the position of an axis, or that of the tensor which is loaded at the `operands`.

    Any other operator is one of C's, such as `+`, or has a name, such as `select` or `exp`.
    """

    operator: str
    dtype: str
    operands: Tuple[Expression, ...] = ()
    value: Union[int, float] = 0

    def walk(self) -> Iterator[Expression]:
        """Yields this expression, and then all that are part of it."""
        yield self
        for operand in self.operands:
            yield from operand.walk()


class Tensor(NamedTuple):
    """An input has no `element`. A reduction combines its element over further axes, which follow those of `shape`."""

    name: str
    dtype: str
    shape: Tuple[int, ...]
    element: Optional[Expression] = None
    reduction: Tuple[int, ...] = ()
    combiner: str = "+"  # or `max` or `min`


Formula = Tuple[Tensor, ...]  # the inputs in their order, then each tensor after those that it reads, and the result


def encode_formula(formula: Formula) -> str:
    """Python's JSON, unlike msgspec's, keeps an infinity."""
    return json.dumps(msgspec.to_builtins(formula))


def decode_formula(saved: str) -> Optional[Formula]:
    """Returns None for a function that an engine has saved, which is a JSON object and no list."""
    return msgspec.convert(json.loads(saved), Formula) if saved.startswith("[") else None
