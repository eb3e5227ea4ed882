"""Runs a tuned library, on the threads that it was tuned for."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Callable, Iterator, List, Mapping, Optional, Tuple

import numpy as np

from tkd_agent.engines.installed import installed_engine
from tkd_agent.engines.protocol import Compiler, load_compiler
from tkd_agent.frontend.inputs import Arrays, fit, sample_inputs, save_arrays
from tkd_agent.hardware.cpu import choose_threads, tvm_environment
from tkd_agent.measure.in_network import described_kernels, profile_libraries
from tkd_agent.measure.libraries import native_name, open_library
from tkd_agent.measure.worker import CallFailed, Worker
from tkd_agent.runtime.binding import WRONG_PROCESSOR, Library, RuntimeFailure
from tkd_agent.verify.compare import run_and_time
from tkd_core.errors import InputError, TkdError, gist
from tkd_core.hardware.device import kind_of
from tkd_core.jobs.graphs import parse_array
from tkd_core.jobs.profile import NetworkProfile
from tkd_core.jobs.results import LIBRARY, RECORDS, RESULT, Shipped, read_shipped
from tkd_core.system import lock
from tkd_core.system.files import PathLike, check_output_file, read_file, refuse_overwriting, unreadable, write_file
from tkd_core.system.folders import scratch_folder
from tkd_core.system.limits import NETWORK_BYTES

_LIMIT_SECONDS, _PROFILE_SECONDS = 3600, 3.0

_log = logging.getLogger(__name__)


def run_library(
    folder: Path, files: Mapping[str, PathLike], seed: int = 0, save: Optional[Path] = None
) -> Tuple[float, List[np.ndarray]]:
    """Runs a library, and returns its milliseconds and its outputs. An input with no file gets seeded data."""
    result, library, inputs = _prepare(folder, files, seed)
    if save:
        refuse_overwriting(save, [*files.values(), library, *(folder / name for name in (LIBRARY, RECORDS, RESULT))])
        check_output_file(save)
    with _timing_worker(library, result) as (worker, arrays):
        np.savez(arrays, *inputs.values())
        ms = worker.call(run_and_time, str(library.resolve()), list(inputs), str(arrays), timeout=_LIMIT_SECONDS)
        if save:
            write_file(save, arrays.read_bytes())
        with np.load(arrays) as outputs:
            return ms, list(outputs.values())


def profile_kernels(folder: Path, files: Mapping[str, PathLike], seed: int = 0) -> NetworkProfile:
    """Times each kernel of a library inside its network. An input with no file gets seeded data."""
    result, library, inputs = _prepare(folder, files, seed)
    if described_kernels(library) is None:
        if not native_name(library) and result.library:
            raise InputError(f"{library} runs only in TVM, so it has no profile; export the part with fixed sizes")
        raise InputError(f"{library} does not describe its kernels; run its `tkd tune` command again, with --trials 0")
    with _timing_worker(library, result) as (worker, arrays):
        save_arrays(arrays, inputs)
        facts = [str(library.resolve())], str(arrays), _PROFILE_SECONDS
        return worker.call(profile_libraries, *facts, timeout=_LIMIT_SECONDS)[0]


def _prepare(folder: Path, files: Mapping[str, PathLike], seed: int) -> Tuple[Shipped, Path, Arrays]:
    result = read_shipped(folder)
    library = _sound_library(folder, result)
    given = {name: parse_array(name, read_file(path, NETWORK_BYTES)) for name, path in files.items()}
    return result, library, {**_seeded(folder, result, seed), **fit(given, result.inputs)}


@contextmanager
def _timing_worker(library: Path, result: Shipped) -> Iterator[Tuple[Worker, Path]]:
    """Gives a worker that has the machine to itself, and a path for its arrays. A crash there spares this process."""
    environment = tvm_environment(_threads(result))
    if name := native_name(library):
        _open_native(library, name, result).close()  # it says why, if it cannot run here
    with scratch_folder() as scratch, closing(Worker(environment, scratch / "log", threading.Event())) as worker:
        try:
            with lock.timing():
                yield worker, scratch / "arrays.npz"
        except CallFailed as failure:
            raise _refusal(worker, library, result, failure) from None


def load_library(folder: PathLike) -> Callable[[Mapping[str, np.ndarray]], List[np.ndarray]]:
    """A function from the model's inputs, by name, to its outputs. It runs in this process."""
    folder = Path(folder)
    result = read_shipped(folder)
    library, threads = _sound_library(folder, result), _threads(result)
    name = native_name(library)
    network = _open_native(library, name, result) if name else _open_in_tvm(library, result, threads)

    def converted(inputs: Mapping[str, np.ndarray]) -> Arrays:
        if not isinstance(inputs, Mapping):
            raise InputError(f"the inputs have no names; give a dict with the keys {list(result.inputs)}")
        fitted = fit({name: np.asarray(value) for name, value in inputs.items()}, result.inputs)
        if missing := result.inputs.keys() - fitted.keys():
            raise InputError(f"input {min(missing)!r} has no data; give every input of the model")
        return fitted

    def run(inputs: Mapping[str, np.ndarray]) -> List[np.ndarray]:
        try:
            if isinstance(network, Library) and network.takes(inputs):
                return network.run(inputs)
            return network(converted(inputs))
        except RuntimeFailure as failure:
            raise TkdError(f"{library} failed as it ran: {failure}") from None

    return run


