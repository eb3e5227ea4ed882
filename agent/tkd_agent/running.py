"""Runs a tuned library, on the threads that it was tuned for."""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from typing import Callable, List, Mapping, Optional, Tuple

import numpy as np

from tkd_agent.arrays import Arrays, fit, parse_array, sample_inputs
from tkd_agent.comparison import run_and_time
from tkd_agent.engines import Engine, load_engine
from tkd_agent.engines.installed import installed_engine
from tkd_agent.machine import choose_threads, thread_environment
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_core import lock
from tkd_core.errors import InputError, gist
from tkd_core.files import PathLike, check_output_file, read_file, refuse_overwriting, write_file
from tkd_core.jobs import TuneResult
from tkd_core.limits import NETWORK_BYTES
from tkd_core.results import LIBRARY, RECORDS, RESULT, read_result

_log = logging.getLogger(__name__)


def run_library(
    folder: Path, files: Mapping[str, PathLike], seed: int = 0, save: Optional[Path] = None
) -> Tuple[float, List[np.ndarray]]:
    """The latency in milliseconds, and the outputs. An input with no file gets seeded data."""
    result = read_result(folder)
    _require_engine(folder, result)
    given = {name: parse_array(name, read_file(path, NETWORK_BYTES)) for name, path in files.items()}
    inputs = {**_seeded(folder, result, seed), **fit(given, result.inputs)}
    if save:
        refuse_overwriting(save, [*files.values(), *(folder / name for name in (LIBRARY, RECORDS, RESULT))])
        check_output_file(save)
    with tempfile.TemporaryDirectory() as scratch:
        arrays = Path(scratch, "arrays.npz")
        np.savez(arrays, *inputs.values())
        environment = thread_environment(_threads(result))
        with closing(Worker(environment, Path(scratch, "log"), threading.Event())) as worker, lock.timing():
            try:
                ms = worker.call(run_and_time, _library(folder), list(inputs), str(arrays), timeout=3600)
            except CallFailed as failure:
                raise _refusal(worker, folder, result, failure) from None
        if save:
            write_file(save, arrays.read_bytes())
        with np.load(arrays) as outputs:
            return ms, list(outputs.values())


def load_library(folder: PathLike) -> Callable[[Mapping[str, np.ndarray]], List[np.ndarray]]:
    """A function from the model's inputs, by name, to its outputs. It runs in this process."""
    folder = Path(folder)
    result = read_result(folder)
    _require_engine(folder, result)
    for name, value in thread_environment(_threads(result)).items():
        os.environ.setdefault(name, value)
    engine = load_engine()
    if engine.describe_device("cpu", result.threads).target != result.target:
        run_library(folder, {})  # an instruction that this processor lacks would kill the caller
    try:
        network = engine.load(_library(folder))
    except Exception as error:  # TVM's
        raise InputError(f"cannot load {folder / LIBRARY} ({gist(error)}); copy it again") from None

    def run(inputs: Mapping[str, np.ndarray]) -> List[np.ndarray]:
        if not isinstance(inputs, Mapping):
            raise InputError(f"the inputs have no names; give a dict with the keys {list(result.inputs)}")
        fitted = fit({name: np.asarray(value) for name, value in inputs.items()}, result.inputs)
        if missing := result.inputs.keys() - fitted.keys():
            raise InputError(f"input {min(missing)!r} has no data; give every input of the model")
        return network(fitted)

    return run


def _require_engine(folder: Path, result: TuneResult) -> None:
    if result.engine != (engine := installed_engine()):
        raise InputError(
            f"{folder / LIBRARY} is the {result.engine!r} engine's, and this Python has the TVM of {engine!r}; "
            "run it where it was tuned, or tune the model again here"
        )


def _library(folder: Path) -> str:
    if not os.path.isfile(folder / LIBRARY):
        raise InputError(f"{folder} has no {LIBRARY}; copy the whole folder that `tkd tune` wrote")
    return str((folder / LIBRARY).resolve())


def _seeded(folder: Path, result: TuneResult, seed: int) -> Arrays:
    try:
        return sample_inputs(result.inputs, seed)
    except (MemoryError, OverflowError, SyntaxError, TypeError, ValueError):
        raise InputError(f"{folder / RESULT} describes no inputs that this machine can make; tune again") from None


def _threads(result: TuneResult) -> int:
    cores = choose_threads(None)
    if result.threads > cores:
        _log.warning("note: the library was tuned for %d threads, and runs on the %d here", result.threads, cores)
    return max(min(result.threads, cores), 1)


def _refusal(worker: Worker, folder: Path, result: TuneResult, failure: CallFailed) -> InputError:
    """Only a failure proves a mismatch: most libraries use far less than their processor has."""
    here = worker.call(Engine.describe_device, "cpu", max(result.threads, 1), timeout=60)
    if here.target == result.target:
        return InputError(f"cannot run {folder / LIBRARY} ({failure.cause}); copy it again, or tune the model again")
    return InputError(
        f"{folder / LIBRARY} was built for another machine, {result.target!r}, and this {here.name} cannot run it "
        f"({failure.cause}); tune the model again here"
    )
