"""The machine-wide lock that keeps timings clean: exclusive while timing, shared during any other heavy work."""

from __future__ import annotations

import fcntl
import os
import stat
import threading
from contextlib import ExitStack, contextmanager, suppress
from typing import ContextManager, Iterator, Optional

from tkd_core.errors import InputError, Interrupted

# Not under TMPDIR: every user's processes must find the same file.
_DEFAULT_PATH = "/tmp/tkd-machine.lock"
_MODE = 0o644


def timing(stop: Optional[threading.Event] = None) -> ContextManager[None]:
    """Hold the lock alone for the length of a block. Setting `stop` ends the wait for it with Interrupted."""
    return _in_turn(fcntl.LOCK_EX, stop or threading.Event())


def working(stop: Optional[threading.Event] = None) -> ContextManager[None]:
    """Share the lock with other work for the length of a block. Setting `stop` ends the wait with Interrupted."""
    return _in_turn(fcntl.LOCK_SH, stop or threading.Event())


def is_taken() -> bool:
    """Return whether a timing would have to wait."""
    impatient = threading.Event()
    impatient.set()
    try:
        with timing(impatient):
            return False
    except Interrupted:
        return True


@contextmanager
def _in_turn(mode: int, stop: threading.Event) -> Iterator[None]:
    """Whoever waits holds a second lock, so that a stream of short work cannot keep a timing out for ever."""
    path = os.environ.get("TKD_LOCK", _DEFAULT_PATH)
    with ExitStack() as held:
        with _locked(path + ".queue", mode, stop):
            held.enter_context(_locked(path, mode, stop))
        yield


@contextmanager
def _locked(path: str, mode: int, stop: threading.Event) -> Iterator[None]:
    file = _open(path)
    try:
        while not _try_lock(file, mode):
            if stop.wait(0.02):
                raise Interrupted
        yield
    finally:
        os.close(file)


def _open(path: str) -> int:
    """Reading is all that another user needs, so the file is made readable whatever the umask."""
    try:
        # In /tmp, Linux refuses O_CREAT on a file that another user owns.
        file = os.open(path, os.O_RDONLY if os.path.exists(path) else os.O_RDONLY | os.O_CREAT, _MODE)
    except OSError as error:
        remedy = "set TKD_LOCK to another file"
        if isinstance(error, PermissionError) and os.path.exists(path):
            remedy = f"have its owner run `chmod a+r {path}`, or {remedy}"
        raise InputError(f"cannot open the lock {path}: {error.strerror}; {remedy}") from None
    with suppress(OSError):  # only its owner may change it
        status = os.fstat(file)
        # Anyone can put a link at this path, and what that leads to must not be made readable.
        is_plain = os.path.samestat(status, os.lstat(path)) and stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if is_plain and not status.st_size and status.st_mode & _MODE != _MODE:
            os.fchmod(file, stat.S_IMODE(status.st_mode) | _MODE)
    return file


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