def _sound_library(folder: Path, result: Shipped) -> Path:
    """Loading a damaged library could kill the process, or give wrong numbers."""
    path = folder / Path(result.library or LIBRARY).name
    if path.name == LIBRARY and not native_name(path) and result.engine != (engine := installed_engine()):
        raise InputError(
            f"{path} is the {result.engine!r} engine's, and this Python has the TVM of {engine!r}; "
            "run it where it was tuned, or tune the model again here"
        )
    if not os.path.isfile(path):
        if result.library_sha256 is None or not os.path.isfile(folder / LIBRARY):
            raise InputError(f"{folder} has no {path.name}; copy the whole folder that `tkd tune` wrote")
        path = folder / LIBRARY  # the same bytes, and all that a script for TVM may have copied
    if result.library_sha256 and result.library_sha256 != _digest(path):
        raise InputError(f"{path} is damaged, or is not the library that {RESULT} describes; copy both again")
    return path


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while part := file.read(1 << 20):
                digest.update(part)
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()


def _open_native(library: Path, name: str, result: Shipped) -> Library:
    threads = os.environ.get("TVM_NUM_THREADS", "")
    try:
        return Library(library, name, int(threads) if re.fullmatch("[0-9]{1,4}", threads) else 0)
    except (OSError, RuntimeFailure) as failure:
        if isinstance(failure, RuntimeFailure) and failure.status != WRONG_PROCESSOR:
            raise InputError(f"cannot run {library}: {failure}") from None
        raise InputError(
            f"{library} was built for another machine, {result.target!r} ({failure}); tune the model again here"
        ) from None


def _open_in_tvm(library: Path, result: Shipped, threads: int) -> Callable[[Arrays], List[np.ndarray]]:
    for name, value in tvm_environment(threads).items():
        os.environ.setdefault(name, value)
    if load_compiler().describe_device("cpu", result.threads).target != result.target:
        run_library(library.parent, {})  # an instruction that this processor lacks would kill the caller
    try:
        return open_library(library.resolve())
    except Exception as error:  # TVM's
        raise InputError(f"cannot load {library} ({gist(error)}); copy it again") from None


def _seeded(folder: Path, result: Shipped, seed: int) -> Arrays:
    try:
        return sample_inputs(result.inputs, seed)
    except (MemoryError, OverflowError, SyntaxError, TypeError, ValueError):
        raise InputError(f"{folder / RESULT} describes no inputs that this machine can make; tune again") from None


def _threads(result: Shipped) -> int:
    cores = choose_threads(None)
    if result.threads > cores and kind_of(result.target) == "cpu":
        _log.warning("note: the library was tuned for %d threads, and runs on the %d here", result.threads, cores)
    return max(min(result.threads, cores), 1)


def _refusal(worker: Worker, library: Path, result: Shipped, failure: CallFailed) -> InputError:
    """Of a library for TVM, only a failure proves a mismatch: most use far less than their processor has."""
    if native_name(library):
        return InputError(f"cannot run {library} ({failure}); check the inputs' values, or tune the model again")
    if kind_of(result.target) == "gpu":
        return InputError(f"cannot run {library} ({failure}); it needs a GPU, and a TVM that was built with CUDA")
    here = worker.call(Compiler.describe_device, "cpu", max(result.threads, 1), timeout=60)
    if here.target == result.target:
        return InputError(f"cannot run {library} ({failure}); copy it again, or tune the model again")
    return InputError(
        f"{library} was built for another machine, {result.target!r}, and this {here.name} cannot run it "
        f"({failure}); tune the model again here"
    )
