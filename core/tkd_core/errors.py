"""The three ways in which a command ends early. Each message is one line for the user."""

from __future__ import annotations

import shlex
import sys


class TkdError(Exception):
    """The work has failed. The other errors are kinds of this one."""

    exit_code = 1


class InputError(TkdError):
    """The input is bad. The message names the cause and the remedy."""

    exit_code = 2


class Interrupted(TkdError):
    """The user stopped the work."""

    exit_code = 130

    def __init__(self, message: str = "interrupted; the measurements are kept, and the same command resumes") -> None:
        super().__init__(message)


def error_for(exit_code: int, message: str) -> TkdError:
    """Rebuild an error that was raised in another process."""
    kinds = {kind.exit_code: kind for kind in (InputError, Interrupted)}
    return kinds.get(exit_code, TkdError)(message)


def gist(error: BaseException) -> str:
    """Return the telling line of a library's error. TVM's follows a long trace, and a linker's precedes its command."""
    lines = [line.strip() for line in str(error).splitlines()]
    lines = [line for line in lines if line and not line.startswith(("Command line:", "collect2:"))]
    return (lines[-1] if lines else type(error).__name__)[:400]


def install_command(extra: str) -> str:
    """Return the command that adds an extra to the installed TKD, be that from a folder, a wheel or a git URL."""
    return f"{shlex.quote(sys.executable)} -m pip install 'tkd[{extra}]'"


def check_version(what: str, found: int, known: int) -> None:
    """Raise InputError for a file whose format is newer than this TKD reads."""
    if found > known:
        raise InputError(f"{what} has format version {found}, and this TKD reads up to {known}; upgrade TKD")
