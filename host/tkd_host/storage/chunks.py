"""Models, libraries and bundles, kept as the chunks in which they travel, each named by its hash."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterable, List, Set

from tkd_core.errors import TkdError
from tkd_core.protocol import frames
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.messages import File
from tkd_core.system.files import make_writable_folder, write_file


class Chunks:
    """The host stores each chunk as one file in this folder, under its SHA-256, and so only once."""

    def __init__(self, folder: Path) -> None:
        make_writable_folder(folder)
        self._folder = folder

    def missing(self, names: Iterable[str]) -> List[str]:
        """Return the names that the host lacks. The others count as new again, and so escape the next sweep."""
        lacking = []
        for name in dict.fromkeys(names):
            try:
                os.utime(self._folder / name)
            except OSError:
                lacking.append(name)
        return lacking

    def require(self, *files: File) -> None:
        """Refuse the request unless the host has every chunk of these files."""
        if lacking := self.missing(name for file in files for name in file):
            raise Refused("missing", f"the host lacks the chunk {lacking[0]}; put it first")

    def put(self, name: str, chunk: bytes) -> None:
        """Store a chunk so that it outlasts a power cut, or refuse it if `name` is not its hash."""
        if frames.digest(chunk) != name:
            raise Refused("invalid", "a chunk does not have the hash that came with it; send it again")
        with suppress(OSError):  # it may have been deleted; if it cannot be made, the writing says why
            self._folder.mkdir(exist_ok=True)
        try:
            write_file(self._folder / name, chunk, durable=True)
        except TkdError as error:
            raise Refused("unavailable", f"the host {error}") from None

    def get(self, name: str) -> bytes:
        """Return a chunk. One that is absent or damaged is refused as missing."""
        try:
            chunk = (self._folder / name).read_bytes()
            if frames.digest(chunk) == name:
                return chunk
            (self._folder / name).unlink()  # so that it can be put again
        except OSError:
            pass
        raise Refused("missing", f"the host has lost a part of a file from {self._folder}; submit the job again")

    def write(self, content: bytes) -> File:
        """Store content of any size, and return its file: the list of its chunks."""
        file, chunks = frames.split(content)
        for name in self.missing(file):
            self.put(name, bytes(chunks[name]))
        return file

    def read(self, file: File) -> bytes:
        """Return a whole file's content."""
        return b"".join(map(self.get, file))

    def sweep(self, needed: Iterable[File], age: float) -> Set[str]:
        """Delete the chunks that no needed file has, and return the names of those that are left.

        A chunk that is younger than `age` seconds stays, since it may be part of an upload.
        """
        names, left = {name for file in needed for name in file}, set()
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if path.name in names or path.stat().st_mtime > time.time() - age:
                    left.add(path.name)
                else:
                    path.unlink()
        return left
