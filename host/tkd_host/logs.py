"""The logs that users name: PATH, or NAME=PATH to say which device measured it."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Iterator, List, Optional, Tuple

import msgspec
from msgspec.structs import replace

from tkd_core.errors import InputError
from tkd_core.files import Paths, path_list
from tkd_core.records import Log, log_files, read_logs


class Summary(msgspec.Struct, frozen=True):
    records: int
    valid: int
    failed: int
    skipped_lines: int
    tasks: int


def _named(paths: Paths) -> Iterator[Tuple[Optional[str], Path]]:
    """A file whose own name has an = in it is taken as it is."""
    for given in path_list(paths):
        path = os.fspath(given)
        name, _, rest = path.partition("=")
        named = name and rest and os.sep not in name and not os.path.exists(path)
        yield (name, Path(rest)) if named else (None, Path(path))


def files_of(paths: Paths) -> List[Path]:
    return [file for _, path in _named(paths) for file in log_files(path)]


def read_named(paths: Paths) -> Log:
    """Paths with one name are one device."""
    whole = Log()
    for name, path in _named(paths):
        log = read_logs([path])
        if name:
            devices = {device: replace(device, name=name) for device in {record.device for record in log.records}}
            log.records = [dataclasses.replace(record, device=devices[record.device]) for record in log.records]
        whole.records += log.records
        whole.skipped_lines += log.skipped_lines
    return whole


def read_some(paths: Paths) -> Log:
    log = read_named(paths)
    if not log.records:
        found = f"{log.skipped_lines} lines that are not Ansor records" if log.skipped_lines else "no record"
        raise InputError(f"the logs hold {found}; give an Ansor tuning log, such as the records.json of `tkd tune`")
    return log


def summarize(paths: Paths) -> Summary:
    """Count what Ansor logs hold."""
    log = read_named(paths)
    records, valid = len(log.records), sum(record.latency is not None for record in log.records)
    return Summary(records, valid, records - valid, log.skipped_lines, len({record.task for record in log.records}))
