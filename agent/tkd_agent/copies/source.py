"""Writes a copying kernel's bands as C, and compiles that to an object file."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, List, Sequence

from tkd_agent.copies.pattern import Band, Digit, Run
from tkd_agent.graph.executable import Code
from tkd_agent.runtime import toolchain


def compile_copy(
    results: Sequence[List[Band]],
    inputs: int,
    element_bytes: int,
    name: str,
    stem: str,
    instructions: Sequence[str] = (),
) -> Code:
    """Returns the kernel `name`, which takes so many inputs and then its results. Its path begins with `stem`."""
    source = Path(f"{stem}.c")
    source.write_text("\n".join(_lines(results, inputs, element_bytes, name)))
    try:
        toolchain.compile_object(source, Path(f"{stem}.o"), instructions)
    finally:
        source.unlink()
    return Code(f"{stem}.o", name, is_copy=True)


def _lines(results: Sequence[List[Band]], inputs: int, element_bytes: int, name: str) -> Iterator[str]:
    yield f"#define ELEMENT uint{8 * element_bytes}_t"
    yield '#include "copy.h"'
    yield "static int piece(int number, struct pieces *pieces, void *tensors) {"
    for position, bands in enumerate(results, inputs):
        for band in bands:
            yield f"    FOR_ROWS({band.height}) {{"
            yield f"        element *to = TENSOR({position}) + {band.offset} + {_offset(band.rows)};"
            yield from (f"        {_copy(run)}" for run in band.runs)
            yield "    }"
    yield "    return 0;\n}"
    yield f"int {name}(void **tensors) {{ return __TVMBackendParallelLaunch(piece, tensors, 0); }}\n"


def _copy(run: Run) -> str:
    origin = f"TENSOR({run.input}) + {run.offset} + {_offset(run.rows)}"
    return f"copy_run(to + {run.column}, {origin}, {run.length}, {run.stride});"


def _offset(digits: Sequence[Digit]) -> str:
    terms, weight = [], 1
    for number, (extent, stride) in enumerate(digits, 1):
        digit = f"row / {weight}" if number == len(digits) else f"row / {weight} % {extent}"
        terms.append(f"(ptrdiff_t)({digit}) * {stride}")
        weight *= extent
    return " + ".join(terms) or "0"
