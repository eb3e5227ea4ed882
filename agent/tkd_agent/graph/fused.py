"""What an engine gives the planner: a network as calls of fused functions, in no engine's terms."""

from __future__ import annotations

from typing import Callable, Dict, Generic, List, NamedTuple, Optional, Protocol, Sequence, Tuple, TypeVar

import numpy as np

from tkd_agent.gpu.formula import Formula
from tkd_agent.graph.algorithms import Product, Recipe
from tkd_agent.graph.executable import Argument
from tkd_core.ir.computation import Computation

Callee = TypeVar("Callee")


class Graph(Generic[Callee]):
    """Tensors, by number, and the calls that compute them, in the order in which they run."""

    def __init__(self) -> None:
        self.tensors: List[Argument] = []
        self.inputs: Dict[str, int] = {}
        self.outputs: List[int] = []
        self.calls: List[Tuple[Callee, List[int], List[int]]] = []  # each with its inputs and its outputs
        self.anchors: Dict[int, Tuple[str, ...]] = {}  # by a call's first output: some ONNX tensors that it computes
        self.weights: Dict[int, Callable[[], np.ndarray]] = {}  # read when wanted, so that only one is copied at a time

    def add(self, tensor: Argument) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_weight(self, tensor: Argument, read: Callable[[], np.ndarray]) -> int:
        number = self.add(tensor._replace(constant=True))
        self.weights[number] = read
        return number

    def call(self, callee: Callee, inputs: List[int], results: Sequence[Argument]) -> List[int]:
        """Appends a call, and returns the new tensors that hold its results."""
        outputs = list(map(self.add, results))
        self.calls.append((callee, inputs, outputs))
        return outputs


class TaskDefinition(NamedTuple):
    """What an engine knows of a task. The planner adds what the search space says of it."""

    key: str
    computation: Computation
    arguments: Tuple[Argument, ...]
    saved: str  # from which the engine rebuilds the task in another process
    may_tile: bool  # its reduction has one result, and the same extent everywhere


class Function(Protocol):
    """Some operators that the engine has fused, and that become one kernel."""

    key: str  # equal for two functions that compute the same
    name: str  # of its operators, for people to read
    is_reshape: bool  # its result is its first input's memory

    def saved(self) -> str:
        """Returns the text from which `Compiler.lower` rebuilds the function."""

    def task(self, constants: Sequence[bool]) -> Optional[TaskDefinition]:
        """Returns its task, or None if it has nothing to tune. `constants` says which of its inputs are weights."""

    def formula(self) -> Optional[Formula]:
        """Returns what it computes, for the GPU kernels that TKD writes, if it has such a form."""

    def product(self) -> Optional[Product]:
        """Returns the convolution or matrix product of two of its inputs that it begins with, if any."""

    def rewrite(self, recipe: Recipe) -> Graph[Function]:
        """Returns functions that compute the same by another algorithm, from the same inputs in the same order.

        If the recipe has `weights`, those take the place of the product's second operand.
        """
