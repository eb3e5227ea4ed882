"""`tkd-agent` with a STAND-IN for the CUDA compiler and for running on a GPU. It takes the same arguments.

The compiler gives each kernel to TVM's verifier, notes the verdict in the file that STAND_IN_LOG names, and makes no
code. Latencies are made up, and a library's outputs are ONNX Runtime's: a run says nothing of speed or of numbers.
"""

from __future__ import annotations

import os
import sys
import time
import zlib
from pathlib import Path
from typing import Any, Dict, List

import numpy as np

from tkd_agent import cli
from tkd_agent.engines import Kernel, LoadedNetwork
from tkd_agent.workers import serve, worker
from tkd_core.runtime import open_session

# From NVIDIA's table for compute capability 6.2, and Ansor's own two. On purpose, the agent's are not used.
SM_62 = {
    "max_threads_per_block": 1024,
    "max_thread_z": 64,
    "max_shared_memory_per_block": 48 << 10,
    "max_vthread": 8,
    "max_vector_bytes": 16,
}
_WORKER = "--worker"


def verifies(module: Any) -> bool:
    import tvm

    return all(tvm.tir.analysis.verify_gpu_code(function, SM_62) for function in module.functions.values())


def compile_kernels(module: Any, target: Any) -> Any:
    import tvm

    with open(os.environ["STAND_IN_LOG"], "a") as log:
        print(target.arch, "valid" if verifies(module) else "refused", file=log)
    return tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "stand_in")


def _time(_: object, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
    return [[1e-3 * (1 + zlib.crc32(Path(kernel.path).read_bytes()) / 2**32)] * 3 for kernel in kernels]


def _load(_: object, path: str) -> LoadedNetwork:
    import tvm

    assert tvm.runtime.load_module(path)["default"]
    session = open_session(path[: path.rindex(".onnx.")] + ".onnx", 1)
    outputs: List[np.ndarray] = []

    def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
        outputs[:] = outputs or session.run(None, inputs)
        time.sleep(0.05 if "untuned" in Path(path).name else 0.01)  # so that the tuned library is shipped
        return outputs

    return run


def install() -> None:
    import tvm

    from tkd_agent.engines.ansor.engine import AnsorEngine

    tvm.register_func("target.build.cuda", compile_kernels, override=True)
    AnsorEngine.time_kernels, AnsorEngine.load = _time, _load  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    if sys.argv[1] == _WORKER:
        install()
        serve.main()
    worker.SERVE = [str(Path(__file__).resolve()), _WORKER]
    sys.exit(cli.main())
