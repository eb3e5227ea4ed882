"""Replaces several files that belong together: all of them, or none."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional, Tuple

from tkd_core.system.files import unwritable


class Replacement:
    """A replacement collects new files in a `with` block, and puts them in place only if the block succeeds.

    All the writing comes first, and the change itself is only renaming, which needs no room. The file that was
    given last is the first to go and the last to come, so that it never describes a mixture of old and new, even
    after a kill. Drafts have fixed names, so that the next run replaces those of a killed one; the caller must
    therefore be the only writer of these files.
    """

    def __init__(self) -> None:
        self._drafts: Dict[Path, Optional[Path]] = {}  # None for a file that is to be removed

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            for draft in filter(None, self._drafts.values()):
                with suppress(OSError):
                    draft.unlink()

    def write(self, path: Path, content: bytes) -> None:
        """Give the file this content."""
        try:
            with self._new_draft(path).open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # some file systems find only now that they are full
        except OSError as error:
            raise unwritable(path, error) from None

    def link(self, path: Path, written: Path) -> None:
        """Make `path` a second name of a file that was given to `write`, or else a copy of it."""
        source = _beside(written, "new")
        try:
            os.link(source, self._new_draft(path))
        except OSError:  # such as on a memory card's FAT
            self.write(path, source.read_bytes())

    def remove(self, path: Path) -> None:
        """Delete the file, if it exists."""
        self._drafts[path] = None

    def _new_draft(self, path: Path) -> Path:
        self._drafts[path] = draft = _beside(path, "new")
        draft.unlink(missing_ok=True)
        return draft

    def _commit(self) -> None:
        moves = [(path, _beside(path, "old")) for path in reversed(self._drafts) if _is_file_or_link(path)]
        moves += [(draft, path) for path, draft in self._drafts.items() if draft]
        done: List[Tuple[Path, Path]] = []
        try:
            for source, destination in moves:
                source.replace(destination)
                done.append((source, destination))
        except BaseException as error:
            for moved, place in reversed(done):
                with suppress(OSError):
                    place.replace(moved)
            if isinstance(error, OSError):
                raise unwritable(source if source in self._drafts else destination, error) from None
            raise
        for path in self._drafts:
            with suppress(OSError):
                _beside(path, "old").unlink()


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")


def _is_file_or_link(path: Path) -> bool:
    return os.path.isfile(path) or os.path.islink(path)
