"""A network as the runtime takes it: tensors, and a list of calls of compiled kernels. No engine shows in it."""

from __future__ import annotations

import math
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

import numpy as np

from tkd_agent.bands.footprint import Footprint

CPU, OPENCL, CUDA = "cpu", "opencl", "cuda"  # the runtime's back ends


class Argument(NamedTuple):
    """The type and the shape of a tensor, and whether it is a weight."""

    dtype: str
    shape: Tuple[int, ...]
    constant: bool = False

    @property
    def size(self) -> int:
        """This counts its bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Operand(NamedTuple):
    """An argument of a launch: one of a kernel's tensors, or else a whole number of so many bytes."""

    tensor: Optional[int]  # its position among the inputs, the outputs, and then the temporaries
    number: int = 0
    bytes: int = 0


class Launch(NamedTuple):
    """One call of a GPU kernel."""

    function: str
    grid: Tuple[int, ...]  # blocks along x, y and z
    block: Tuple[int, ...]  # threads
    operands: Tuple[Operand, ...]


class Code(NamedTuple):
    """One compiled kernel. On a CPU it is a function in an object file, and on a GPU some launches from a module."""

    path: str
    function: str = ""
    launches: Tuple[Launch, ...] = ()
    temporaries: Tuple[int, ...] = ()  # bytes of each tensor that passes from one launch to another
    is_copy: bool = False  # TKD wrote it, and not TVM: it takes plain addresses, at any alignment
    loops: Tuple[int, ...] = ()  # on a CPU, the iterations of each parallel loop in turn, if they are known
    footprint: Optional[Footprint] = None  # if it can run as part of a chain
    is_pointwise: bool = False  # on a GPU, it reads each element of an input about once


class Label(NamedTuple):
    """What a profile says of a step."""

    name: str = ""  # of the fused operators
    anchors: Tuple[str, ...] = ()  # some of the ONNX tensors that it computes
    algorithm: str = ""
    operations: int = 0


class Step(NamedTuple):
    """One call of a compiled kernel."""

    code: Optional[Code]  # None for a reshape, whose output is its input's memory
    inputs: List[int]  # tensors, by number
    outputs: List[int]
    label: Label = Label()


class Executable(NamedTuple):
    """All that the emitter needs to write a library."""

    tensors: List[Argument]
    inputs: Dict[str, int]  # in the model's order
    outputs: List[Tuple[str, int]]
    steps: List[Step]
    weight: Callable[[int], np.ndarray]  # gives a constant's elements in order, so only one is in memory at a time


class Platform(NamedTuple):
    """What a library runs on."""

    backend: str
    threads: int = 1
    convention: str = "PACKED_FUNC"  # of a CPU's kernels, by its name in runtime.h
    instructions: Tuple[str, ...] = ()  # LLVM's names for the extensions that they may use
    cache_bytes: int = 0  # that one core has to itself; with none, no kernels are chained
