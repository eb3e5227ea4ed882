"""Runtimes that take turns on one model, each in a process of its own, so that no thread of one disturbs another."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import psutil

from tkd_agent.frontend.inputs import Arrays, load_arrays
from tkd_agent.hardware.cpu import choose_threads, tvm_environment

Call = Callable[[], np.ndarray]  # gives the first output

_THREADS = choose_threads(None)
_NARROW_SHARE = 0.2  # of an output's spread, by which one in int8 or bfloat16 may differ on average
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


def openvino(model: str, inputs: Arrays, precision: str = "f32") -> Call:
    from openvino import Core

    core = Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": _THREADS, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


def openvino_bfloat16(model: str, inputs: Arrays) -> Call:
    return openvino(model, inputs, "bf16")


def mnn(model: str, inputs: Arrays) -> Call:
    """Its converter writes beside the model."""
    import onnx

    converted, convert = f"{model}.mnn", "import sys, _tools; _tools.mnnconvert(sys.argv)"
    options = "-f", "ONNX", "--modelFile", model, "--MNNModel", converted
    subprocess.run([sys.executable, "-c", convert, *options], capture_output=True, cwd=Path(model).parent)
    from MNN import expr, nn

    manager = nn.create_runtime_manager(({"backend": 0, "precision": "high", "numThread": _THREADS},))
    outputs = [each.name for each in onnx.load(model).graph.output]
    network = nn.load_module_from_file(converted, list(inputs), outputs, runtime_manager=manager)
    kinds = {"f": (np.float32, expr.float), "i": (np.int32, expr.int)}
    given = [
        expr.const(array.astype(kinds[array.dtype.kind][0]), list(array.shape), expr.NCHW, kinds[array.dtype.kind][1])
        for array in inputs.values()
    ]
    return lambda: [np.array(expr.convert(each, expr.NCHW).read()) for each in network.forward(given)][0]  # noqa: RUF015


def ncnn(model: str, inputs: Arrays) -> Call:
    """It takes one image. Its converter, pnnx, writes beside the model."""
    import ncnn

    (image,), path = inputs.values(), Path(model)
    converter = Path(ncnn.__file__).parents[1] / "pnnx" / "pnnx"
    shape = f"inputshape=[{','.join(map(str, image.shape))}]"
    subprocess.run([converter, path.name, shape, "fp16=0"], capture_output=True, cwd=path.parent)
    network = ncnn.Net()
    options = network.opt
    options.num_threads, options.use_vulkan_compute = _THREADS, False
    options.use_bf16_storage = options.use_fp16_storage = options.use_fp16_packed = options.use_fp16_arithmetic = False
    if network.load_param(str(path.with_suffix(".ncnn.param"))) or network.load_model(
        str(path.with_suffix(".ncnn.bin"))
    ):
        raise RuntimeError("ncnn cannot load the model")
    outputs = sorted(network.output_names())

    def call() -> np.ndarray:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image[0]))
            return [np.array(extractor.extract(name)[1]) for name in outputs][0]  # noqa: RUF015

    return call


PEERS = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "ncnn": "ncnn", "MNN": "mnn"}


class Timed(NamedTuple):
    """What one entrant did."""

    turns: List[List[float]]  # milliseconds of each call
    resident_bytes: int  # of its process at the end, with Python and NumPy

    @property
    def medians(self) -> np.ndarray:
        return np.array(list(map(np.median, self.turns)))


def _serve(runtime: str, source: str, arrays: str, is_narrow: str) -> None:
    """Each line of standard input asks for a turn of so many seconds, and is answered with its calls' times."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    inputs = load_arrays(arrays)
    expected = inputs.pop("")
    runtimes = native, tvm, onnxruntime, openvino, openvino_bfloat16, mnn, ncnn
    call = {each.__name__: each for each in runtimes}[runtime](source, inputs)
    share = 5e-2 if runtime in PEERS.values() else 1e-3  # MNN approximates some functions coarsely
    if is_narrow:  # where one rounding that goes the other way moves some elements far
        np.testing.assert_array_less(np.abs(call().ravel() - expected.ravel()).mean(), _NARROW_SHARE * expected.std())
    else:
        np.testing.assert_allclose(call().ravel(), expected.ravel(), atol=share * np.abs(expected).max())
    print(file=replies)
    for seconds in sys.stdin:
        ends = [time.perf_counter()]
        while len(ends) < 3 * _WARMING or ends[-1] < ends[0] + float(seconds):
            call()
            ends.append(time.perf_counter())
        print(json.dumps((1e3 * np.diff(ends[_WARMING:])).tolist()), file=replies)


def take_turns(
    entrants: Mapping[str, Tuple[str, Path]],
    arrays: Path,
    turns: int,
    seconds: float,
    own_arrays: Optional[Mapping[str, Path]] = None,
    is_narrow: bool = False,
) -> Dict[str, Timed]:
    """An entrant is one of the functions above, and the file that it loads.

    `arrays` has the inputs, and under the name "" the first output. An entrant that does not give it is left out, and
    its errors are in a log beside `arrays`. One that runs another form of the model has `own_arrays`.
    """
    with ExitStack() as started:
        running = {}
        for name, (runtime, source) in entrants.items():
            command = [
                sys.executable,
                __file__,
                runtime,
                str(source.resolve()),
                str((own_arrays or {}).get(name, arrays)),
            ]
            command.append("narrow" if is_narrow else "")
            log = started.enter_context(arrays.with_name(f"{runtime}.log").open("w"))
            process = started.enter_context(
                subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, bufsize=1)
            )
            if process.stdin and process.stdout and process.stdout.readline():
                running[name] = process, process.stdin, process.stdout
                process.send_signal(signal.SIGSTOP)
                started.callback(process.send_signal, signal.SIGCONT)
            else:
                print(f"{name} does not run this model; see {log.name}", file=sys.stderr)
        times: Dict[str, List[List[float]]] = {name: [] for name in running}
        for name in list(running) * turns:
            process, requests, replies = running[name]
            process.send_signal(signal.SIGCONT)
            print(seconds, file=requests)
            times[name].append(json.loads(replies.readline()))
            process.send_signal(signal.SIGSTOP)  # or its threads would spin through the next one's turn
        return {name: Timed(times[name], psutil.Process(running[name][0].pid).memory_info().rss) for name in running}


if __name__ == "__main__":
    _serve(*sys.argv[1:])
