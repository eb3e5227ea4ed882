"""Finds the GPU that a library would run on, through the runtime itself."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import CUDA, Platform
from tkd_agent.runtime import nvrtc
from tkd_agent.runtime.binding import Limits, LoadedTrial, RuntimeFailure
from tkd_core.errors import InputError


def find_gpu(backend: str, folder: str) -> Limits:
    """Raises InputError, with what to install, if there is no such device or no compiler for it."""
    path = str(Path(folder, f"{backend}.so"))
    link_empty(backend, path)
    limits = ask_gpu(backend, path)
    if backend == CUDA:
        nvrtc.version(limits.architecture)
    return limits


def link_empty(backend: str, path: str) -> None:
    """Links a library with no kernel, which can describe its device."""
    write_trial(None, [], Platform(backend), Path(path))


def ask_gpu(backend: str, path: str) -> Limits:
    """Loads such a library, which needs no compiler."""
    try:
        with closing(LoadedTrial(Path(path))) as empty:
            return empty.limits()
    except RuntimeFailure as failure:
        raise InputError(f"cannot use --target {backend}: {failure}") from None
