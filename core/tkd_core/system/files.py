"""Reading and writing the user's files, with failures that say what to do."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, List, Optional, Union

from tkd_core.errors import InputError, TkdError

PathLike = Union[str, "os.PathLike[str]"]
Paths = Union[PathLike, Iterable[PathLike]]

ROOM = 32 << 20  # bytes that must be free


def path_list(paths: Paths) -> List[PathLike]:
    """Return one path, or several, as a list."""
    return [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)


def expand_home(path: PathLike) -> Path:
    """Replace a leading `~` by the home folder, and refuse the path if there is none."""
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise InputError(f"there is no home folder for {path}; give a path without ~, or set HOME")
    return Path(expanded)


def unreadable(path: PathLike, error: OSError) -> InputError:
    """Return the error to raise for a file that could not be read."""
    return InputError(f"cannot read {path}: {error.strerror}; check the path")


def unwritable(path: PathLike, error: OSError) -> TkdError:
    """Return the error to raise for a file that could not be written."""
    remedy = "; make room on that disk" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return TkdError(f"cannot write {path}: {error.strerror}{remedy}")


def read_file(path: PathLike, most: Optional[int] = None) -> bytes:
    """Return a file's content. One of over `most` bytes is refused, and unread unless it is a pipe or a device."""
    try:
        with open(path, "rb") as file:
            if most is None:
                return file.read()
            size = os.fstat(file.fileno()).st_size
            if size <= most and len(content := file.read((size or most) + 1)) <= most:
                return content
    except OSError as error:
        raise unreadable(path, error) from None
    raise InputError(f"{path} is over the limit of {round(most / 2**20):,} MB for such a file; check the path")


def make_writable_folder(folder: Path) -> None:
    """Make a folder and its parents if need be, and raise InputError unless a file can be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}; choose a folder that you can write") from None


def check_output_file(path: Path) -> None:
    """Refuse now, not after minutes of work, a file that could not be written."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder; give a file name")
    make_writable_folder(path.parent)


def refuse_overwriting(output: PathLike, inputs: Iterable[Optional[PathLike]]) -> None:
    """Raise InputError if the output is one of the inputs, under any name."""
    if os.path.realpath(output) in [os.path.realpath(path) for path in inputs if path]:
        raise InputError(f"writing {output} would overwrite an input; give another name")


def write_file(path: Path, content: bytes, *, durable: bool = False, mode: int = 0o666) -> None:
    """Replace the file whole or not at all. A `durable` one outlasts a power cut."""
    write_pieces(path, [content], durable=durable, mode=mode)


def write_pieces(path: Path, pieces: Iterable[bytes], *, durable: bool = False, mode: int = 0o666) -> None:
    """Do as `write_file` does, with content that need never be in memory whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
        if durable:
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def lack_of_room(folder: Path, whose: str) -> Optional[str]:
    """Return why work should stop, if the folder's disk is nearly full. `whose` is "host" or "agent".

    On a full disk, compilers and SQLite fail in ways that name no cause.
    """
    try:
        free = shutil.disk_usage(folder).free
    except OSError:  # a folder that is gone is another fault
        return None
    return None if free >= ROOM else f"the {whose}'s disk is full: {folder} has {free >> 20} MB left; make room there"


@contextmanager
def sole_use(path: Path, seconds: float, remedy: str) -> Iterator[None]:
    """Hold the lock file at `path`, which stands for its folder, or raise InputError with the remedy.

    It waits for up to `seconds`, since the last holder may be ending.
    """
    end = time.monotonic() + seconds
    try:
        file = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose a folder that you can write") from None
    with file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > end:
                raise InputError(f"another process is using {path.parent}; {remedy}")
            time.sleep(0.05)
        yield
