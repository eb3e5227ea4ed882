"""The boards that can be compiled for from another machine: a small table, and the user's own."""

from __future__ import annotations

import json
import os
from typing import Dict, Literal, Optional

import msgspec
from msgspec import Meta, Struct
from typing_extensions import Annotated

from tkd_core.errors import InputError
from tkd_core.system.files import expand_home, read_file
from tkd_core.system.limits import SMALL_FILE_BYTES

Machine = Literal["aarch64", "x86_64"]
Word = Annotated[str, Meta(pattern=r"\A[0-9a-z][0-9a-z._-]{0,63}\Z")]
Version = Annotated[str, Meta(pattern=r"\A[0-9]{1,2}\.[0-9]{1,2}\Z")]
Size = Annotated[int, Meta(gt=0, lt=1 << 32)]


class KnownGpu(Struct, frozen=True, forbid_unknown_fields=True):
    """A board's GPU. It takes CUDA if it has an architecture, and otherwise OpenCL."""

    name: Word  # under which the table of known devices has its other limits
    architecture: Optional[Size] = None  # such as 62
    cuda: Optional[Version] = None  # of the board's driver
    warp: Size = 32
    max_threads: Size = 1024
    shared_bytes: Size = 48 << 10


class KnownBoard(Struct, frozen=True, forbid_unknown_fields=True):
    """A board with the oldest system that is usual on it. A library for that loads on any later one too."""

    processor: Word  # LLVM's name
    cores: Annotated[int, Meta(gt=0, le=1024)]  # the big ones
    glibc: Version
    l1_bytes: Size = 32 << 10
    l2_bytes: Size = 512 << 10  # one core's share
    gpu: Optional[KnownGpu] = None
    machine: Machine = "aarch64"


BOARDS = {
    "pi4": KnownBoard("cortex-a72", 4, "2.28", 32 << 10, 256 << 10),
    "pi5": KnownBoard("cortex-a76", 4, "2.36", 64 << 10, 512 << 10),
    "nano": KnownBoard("cortex-a57", 4, "2.27", 32 << 10, 512 << 10, KnownGpu("nano", 53, "10.2")),
    "tx2": KnownBoard("cortex-a57", 4, "2.27", 32 << 10, 512 << 10, KnownGpu("tx2", 62, "10.2")),
    "xavier": KnownBoard("carmel", 8, "2.31", 64 << 10, 1 << 20, KnownGpu("xavier", 72, "11.4")),
    "orin": KnownBoard("cortex-a78ae", 12, "2.31", 64 << 10, 256 << 10, KnownGpu("orin", 87, "11.4")),
    "rk3588": KnownBoard(
        "cortex-a76", 4, "2.31", 64 << 10, 512 << 10, KnownGpu("mali-g610-r0p0", warp=16, shared_bytes=32 << 10)
    ),
}


def known_board(name: str) -> KnownBoard:
    """Look up a --board. The file that TKD_BOARDS names adds to the table, and wins over it."""
    boards = {**BOARDS, **{key.lower(): board for key, board in _own_table().items()}}
    if name.lower() not in boards:
        raise InputError(f"there is no board {name!r}; choose from {', '.join(boards)}, or add it with TKD_BOARDS")
    return boards[name.lower()]


def _own_table() -> Dict[str, KnownBoard]:
    path = os.environ.get("TKD_BOARDS")
    if not path:
        return {}
    content = read_file(expand_home(path), SMALL_FILE_BYTES)
    try:
        return msgspec.json.decode(content.decode(json.detect_encoding(content)), type=Dict[str, KnownBoard])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        example = '{"pi3": {"processor": "cortex-a53", "cores": 4, "glibc": "2.31"}}'
        raise InputError(f"{path} is not a table of boards ({error}); write it like {example}") from None
