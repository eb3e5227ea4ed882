"""Reading and writing the user's files, with failures that say what to do."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Iterable, List, Optional, Union

from tkd_core.errors import InputError, TkdError

PathLike = Union[str, "os.PathLike[str]"]
Paths = Union[PathLike, Iterable[PathLike]]


def path_list(paths: Paths) -> List[PathLike]:
    return [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)


def read_file(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}; choose a folder that you can write") from None


def check_output_file(path: Path) -> None:
    """Refuse now, not after minutes of work, a file that could not be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    make_writable_folder(path.parent)


def refuse_overwriting(output: PathLike, inputs: Iterable[Optional[PathLike]]) -> None:
    if os.path.realpath(output) in [os.path.realpath(path) for path in inputs if path]:
        raise InputError(f"writing {output} would overwrite an input; give another name")


def write_file(path: Path, content: bytes) -> None:
    """Replace the file whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise TkdError(f"cannot write {path}: {error.strerror}") from None
