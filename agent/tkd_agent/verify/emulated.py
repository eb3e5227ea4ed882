"""Checks a library without timing it: on this machine if it can run here, or in a C program under qemu."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import List, Optional, Sequence

import numpy as np
from msgspec import Struct

from tkd_agent.frontend.inputs import Arrays
from tkd_agent.frontend.network import Inputs, Network
from tkd_agent.measure.libraries import open_library
from tkd_agent.runtime import glibc, toolchain
from tkd_agent.runtime.binding import NO_DEVICE, WRONG_PROCESSOR, RuntimeFailure
from tkd_agent.runtime.foreign import foreign_system
from tkd_agent.runtime.systems import System
from tkd_agent.verify.compare import reference_of
from tkd_core.jobs.native import prefix_of

_PROGRAM = Path(__file__).with_name("emulated.c")
_LIKE = {"carmel": "cortex-a76", "cortex-a78ae": "cortex-a76"}  # qemu's model with the same arithmetic


class Assessment(Struct, frozen=True):
    """Whether a library is right."""

    max_abs_error: Optional[float]
    fault: Optional[str]
    outputs: Inputs


def find_qemu(machine: str) -> Optional[str]:
    """Returns the program that runs another machine's programs, if it is installed."""
    return shutil.which(f"qemu-{machine}-static") or shutil.which(f"qemu-{machine}")


def assess_here(network: Network, library: str, seed: int) -> Optional[Assessment]:
    """Returns None if this machine lacks the library's instructions or its GPU."""
    try:
        loaded = open_library(library)
    except RuntimeFailure as failure:
        if failure.status in (WRONG_PROCESSOR, NO_DEVICE):
            return None
        raise
    reference = reference_of(network, seed)
    runs = list(map(loaded, reference.inputs))
    return Assessment(*reference.assess(runs), _described(network, runs[0]))


def assess_in_qemu(network: Network, library: str, seed: int, qemu: str) -> Assessment:
    """Runs in a worker that builds for the library's system. Emulation is slow, so it takes only the first input."""
    system, reference = foreign_system(), reference_of(network, seed)
    assert system
    program = Path(library).with_name("emulated")
    toolchain.link_program(_PROGRAM, program)
    command = [*emulator(qemu, system), str(program), library, prefix_of(network.library)]
    outputs = _run(command, {name: reference.inputs[0][name] for name in network.inputs})
    return Assessment(*reference.assess([outputs]), _described(network, outputs))


def emulator(qemu: str, system: System) -> List[str]:
    """Returns the words before a program. QEMU_LD_PREFIX may name a copy of the board's own root."""
    models = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True).stdout.split()
    model = next((each for each in (system.processor, _LIKE.get(system.processor)) if each in models), "max")
    root = os.environ.get("QEMU_LD_PREFIX") or toolchain.c_library_file(glibc.LOADERS[system.machine]).parents[1]
    return [qemu, "-cpu", str(model), "-L", str(root)]


def _run(command: Sequence[str], inputs: Arrays) -> List[np.ndarray]:
    done = subprocess.run(command, input=b"".join(each.tobytes() for each in inputs.values()), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace") or f"qemu ended with status {done.returncode}")
    outputs, rest = [], done.stdout
    while rest:
        heading, _, rest = rest.partition(b"\n")
        dtype, size, *shape = heading.decode().split()
        outputs.append(np.frombuffer(rest[: int(size)], dtype).reshape(list(map(int, shape))))
        rest = rest[int(size) :]
    return outputs


def _described(network: Network, outputs: Sequence[np.ndarray]) -> Inputs:
    return {name: (array.dtype.name, array.shape) for name, array in zip(network.outputs, outputs)}
