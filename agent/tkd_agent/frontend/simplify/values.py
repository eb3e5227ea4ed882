"""What the simplifier's rules work with: tensors, with the arithmetic that adds nodes, and calls of operators."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Protocol, Sequence, Tuple, Union

import numpy as np
from onnx import helper, numpy_helper

OPSET = 16  # of a simplified model. JetPack 4's ONNX Runtime loads none that is later.

Shape = Tuple[int, ...]
Integers = Union[Sequence[int], np.ndarray]


class Unsupported(Exception):
    """A call cannot be compiled. The message follows the node's name, as in "has a size that depends on the data"."""


class Unsettled(Exception):
    """A rule has asked for a shape or a value that is known only when the network runs, so the call stays as it is."""


class Graph(Protocol):
    """The graph that is being written."""

    loops: bool  # its device has a kernel for a recurrent layer's loop

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Simplifies one call at OPSET, and returns its result.

        An input may be a value, None or an array. A list holds integers, and a number takes the other inputs' type.
        """

    def apply(self, call: Call) -> List[Value]:
        """Simplifies a call of any opset, and returns all of its results."""

    def keep(self, call: Call) -> List[Value]:
        """Adds a call as it is, with no rule, and returns its results."""

    def mark(self, call: Call, *inputs: Value) -> Value:
        """Keeps a call with one result, but writes its node with these inputs, which the standard would refuse."""

    def constant(self, values: Any, dtype: Any = None) -> Value:
        """Returns a weight with those values."""

    def sequence(self, items: Sequence[Value]) -> Value:
        """Returns a sequence. It exists only in the simplifier, and no node makes it."""

    def inline(self, body: Any, inputs: Sequence[Value]) -> List[Value]:
        """Adds the nodes of a branch or of a loop's body, and returns its outputs."""


class Value:
    """A tensor of the simplified graph, or else a sequence of `items`."""

    __array_ufunc__ = None  # so that an array on the left of an operator leaves it to this class

    def __init__(self, graph: Graph, name: str, kind: Any, weight: Any = None) -> None:
        self.graph, self.name, self.kind, self.weight = graph, name, kind, weight  # a TypeProto, and a TensorProto
        self.items: Optional[List[Value]] = None

    @cached_property
    def is_settled(self) -> bool:
        tensor = self.kind.tensor_type
        return bool(tensor.HasField("shape") and all(size.HasField("dim_value") for size in tensor.shape.dim))

    @cached_property
    def shape(self) -> Shape:
        if not self.is_settled:
            raise Unsettled
        return tuple(size.dim_value for size in self.kind.tensor_type.shape.dim)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self.kind.tensor_type.elem_type:
            raise Unsettled
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.kind.tensor_type.elem_type))

    @property
    def is_known(self) -> bool:
        """A large weight is not, since it stays in its file, and the engines fold what is done to it."""
        return self.weight is not None and not self.weight.external_data

    @cached_property
    def array(self) -> np.ndarray:
        if not self.is_known:
            raise Unsettled
        return numpy_helper.to_array(self.weight)

    def apply(self, operator: str, *others: Any, **attributes: Any) -> Value:
        """Adds a call whose first input is this."""
        return self.graph.add(operator, self, *others, **attributes)

    def reshape(self, *shape: int) -> Value:
        return self.apply("Reshape", list(shape), allowzero=int(0 in shape))

    def transpose(self, *axes: int) -> Value:
        return self.apply("Transpose", perm=axes)

    def move_axis(self, source: int, destination: int) -> Value:
        axes = [axis for axis in range(self.rank) if axis != source % self.rank]
        axes.insert(destination % self.rank, source % self.rank)
        return self.transpose(*axes)

    def slice(self, axis: int, start: int, end: int, step: int = 1) -> Value:
        return self.apply("Slice", [start], [end], [axis], [step])

    def split(self, axis: int, sizes: Integers) -> List[Value]:
        ends = np.cumsum(sizes).tolist()
        return [self.slice(axis, start, end) for start, end in zip([0, *ends], ends)]

    def take(self, axis: int, indices: Any) -> Value:
        return self.apply("Gather", indices if isinstance(indices, Value) else np.asarray(indices, np.int64), axis=axis)

    def pad(self, before: Integers, after: Integers, filling: float = 0) -> Value:
        return self.apply("Pad", [*before, *after], np.array(filling, self.dtype))

    def cast(self, dtype: Any) -> Value:
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def mean(self, *axes: int) -> Value:
        return self.apply("ReduceMean", axes=axes, keepdims=1)

    def clip(self, least: Any, most: Any) -> Value:
        return self.apply("Max", least).apply("Min", most)

    def along(self, axis: int, values: Any, dtype: Any = None) -> Value:
        """Returns a constant that broadcasts against this tensor, with its values along one axis."""
        shape = [-1] + [1] * (self.rank - 1 - axis % self.rank)
        return self.graph.constant(np.reshape(values, shape), dtype or self.dtype)

    def __add__(self, other: Any) -> Value:
        return self.graph.add("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return self.graph.add("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.add("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.graph.add("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.graph.add("Div", self, other)

    def __matmul__(self, other: Any) -> Value:
        return self.graph.add("MatMul", self, other)

    def __neg__(self) -> Value:
        return self.graph.add("Neg", self)


def join(axis: int, parts: Sequence[Value]) -> Value:
    """Concatenates tensors."""
    return parts[0].apply("Concat", *parts[1:], axis=axis)


def stack(axis: int, parts: Sequence[Value]) -> Value:
    """Concatenates tensors along a new axis."""
    return join(axis, [part.apply("Unsqueeze", [axis]) for part in parts])


def total(terms: Sequence[Value]) -> Value:
    """Adds tensors."""
    return sum(terms[1:], terms[0])


class Call(NamedTuple):
    """One use of an operator. The name of one that is not standard begins with its domain, as "com.microsoft.Gelu"."""

    graph: Graph
    operator: str
    inputs: Tuple[Optional[Value], ...]
    attributes: Dict[str, Any]
    outputs: int = 1  # up to the last that is wanted
    opset: int = OPSET

    def input(self, position: int = 0) -> Value:
        found = self.optional(position)
        if found is None:
            raise Unsupported(f"lacks its input {position}")
        return found

    def optional(self, position: int) -> Optional[Value]:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def given(self) -> List[Value]:
        return [value for value in self.inputs if value is not None]

    def numbers(self, position: int, default: Any = ()) -> List[Any]:
        """Returns the elements of a constant input."""
        found = self.optional(position)
        return list(default) if found is None else list(found.array.ravel().tolist())

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def changed(self, *inputs: Any, **attributes: Any) -> Call:
        """Returns this operator's call with other inputs and attributes. An array or a list becomes a constant."""
        given = tuple(each if each is None or isinstance(each, Value) else self.graph.constant(each) for each in inputs)
        return self._replace(inputs=given, attributes=attributes)


# A rule returns a call's results, or a call that is kept in its place, or None to keep it.
Replacement = Union[Value, Sequence[Value], Call, None]
Rule = Callable[[Call], Replacement]
