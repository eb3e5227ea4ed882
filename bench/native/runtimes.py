"""Runtimes that take turns on one model, each in a process of its own, so that no thread of one disturbs another."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Dict, List, Mapping, Tuple

import numpy as np

from tkd_agent.frontend.inputs import Arrays, load_arrays
from tkd_agent.hardware.cpu import choose_threads, tvm_environment

Call = Callable[[], np.ndarray]  # gives the first output

_THREADS = choose_threads(None)
_WARMING = 3  # calls at the start of each turn that do not count


def native(library: str, inputs: Arrays) -> Call:
    from tkd_agent.runtime.binding import Library

    network = Library(Path(library))
    return lambda: network(inputs)[0]


def tvm(library: str, inputs: Arrays) -> Call:
    os.environ.update(tvm_environment(_THREADS))
    from tkd_agent.engines.common.executor import load_in_tvm

    network = load_in_tvm(library)
    return lambda: network(inputs)[0]


def onnxruntime(model: str, inputs: Arrays) -> Call:
    from tkd_core.system.sessions import open_session

    session = open_session(model, _THREADS)
    return lambda: session.run(None, inputs)[0]


def openvino(model: str, inputs: Arrays) -> Call:
    from openvino import Core

    core = Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": _THREADS, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


def _serve(runtime: str, source: str, arrays: str) -> None:
    """Each line of standard input asks for a turn of so many seconds, and is answered with its calls' times."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    inputs = load_arrays(arrays)
    expected = inputs.pop("")
    call = {each.__name__: each for each in (native, tvm, onnxruntime, openvino)}[runtime](source, inputs)
    np.testing.assert_allclose(call(), expected, atol=1e-3 * np.abs(expected).max())
    print(file=replies)
    for seconds in sys.stdin:
        ends = [time.perf_counter()]
        while len(ends) < 3 * _WARMING or ends[-1] < ends[0] + float(seconds):
            call()
            ends.append(time.perf_counter())
        print(json.dumps((1e3 * np.diff(ends[_WARMING:])).tolist()), file=replies)


def take_turns(
    entrants: Mapping[str, Tuple[str, Path]], arrays: Path, turns: int, seconds: float
) -> Dict[str, List[List[float]]]:
    """Milliseconds of each call in each turn. An entrant is one of the functions above, and the file that it loads.

    `arrays` has the inputs, and under the name "" the first output, which every entrant must match.
    """
    times: Dict[str, List[List[float]]] = {name: [] for name in entrants}
    with ExitStack() as started:
        pipes = {}
        for name, (runtime, source) in entrants.items():
            command = [sys.executable, __file__, runtime, str(source.resolve()), str(arrays)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            started.enter_context(process)
            assert process.stdin and process.stdout and process.stdout.readline(), f"{name} failed"
            pipes[name] = process.stdin, process.stdout
        for name in list(entrants) * turns:
            time.sleep(0.25)  # the last runtime's threads stop spinning
            requests, replies = pipes[name]
            print(seconds, file=requests)
            times[name].append(json.loads(replies.readline()))
    return times


if __name__ == "__main__":
    _serve(*sys.argv[1:])
