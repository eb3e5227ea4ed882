"""Runs a tuned library, on the threads that it was tuned for."""

from __future__ import annotations

import io
import tempfile
import threading
from pathlib import Path
from typing import Dict, List, Mapping, Optional, Tuple

import msgspec
import numpy as np

from tkd_agent.comparison import run_and_time
from tkd_agent.machine import choose_threads, thread_environment
from tkd_agent.network import Inputs, sample_inputs
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_core import lock
from tkd_core.errors import InputError, check_version, gist
from tkd_core.files import check_output_file, read_file, refuse_overwriting, write_file
from tkd_core.jobs import RESULT_VERSION, TuneResult
from tkd_core.workspace import LIBRARY, RECORDS, RESULT


def run_library(
    folder: Path, files: Mapping[str, Path], seed: int = 0, save: Optional[Path] = None
) -> Tuple[float, List[np.ndarray]]:
    """The latency in milliseconds, and the outputs. An input with no file gets seeded data."""
    result = _read_result(folder / RESULT)
    inputs = {**sample_inputs(result.inputs, seed), **_read_inputs(files, result.inputs)}
    if save:
        refuse_overwriting(save, [*files.values(), *(folder / name for name in (LIBRARY, RECORDS, RESULT))])
        check_output_file(save)
    with tempfile.TemporaryDirectory() as scratch:
        arrays, library = Path(scratch, "arrays.npz"), str((folder / LIBRARY).resolve())
        np.savez(arrays, *inputs.values())
        worker = Worker(thread_environment(choose_threads(result.threads)), Path(scratch, "log"), threading.Event())
        try:
            with lock.timing():
                ms = worker.call(run_and_time, library, list(inputs), str(arrays), timeout=3600)
        except CallFailed as failure:
            raise InputError(f"cannot run {library} ({failure.cause}); tune the model again, on this machine") from None
        finally:
            worker.close()
        if save:
            write_file(save, arrays.read_bytes())
        with np.load(arrays) as outputs:
            return ms, list(outputs.values())


def _read_result(path: Path) -> TuneResult:
    try:
        fields = msgspec.json.decode(read_file(path), type=dict)
        check_version(str(path), int(fields["version"]), RESULT_VERSION)
        result = msgspec.convert(fields, TuneResult)
        for dtype, shape in result.inputs.values():
            np.empty(shape, dtype)
    except (KeyError, MemoryError, TypeError, ValueError, msgspec.DecodeError):
        raise InputError(f"{path} is not a tuning result; give a folder that `tkd tune` wrote") from None
    return result


def _read_inputs(files: Mapping[str, Path], expected: Inputs) -> Dict[str, np.ndarray]:
    arrays = {}
    for name, path in files.items():
        if name not in expected:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(expected)}")
        content, (dtype, shape) = read_file(path), expected[name]
        try:
            array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        except Exception as error:  # a damaged header raises whatever Python's tokenizer does
            raise InputError(f"{path} is not an array ({gist(error)}); write it with numpy.save") from None
        if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise InputError(f"{path} holds {array.dtype} {array.shape}; input {name!r} takes {dtype} {shape}")
        arrays[name] = array.astype(dtype, order="C")
    return arrays
