"""TKD's commands as functions. Each loads on first use, so that only those that need torch import it."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from tkd_core.errors import InputError, Interrupted, TkdError, install_command

__all__ = [
    "InputError",
    "Interrupted",
    "TkdError",
    "adapt",
    "evaluate",
    "export",
    "report",
    "score",
    "summarize",
    "train",
    "tune",
]

if TYPE_CHECKING:
    from tkd_host.jobs import adapt, tune
    from tkd_host.logs import summarize
    from tkd_host.models import evaluate, export, score
    from tkd_host.reporting import report
    from tkd_host.teaching import train
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in ("report", "summarize"):
            require_torch()
        homes = {"adapt": "jobs", "tune": "jobs", "report": "reporting", "summarize": "logs", "train": "teaching"}
        return getattr(importlib.import_module(f"{__name__}.{homes.get(name, 'models')}"), name)


def require_torch() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise InputError(f"the host needs torch; use `tkd-agent tune`, or run: {install_command('host')}")
