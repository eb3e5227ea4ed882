"""Runs compiled libraries beside ONNX Runtime: are their numbers right, and how fast are they?"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from typing import Callable, List, Optional, Tuple

import numpy as np
from msgspec import Struct

from tkd_agent.frontend.inputs import Arrays, load_arrays, sample_inputs
from tkd_agent.frontend.network import Inputs, Network
from tkd_agent.measure.libraries import open_library
from tkd_agent.measure.timing import time_in_turn
from tkd_core.errors import InputError, gist
from tkd_core.system.sessions import CPU_PROVIDER, CUDA_PROVIDER, open_session

# Of an output's largest value. Winograd and reordered sums round differently.
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 2e-2
CONVERTED_TOLERANCE = 5e-2  # against float32, with sums in half precision


class Verdict(Struct, frozen=True):
    ms: float
    max_abs_error: Optional[float]  # None if the outputs have other shapes, or NaN in other places
    correct: bool
    outputs: Inputs = {}


class Comparison(Struct, frozen=True):
    onnxruntime_ms: float
    onnxruntime_provider: str
    libraries: List[Verdict]


def run_reference(network: Network, threads: int, seed: int) -> Tuple[Arrays, Callable, List[np.ndarray]]:
    """Inputs, a call that runs ONNX Runtime on them, and its outputs. A NaN proves nothing, so they are avoided."""
    signed, given = sample_inputs(network.inputs, seed), load_arrays(network.samples) if network.samples else {}
    small = {name: np.asarray(abs(np.tanh(x)), x.dtype) if x.dtype.kind == "f" else x for name, x in signed.items()}
    remedy = "check --shape, give real data with --input, or export it with standard operators"
    try:
        session = open_session(network.path, threads)
        for inputs in ({**signed, **given}, {**small, **given}):  # for a logarithm or a root, perhaps
            outputs = session.run(None, inputs)
            if all(np.isfinite(output).all() for output in outputs):
                break
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = gist(error).replace(network.path, network.name)
        raise InputError(f"ONNX Runtime cannot run {network.name} ({cause}); {remedy}") from None
    if all(output.size and not np.isfinite(output).any() for output in outputs):
        raise InputError(
            f"{network.name} gives no finite output to check against; check its weights, or give data with --input"
        )
    return inputs, partial(session.run, None, inputs), outputs


def try_reference(network: Network, seed: int) -> None:
    """A model that cannot be checked at the end is refused at the start."""
    _, again, outputs = run_reference(network, 1, seed)
    if not compare_outputs(again(), outputs)[1]:
        raise InputError(
            f"{network.name} gives other outputs at every run, so no library can be checked; "
            "export it with no Random, Bernoulli or Multinomial operator, and with Dropout switched off"
        )


def is_correct(network: Network, library: str, seed: int) -> bool:
    inputs, _, expected = run_reference(network, 1, seed)
    return compare_outputs(open_library(library)(inputs), expected, network.dtype is not None)[1]


def compare(network: Network, libraries: List[str], threads: int, seed: int, cuda: bool = False) -> Comparison:
    """The expected outputs are always the CPU provider's. With `cuda`, that provider is timed, if it works."""
    (inputs, reference, expected), provider = run_reference(network, threads, seed), CPU_PROVIDER
    if cuda:
        with suppress(Exception):
            on_gpu = partial(open_session(network.path, threads, cuda=True).run, None, inputs)
            on_gpu()
            reference, provider = on_gpu, CUDA_PROVIDER
    calls = {path: partial(open_library(path), inputs) for path in libraries}
    found = {path: call() for path, call in calls.items()}  # first, since a driver may compile at a first launch
    seconds = time_in_turn({**calls, "": reference})
    verdicts = []
    for path, arrays in found.items():
        outputs = {name: (array.dtype.name, array.shape) for name, array in zip(network.outputs, arrays)}
        verdicts.append(
            Verdict(seconds[path] * 1e3, *compare_outputs(arrays, expected, network.dtype is not None), outputs)
        )
    return Comparison(seconds[""] * 1e3, provider, verdicts)


def run_and_time(library: str, names: List[str], arrays: str) -> float:
    """Reads the inputs from the .npz file `arrays`, writes the outputs over them, and returns milliseconds."""
    with np.load(arrays) as stored:
        call = partial(open_library(library), dict(zip(names, stored.values())))
    np.savez(arrays, *call())
    return time_in_turn({library: call}, seconds=2.0)[library] * 1e3


def compare_outputs(
    found: List[np.ndarray], expected: List[np.ndarray], converted: bool = False
) -> Tuple[Optional[float], bool]:
    """The largest error, and whether every output is within the tolerance."""
    if [output.shape for output in found] != [output.shape for output in expected]:
        return None, False
    largest, correct = 0.0, True
    for ours, theirs in zip(found, expected):
        tolerance = HALF_PRECISION_TOLERANCE if theirs.dtype == np.float16 else TOLERANCE
        tolerance = CONVERTED_TOLERANCE if converted else tolerance
        ours, theirs = ours.astype(float), theirs.astype(float)
        finite = np.isfinite(theirs)
        error = float(np.abs(ours[finite] - theirs[finite]).max(initial=0))
        if not math.isfinite(error) or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return None, False
        largest = max(largest, error)
        correct = correct and bool(error <= tolerance * np.abs(theirs[finite]).max(initial=1e-3))
    return largest, correct
