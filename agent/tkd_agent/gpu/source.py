"""From a kernel's statements to its text and its launch."""

from __future__ import annotations

from typing import List, NamedTuple, Sequence

from tkd_agent.gpu.elements import Elements, Indices, stored_as
from tkd_agent.gpu.values import Block, Scalar, offset_of
from tkd_agent.graph.executable import Launch, Operand

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
UNROLL = "#pragma unroll"

_NAME = "tkd_written"
_HALF = "#ifdef cl_khr_fp16\n#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n#endif"


class Source(NamedTuple):
    """One kernel in OpenCL C. It takes its formula's inputs, and then its result."""

    text: str
    launch: Launch
    is_pointwise: bool = False  # it reads each element of an input about once


def declare_shared(code: Elements, ctype: str, elements: int) -> str:
    """Adds an array in shared memory, which may be read in vectors, and returns its name."""
    name = code.fresh_name("shared")
    code.top.lines.insert(0, f"__local {ctype} {name}[{elements}] __attribute__((aligned(16)));")
    return name


def write_results(code: Elements, block: Block, places: Sequence[Indices], wanted: Scalar) -> None:
    """Computes and stores the result at some neighbouring places, if they are `wanted` and lie inside it."""
    last, result = len(code.formula) - 1, code.formula[-1]
    values = [code.element(last, place) for place in places]
    inside = code.all_of(wanted, code.is_inside(places[0], result.shape))
    if inside != code.false:
        statement = code.store("y", "__global", result.dtype, offset_of(places[0], result.shape), values)
        block.lines.append(statement if inside == code.true else f"if ({inside.text}) {statement}")


def finish(code: Elements, blocks: int, threads: int) -> Source:
    inputs = [tensor for tensor in code.formula if tensor.element is None]
    parameters: List[str] = [f"const __global {stored_as(x.dtype)}* restrict x{n}" for n, x in enumerate(inputs)]
    parameters.append(f"__global {stored_as(code.formula[-1].dtype)}* restrict y")
    body = "".join(f"  {line}\n" for line in code.top.lines)
    text = f"__kernel void {_NAME}({', '.join(parameters)}) {{\n{body}}}\n"
    launch = Launch(_NAME, (blocks, 1, 1), (threads, 1, 1), tuple(map(Operand, range(len(parameters)))))
    return Source(f"{_HALF}\n{text}" if "half" in text else text, launch)
