"""What the host has not yet committed. It is on disk before it is sent, and goes in the order in which it came."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Deque, List, NamedTuple, Optional, Union

import msgspec

from tkd_core.errors import TkdError, check_version
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.system.files import make_writable_folder, write_pieces

SPOOL_VERSION = 1
_SUFFIX = ".spooled"

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """An entry is one message for the host, with the content that goes with it."""

    message: m.Spooled
    content: bytes = b""  # a batch's log, or the file that the message names


class _Versioned(msgspec.Struct):
    version: int


class _Heading(_Versioned):
    message: m.Spooled
    sha256: str


def _encode(entry: Entry) -> List[bytes]:
    """The content may be a library of a gigabyte, so it is not copied."""
    return [
        msgspec.json.encode(_Heading(SPOOL_VERSION, entry.message, frames.digest(entry.content))),
        b"\n",
        entry.content,
    ]


def read_entry(path: Path) -> Entry:
    """Return the entry in a spool's file. It raises TkdError, and nothing else, for a file that is not one."""
    try:
        with path.open("rb") as file:
            line = file.readline()
            content = file.read(os.fstat(file.fileno()).st_size - len(line))
        check_version(str(path), msgspec.json.decode(line, type=_Versioned).version, SPOOL_VERSION)
        heading = msgspec.json.decode(line, type=_Heading)
    except (OSError, RecursionError, UnicodeError, msgspec.DecodeError) as error:
        raise TkdError(f"it cannot be read ({error})") from None
    if frames.digest(content) != heading.sha256:
        raise TkdError("it is damaged")
    return Entry(heading.message, content)


class Spool:
    """The spool is a queue on disk. One thread puts entries, and another takes them. `filled` is set by each put."""

    def __init__(self, folder: Path) -> None:
        make_writable_folder(folder)
        self.filled = threading.Event()
        self._folder, self._refused = folder, folder / "refused"
        for draft in folder.glob(f".*{_SUFFIX}.*"):  # of a put that never returned
            draft.unlink()
        numbered = f"{'[0-9]' * 12}{_SUFFIX}"
        self._queue: Deque[Union[Path, Entry]] = deque(sorted(folder.glob(numbered)))
        self._last = max((int(path.stem) for path in folder.rglob(numbered)), default=0)

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def is_gone(self) -> bool:
        """The spool's folder has been deleted."""
        return not os.path.isdir(self._folder)

    def restore(self) -> None:
        """Make the folder again. The entries that were deleted with it are skipped in their turn."""
        make_writable_folder(self._folder)

    def put(self, entry: Entry) -> None:
        """Add an entry so that it outlasts a power cut. If that fails it raises, and the entry is sent from memory."""
        self._last += 1
        path = self._folder / f"{self._last:012}{_SUFFIX}"
        queued: Union[Path, Entry] = entry
        try:
            write_pieces(path, _encode(entry), durable=True)
            queued = path
        finally:
            self._queue.append(queued)
            self.filled.set()

    def first(self) -> Optional[Entry]:
        """Return the oldest entry, which stays in the spool, or None. Damaged ones are set aside."""
        while self._queue:
            queued = self._queue[0]
            try:
                return queued if isinstance(queued, Entry) else read_entry(queued)
            except TkdError as error:
                self.set_aside(str(error))
        return None

    def remove(self) -> None:
        """Delete the oldest entry. Should a power cut bring it back, the host knows it again."""
        if isinstance(queued := self._queue[0], Path):
            queued.unlink(missing_ok=True)
        self._queue.popleft()

    def set_aside(self, why: str) -> None:
        """Move the oldest entry to the folder `refused`, so that it holds up no other and is not lost."""
        if isinstance(queued := self._queue.popleft(), Path):
            _log.error("%s is moved to %s: %s", queued.name, self._refused, why)
            with suppress(OSError):
                self._refused.mkdir(exist_ok=True)
                queued.replace(self._refused / queued.name)
