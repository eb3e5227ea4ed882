"""A library's profile, kernel by kernel: as a section of the report, and as `tkd-agent profile` prints it."""

from __future__ import annotations

import json
from typing import List, Sequence
from xml.etree.ElementTree import Element

import msgspec

from tkd_core.jobs.profile import KernelProfile, NetworkProfile
from tkd_core.report.markup import Content, bar, figure, ratio, section, table, tag

_SHOWN = 15  # kernels, before the rest are folded away
_NAME_WIDTH, _NODES_WIDTH = 44, 60


def slowest_first(kernels: Sequence[KernelProfile]) -> List[KernelProfile]:
    return sorted(kernels, key=lambda kernel: -_ms(kernel))


def total_ms(kernels: Sequence[KernelProfile]) -> float:
    return sum(map(_ms, kernels))


def operators(kernel: KernelProfile) -> str:
    """Returns a kernel's name as words."""
    return kernel.name.replace("nn_", "").replace("tkd_", "").replace("_", " ")


def kernels_section(kernels: Sequence[KernelProfile]) -> Element:
    """Makes the table of every kernel, slowest first."""
    total, ranked = total_ms(kernels), slowest_first(kernels)

    def row(kernel: KernelProfile) -> List[Content]:
        return [
            tag("span", operators(kernel), tag("small", kernel.shape)),
            tag("small", ", ".join(kernel.nodes)),
            kernel.algorithm,
            figure(_ms(kernel)),
            bar(_ms(kernel), total, f"{ratio(_ms(kernel), total):.1%}"),
            figure(_gigaflops(kernel)) if kernel.operations else "",
        ]

    heading = "Kernel", "ONNX nodes", "Algorithm", "ms", "Share", "GFLOP/s"
    first, rest = ranked[:_SHOWN], ranked[_SHOWN:]
    parts = [table(heading, map(row, first), [3, 5])]
    if rest:
        more = tag("summary", f"{len(rest)} more, with {ratio(total_ms(rest), total):.0%} of the time")
        parts.append(tag("details", more, table(heading, map(row, rest), [3, 5])))
    note = f"Each kernel was timed inside the network, and together they took {figure(total)} ms."
    return section("kernels", "Where the time goes", note, *parts)


def as_table(profile: NetworkProfile) -> str:
    """Returns a line for each kernel, slowest first, and then their sum beside the time of a whole call."""
    total = total_ms(profile.kernels)
    lines = [f"{'ms':>8} {'share':>6} {'GFLOP/s':>7}  {'kernel':{_NAME_WIDTH}} {'result':16} ONNX nodes"]
    for kernel in slowest_first(profile.kernels):
        rate = f"{_gigaflops(kernel):.0f}" if kernel.operations else ""
        name, nodes = _cut(operators(kernel), _NAME_WIDTH), _cut(", ".join(kernel.nodes), _NODES_WIDTH)
        times = f"{_ms(kernel):8.3f} {ratio(_ms(kernel), total):6.1%} {rate:>7}"
        lines.append(f"{times}  {name:{_NAME_WIDTH}} {_cut(kernel.shape, 32):16} {nodes}".rstrip())
    lines.append(f"{total:8.3f} ms in all; a whole call takes {profile.latency_ms:.3f} ms")
    return "\n".join(lines)


def as_json(profile: NetworkProfile) -> str:
    """Every kernel has every field, so that a script need not know the defaults."""
    kernels = list(map(msgspec.structs.asdict, profile.kernels))
    return json.dumps({"latency_ms": profile.latency_ms, "kernels": kernels}, indent=2)


def _ms(kernel: KernelProfile) -> float:
    return kernel.ms or 0.0


def _gigaflops(kernel: KernelProfile) -> float:
    return ratio(kernel.operations / 1e6, _ms(kernel))


def _cut(text: str, width: int) -> str:
    """A model's names may hold characters that a terminal would act on."""
    text = "".join(each if each.isprintable() else "?" for each in text)
    return text if len(text) <= width else f"{text[: width - 3]}..."
