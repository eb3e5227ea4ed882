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

_HOMES = {
    "adapt": "commands.jobs",
    "evaluate": "commands.models",
    "export": "commands.models",
    "report": "commands.reporting",
    "score": "commands.models",
    "summarize": "data.logs",
    "train": "commands.teaching",
    "tune": "commands.jobs",
}

if TYPE_CHECKING:
    from tkd_host.commands.jobs import adapt, tune
    from tkd_host.commands.models import evaluate, export, score
    from tkd_host.commands.reporting import report
    from tkd_host.commands.teaching import train
    from tkd_host.data.logs import summarize
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in ("report", "summarize"):
            require_torch()
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def require_torch() -> None:
    """Raise InputError, with the command that installs them, if torch or safetensors is missing."""
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise InputError(f"the host needs torch; use `tkd-agent tune`, or run: {install_command('host')}")
