"""Limits that records do not give, for the devices that users name: a small table, and the user's own."""

from __future__ import annotations

import json
import os
from typing import Dict

import msgspec
from msgspec.structs import asdict

from tkd_core.errors import InputError
from tkd_core.hardware.device import Device
from tkd_core.system.files import expand_home, read_file
from tkd_core.system.limits import SMALL_FILE_BYTES

Limits = Dict[str, int]

_COLUMNS = "multiprocessors", "resident_threads", "resident_shared_bytes", "resident_registers", "block_registers"
_GPUS = {
    "k80": (13, 2048, 112 << 10, 128 << 10, 64 << 10),  # one of the card's two
    "v100": (80, 2048, 96 << 10, 64 << 10, 64 << 10),
    "t4": (40, 1024, 64 << 10, 64 << 10, 64 << 10),
    "a100": (108, 2048, 164 << 10, 64 << 10, 64 << 10),
    "h100": (132, 2048, 228 << 10, 64 << 10, 64 << 10),
    "mi50": (60, 2560, 64 << 10, 64 << 10, 64 << 10),
    "nano": (1, 2048, 64 << 10, 64 << 10, 32 << 10),
    "tx2": (2, 2048, 64 << 10, 64 << 10, 32 << 10),
    "xavier": (8, 2048, 96 << 10, 64 << 10, 64 << 10),
    "orin": (16, 1536, 164 << 10, 64 << 10, 64 << 10),
    "mali-g610-r0p0": (4,),  # an RK3588's
}


def known_limits(name: str) -> Limits:
    """Look up a device's name, and give the fields of `Device` that it sets. An unknown name sets none."""
    own = {key.lower(): limits for key, limits in _own_table().items()}
    return {**dict(zip(_COLUMNS, _GPUS.get(name.lower(), ()))), **own.get(name.lower(), {})}


def _own_table() -> Dict[str, Limits]:
    path = os.environ.get("TKD_DEVICES")
    if not path:
        return {}
    blank = asdict(Device("", "cpu", ""))
    try:
        content = read_file(expand_home(path), SMALL_FILE_BYTES)
        table = msgspec.json.decode(content.decode(json.detect_encoding(content)), type=Dict[str, Limits])
        for limits in table.values():
            for name in limits:
                if not isinstance(blank.get(name), int):
                    raise ValueError(f"{name!r} is not a limit")
            Device(**{**blank, **limits})
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        example = '{"board": {"multiprocessors": 2}}'
        raise InputError(f"{path} is not a table of devices ({error}); write it like {example}") from None
    return table
