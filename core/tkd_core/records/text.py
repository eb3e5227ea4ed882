"""A text file's lines, however it was saved, packed or cut short, in bounded memory."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from typing import Any, Iterator

from tkd_core.errors import InputError
from tkd_core.system.files import PathLike, unreadable
from tkd_core.system.limits import LINE_CHARACTERS, UNBROKEN_CHARACTERS

_NULS = re.compile("\0+")  # what a power cut leaves of the blocks that were never written


def text_lines(path: PathLike, longest: int = LINE_CHARACTERS) -> Iterator[str]:
    """Without their ends. A line over `longest` is cut short, but stays over that length."""
    line, unbroken = "", 0
    for piece in _pieces(path):
        unbroken = 0 if piece.endswith("\n") else unbroken + len(piece)
        if unbroken > UNBROKEN_CHARACTERS:
            raise InputError(f"{path} has a line of over {UNBROKEN_CHARACTERS >> 20} MB; give a file of lines of text")
        *whole, line = (line[: longest + 1] + (_NULS.sub("\n", piece) if "\0" in piece else piece)).split("\n")
        yield from whole
    if line:
        yield line


def _pieces(path: PathLike) -> Iterator[str]:
    try:
        with open(path, "rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = stream.peek(4)[:4]
            text = io.TextIOWrapper(stream, json.detect_encoding(head if any(head) else b""), errors="replace")
            while piece := text.readline(LINE_CHARACTERS):
                yield piece
    except (EOFError, UnicodeError, zlib.error, gzip.BadGzipFile):
        yield "the torn end of the file, which is a line that cannot be read"
    except OSError as error:
        raise unreadable(path, error) from None
