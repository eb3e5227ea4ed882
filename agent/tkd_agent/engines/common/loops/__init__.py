"""One pass over a CPU kernel's loops, once its buffers are flat and before anything is unrolled or made a vector.

It unrolls a product's steps on Arm, prefetches the weights, and notes in the function what the runtime must know
of its parallel loops.
"""

from __future__ import annotations

from typing import Any, Optional, Sequence, Tuple

import msgspec

from tkd_agent.bands.footprint import Footprint
from tkd_agent.engines.common.dialect import tir
from tkd_agent.engines.common.loops.accesses import Unreadable, read_accesses
from tkd_agent.engines.common.loops.lanes import with_steps_unrolled
from tkd_agent.engines.common.loops.prefetch import with_prefetch
from tkd_agent.engines.common.loops.spans import kernel_footprint
from tkd_agent.graph.executable import Argument, Code
from tkd_core.hardware.device import Device, has_neon

_NOTE = "tkd.loops"


def loop_pass(device: Device, arguments: Sequence[Argument] = ()) -> Any:
    """Returns the pass. `arguments` are those of a tuned kernel, and say which are its weights."""

    def run(function: Any, module: Any, context: Any) -> Any:
        try:
            kernel = read_accesses(function)
            if arguments and has_neon(device):
                function = with_steps_unrolled(function, kernel)
                kernel = read_accesses(function)
        except Unreadable:
            return function
        note = msgspec.json.encode([kernel.parallel_loops, kernel_footprint(kernel)]).decode()
        return with_prefetch(function, kernel, arguments, device.l2_bytes).with_attr(_NOTE, note)

    return tir.transform.prim_func_pass(run, opt_level=0)


def with_loops(code: Code, function: Any) -> Code:
    """Adds to a kernel's code what the pass has noted in its function."""
    if _NOTE not in function.attrs:
        return code
    loops, footprint = msgspec.json.decode(str(function.attrs[_NOTE]), type=Tuple[Tuple[int, ...], Optional[Footprint]])
    return code._replace(loops=loops, footprint=footprint)
