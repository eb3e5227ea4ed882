"""ONNX Runtime sessions, on a stated number of threads."""

from __future__ import annotations

import os
from typing import Any, Optional, Union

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


def runtime_version() -> str:
    """Returns the version of the installed ONNX Runtime."""
    return str(_runtime().__version__)


def write_simplified(model: Union[str, bytes], path: str, external_from: Optional[int] = None) -> None:
    """Writes the model after ONNX Runtime's basic rewrites, which keep to standard operators.

    Weights of at least `external_from` bytes go to a file beside it.
    """
    onnxruntime = _runtime()
    options = _options(threads=1, packs=False)
    options.optimized_model_filepath = path
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if external_from:
        external = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{external}_file_name", f"{os.path.basename(path)}.weights")
        options.add_session_config_entry(f"{external}_min_size_in_bytes", str(external_from))
    # That one puts a reshape after a product, where it would end the fusion.
    onnxruntime.InferenceSession(model, options, providers=[CPU_PROVIDER], disabled_optimizers=["MatMulAddFusion"])


def open_session(
    model: Union[str, bytes], threads: int, *, spin: bool = True, cuda: bool = False, optimised: bool = True
) -> Any:
    """Opens a model from its path or its bytes. Unless it is `optimised`, each of its operators runs as written.

    Without `spin`, idle threads sleep at once, and leave the cores to whatever runs next.
    """
    onnxruntime, options = _runtime(), _options(threads, packs=optimised)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    has_cuda = cuda and CUDA_PROVIDER in onnxruntime.get_available_providers()
    providers = [CUDA_PROVIDER, CPU_PROVIDER] if has_cuda else [CPU_PROVIDER]
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if cuda and CUDA_PROVIDER not in session.get_providers():  # which it only logs
        raise InputError("ONNX Runtime has no working CUDA provider; install onnxruntime-gpu, or unset TKD_PREDICTOR")
    return session


def _options(threads: int, packs: bool) -> Any:
    """A session that `packs` its weights is faster, and holds a copy of them."""
    options = _runtime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.disable_prepacking", str(int(not packs)))
    return options
