"""ONNX Runtime sessions, on a stated number of threads."""

from __future__ import annotations

from typing import Any, Union

from tkd_core.errors import InputError, install_command
from tkd_core.system.offline_cores import require_sound_runtime

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def _runtime() -> Any:
    require_sound_runtime()
    try:
        import onnxruntime
    except ImportError:
        raise InputError(f"ONNX Runtime is not installed; run: {install_command('cpu')}") from None
    return onnxruntime


def write_simplified(model: bytes, path: str) -> None:
    """After ONNX Runtime's basic rewrites, which keep to standard operators."""
    onnxruntime = _runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.optimized_model_filepath = 1, 4, path
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # That one puts a reshape after a product, where it would end the fusion.
    onnxruntime.InferenceSession(model, options, providers=[CPU_PROVIDER], disabled_optimizers=["MatMulAddFusion"])


def open_session(model: Union[str, bytes], threads: int, *, spin: bool = True, cuda: bool = False) -> Any:
    """Without `spin`, idle threads sleep at once, and leave the cores to whatever runs next."""
    onnxruntime = _runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    providers = [CUDA_PROVIDER] * (cuda and CUDA_PROVIDER in onnxruntime.get_available_providers()) + [CPU_PROVIDER]
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if cuda and CUDA_PROVIDER not in session.get_providers():  # which it only logs
        raise InputError("ONNX Runtime has no working CUDA provider; install onnxruntime-gpu, or unset TKD_PREDICTOR")
    return session
