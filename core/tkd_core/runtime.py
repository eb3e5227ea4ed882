"""ONNX Runtime sessions, on a stated number of threads."""

from __future__ import annotations

from typing import Any, Union

from tkd_core.errors import InputError

PROVIDER = "CPUExecutionProvider"


def open_session(model: Union[str, bytes], threads: int, *, spin: bool = True) -> Any:
    """Without `spin`, idle threads sleep at once, and leave the cores to whatever runs next."""
    try:
        import onnxruntime
    except ImportError:
        raise InputError("ONNX Runtime is not installed; in TKD's folder, run: pip install '.[cpu]'") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    return onnxruntime.InferenceSession(model, options, providers=[PROVIDER], enable_fallback=False)
