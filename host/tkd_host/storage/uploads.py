"""How much of the host's disk each key's uploads take, so that no one key can fill it."""

from __future__ import annotations

from typing import Container, Iterable

from tkd_core.protocol.frames import Refused
from tkd_host.storage.database import Database

UPLOAD_BYTES = 8 << 30  # for each key: twice the largest file
SMALLEST_CHARGE = 64 << 10  # which bounds the number of files too


class Uploads:
    """Each chunk is charged to the key that put it, for as long as the host holds the chunk."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def require_room(self, key: str, chunk: str, size: int) -> None:
        """Refuse a chunk that would take the key over its limit."""
        ((held,),) = self._run("SELECT TOTAL(bytes) FROM uploads WHERE key = ? AND chunk != ?", key, chunk)
        if held + max(size, SMALLEST_CHARGE) > UPLOAD_BYTES:
            raise Refused(
                "unavailable",
                f"this key's uploads take the {UPLOAD_BYTES >> 30} GiB that it may have on the host; "
                "try again an hour after some of its jobs have ended or been cancelled",
            )

    def charge(self, key: str, chunk: str, size: int) -> None:
        """Count a chunk that has been stored."""
        self._run("INSERT OR IGNORE INTO uploads VALUES (?, ?, ?)", key, chunk, max(size, SMALLEST_CHARGE))

    def forget(self, key: str, chunks: Iterable[str]) -> None:
        """Count these chunks against the key no longer."""
        for chunk in chunks:
            self._run("DELETE FROM uploads WHERE key = ? AND chunk = ?", key, chunk)

    def forget_all_but(self, held: Container[str]) -> None:
        """Stop counting every chunk that the host no longer holds."""
        for key, chunk in self._run("SELECT key, chunk FROM uploads"):
            if chunk not in held:
                self.forget(key, [chunk])
