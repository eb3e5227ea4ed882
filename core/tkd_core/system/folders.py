"""Folders that may be deleted while they are in use, and temporary ones that a kill does not leave for ever."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Optional

from tkd_core.errors import InputError

_PREFIX, _LOCK = "tkd-scratch-", "in-use"


class Watch:
    """A watch notices that a file or a folder was deleted or moved away, even if another has taken its name since."""

    def __init__(self, path: Path) -> None:
        self._path = os.path.abspath(path)
        self._held = os.open(path, os.O_PATH)  # so that no new file gets its number

    def close(self) -> None:
        """End the watch."""
        os.close(self._held)

    @property
    def is_gone(self) -> bool:
        """The path no longer leads to what it did when the watch began."""
        try:
            return not os.path.samestat(os.fstat(self._held), os.stat(self._path))
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:  # which proves nothing, and whoever uses the path will name it
            return False


@contextmanager
def scratch_folder(parent: Optional[str] = None) -> Iterator[Path]:
    """Yield a temporary folder that only this user can enter, after deleting those that killed processes left."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise InputError(f"cannot make a temporary folder: {error.strerror}; set TMPDIR to a writable one") from None
    try:
        with open(folder / f"{_LOCK}.new", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, folder / _LOCK)  # only now, or another process could take it for abandoned
            for other in folder.parent.glob(f"{_PREFIX}*"):
                _remove_if_abandoned(other)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        if folder.lstat().st_uid == os.geteuid():
            with open(folder / _LOCK, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
