"""Times a packed network in PyTorch, ONNX Runtime and TensorRT, each in its fastest form at the same precision.

Their weights are random, which changes no time. Like TKD's, each time has the copies from and to the host in it.
"""

from __future__ import annotations

import importlib
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List

import numpy as np

from packed import HERE, Stored, arrays, median_ms

WEIGHTS = "weights.bin"  # beside a packed ONNX file, whose large tensors all begin at its start


def _inputs(network: Stored) -> Dict[str, np.ndarray]:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or NVIDIA's libraries round float32 to ten bits on later GPUs
    return {name: arrays()[stored] for name, stored in network["given"].items()}


@contextmanager
def _model_file(network: Stored, dtype: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        weights = np.random.RandomState(0).normal(0, 0.02, [network["largest_weight"]])
        weights.astype(dtype).tofile(Path(folder, WEIGHTS))
        yield str(shutil.copy(HERE / "models" / f"{network['name']}.{dtype}.onnx", folder))


def _fastest(forms: List[Callable[[], float]]) -> float:
    """The first form must work. A later one may need more than this installation has."""
    times = [forms[0]()]
    for form in forms[1:]:
        with suppress(Exception):
            times.append(form())
    return min(times)


def time_onnxruntime(network: Stored, provider: str = "CUDAExecutionProvider") -> float:
    inputs, runtime = _inputs(network), importlib.import_module("onnxruntime")

    def session_with(path: str, **options: str) -> Any:
        session = runtime.InferenceSession(path, providers=[(provider, options)])
        if provider not in session.get_providers():
            raise RuntimeError(f"no {provider}")
        return session

    def plain(path: str, **options: str) -> float:
        session = session_with(path, **options)
        return median_ms(lambda: session.run(None, inputs))

    def as_graph(path: str, **options: str) -> float:
        session, on_gpu = session_with(path, enable_cuda_graph="1", **options), runtime.OrtValue.ortvalue_from_numpy
        binding, given = session.io_binding(), {name: on_gpu(array, "cuda") for name, array in inputs.items()}
        results = {
            name: on_gpu(arrays()[each[0]], "cuda") for (name, _), each in zip(network["outputs"], network["expected"])
        }
        for bind, values in ((binding.bind_ortvalue_input, given), (binding.bind_ortvalue_output, results)):
            for name, value in values.items():
                bind(name, value)

        def call() -> Any:
            for name, array in inputs.items():
                given[name].update_inplace(array)
            session.run_with_iobinding(binding)
            return [result.numpy() for result in results.values()]

        return median_ms(call)

    with _model_file(network, network["dtype"]) as path:
        return _fastest([lambda: plain(path), lambda: as_graph(path), lambda: as_graph(path, prefer_nhwc="1")])


def time_tensorrt(network: Stored) -> float:
    _inputs(network)
    trtexec = shutil.which("trtexec", path=os.pathsep.join([*os.get_exec_path(), "/usr/src/tensorrt/bin"]))
    if trtexec is None:
        raise RuntimeError("no trtexec")
    usage = subprocess.run([trtexec, "--help"], capture_output=True, text=True).stdout
    options = [option for option in ("--noTF32", "--useCudaGraph") if option in usage]
    options += [] if "--memPoolSize" in usage else ["--workspace=1024"]
    options += ["--fp16"] if network["dtype"] == "float16" else []
    with _model_file(network, "float32") as path:
        said = subprocess.run([trtexec, f"--onnx={path}", *options], capture_output=True, text=True).stdout
    median = re.search(r"\] Latency: .*?median = ([0-9.]+) ms", said)
    if median is None:
        raise RuntimeError("trtexec gave no latency")
    return float(median[1])


def time_pytorch(network: Stored, device: str = "cuda") -> float:
    inputs = _inputs(network)
    torch, networks = map(importlib.import_module, ("torch", "in_torch"))
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("no CUDA in PyTorch")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.backends.cuda.matmul.allow_tf32 = False

    def form(layout: Any, as_graph: bool) -> float:
        model = networks.build(network, device, getattr(torch, network["dtype"]), layout)
        hosted = [torch.from_numpy(array) for array in inputs.values()]
        given = [each.to(device) for each in hosted]
        results = [model(*given) for _ in range(3)]
        if as_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = [model(*given)]

        def call() -> Any:
            for there, here in zip(given, hosted):
                there.copy_(here, non_blocking=True)
            if not as_graph:
                return model(*given).cpu()
            graph.replay()
            return results[0].cpu()

        return median_ms(call)

    layouts = torch.contiguous_format, torch.channels_last
    return _fastest([partial(form, layout, as_graph) for as_graph in (False, True) for layout in layouts])


RIVALS = {"PyTorch": time_pytorch, "ONNX Runtime": time_onnxruntime, "TensorRT": time_tensorrt}
