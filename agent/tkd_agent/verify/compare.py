"""Runs compiled libraries beside ONNX Runtime: are their numbers right, and how fast are they?"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, List, Optional, Sequence

import numpy as np
from msgspec import Struct

from tkd_agent.frontend.network import Inputs, Network
from tkd_agent.measure.libraries import open_library
from tkd_agent.measure.timing import time_in_turn
from tkd_agent.verify import tolerance
from tkd_agent.verify.reference import Case, Reference, make_reference, refusing, run_cases
from tkd_core.errors import InputError
from tkd_core.system.sessions import CPU_PROVIDER, CUDA_PROVIDER, open_session

_NAMED = 3  # outputs, in a message
_TIMING_SECONDS = 1.0  # for all the runtimes together


class Verdict(Struct, frozen=True):
    """How fast one library is, and whether it is right."""

    ms: float
    max_abs_error: Optional[float]  # None if the outputs have other shapes, or NaN in other places
    fault: Optional[str]  # says what is wrong with it
    outputs: Inputs = {}

    @property
    def correct(self) -> bool:
        return self.fault is None


class Comparison(Struct, frozen=True):
    """Some libraries and ONNX Runtime, timed in turn."""

    onnxruntime_ms: float
    onnxruntime_provider: str
    libraries: List[Verdict]


def _session(network: Network, threads: int) -> Any:
    with refusing(network):
        return open_session(network.path, threads)


def first_case(network: Network, seed: int) -> Case:
    """Returns one input on which the network gives numbers, with ONNX Runtime's outputs."""
    return run_cases(network, _session(network, 1), seed, count=1)[0]


def reference_of(network: Network, seed: int) -> Reference:
    """Returns what any library of the network must give."""
    return make_reference(network, _session(network, 1), seed)


def try_reference(network: Network, seed: int) -> List[str]:
    """Refuses at the start a model that could not be checked at the end. Returns the outputs whose check is weak."""
    session = _session(network, 1)
    reference = make_reference(network, session, seed)
    # The noise of a random model would excuse anything, so this is judged without it.
    first = [each.values for each in reference.expected[0]]
    if not all(map(_agree, session.run(None, reference.inputs[0]), first)):
        raise InputError(
            f"{network.name} gives other outputs at every run, so no library can be checked; "
            "export it with no Random, Bernoulli or Multinomial operator, and with Dropout switched off"
        )
    return reference.flat_outputs


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, tolerance.SINGLE.share, equal_nan=True)


def weak_check(outputs: Sequence[str], has_samples: bool) -> str:
    """Returns the notice for outputs that are the same everywhere, as a detector's are when it finds nothing."""
    named = ", ".join(map(repr, outputs[:_NAMED]))
    if len(outputs) > _NAMED:
        named += f" and {len(outputs) - _NAMED} more"
    remedy = "give --input data in which the model finds something" if has_samples else "give real data with --input"
    return f"the check of {named} is weak, because ONNX Runtime gives one value everywhere on every input; {remedy}"


def is_correct(network: Network, library: str, seed: int) -> bool:
    """Checks the library at that path, and does not time it."""
    reference = reference_of(network, seed)
    return reference.assess(list(map(open_library(library), reference.inputs))).fault is None


def compare(network: Network, libraries: List[str], threads: int, seed: int, cuda: bool = False) -> Comparison:
    """The expected outputs are always the CPU provider's. With `cuda`, that provider is timed, if it works."""
    session, provider = _session(network, threads), CPU_PROVIDER
    reference = make_reference(network, session, seed)
    inputs = reference.inputs[0]
    if cuda:
        with suppress(Exception):
            on_gpu = open_session(network.path, threads, cuda=True)
            on_gpu.run(None, inputs)
            session, provider = on_gpu, CUDA_PROVIDER
    loaded = {path: open_library(path) for path in libraries}
    # First, since a driver may compile at a first launch.
    found = {path: list(map(library, reference.inputs)) for path, library in loaded.items()}
    calls = {path: partial(library, inputs) for path, library in loaded.items()}
    seconds = time_in_turn({**calls, "": partial(session.run, None, inputs)}, _TIMING_SECONDS)
    verdicts = []
    for path, runs in found.items():
        outputs = {name: (array.dtype.name, array.shape) for name, array in zip(network.outputs, runs[0])}
        verdicts.append(Verdict(seconds[path] * 1e3, *reference.assess(runs), outputs))
    return Comparison(seconds[""] * 1e3, provider, verdicts)


def run_and_time(library: str, names: List[str], arrays: str) -> float:
    """Reads the inputs from the .npz file `arrays`, writes the outputs over them, and returns milliseconds."""
    with np.load(arrays) as stored:
        call = partial(open_library(library), dict(zip(names, stored.values())))
    np.savez(arrays, *call())
    return time_in_turn({library: call})[library] * 1e3
