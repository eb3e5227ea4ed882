"""The logs that users name: PATH, or NAME=PATH to say which device measured it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional, Tuple

import msgspec

from tkd_core.errors import InputError
from tkd_core.files import Paths, path_list
from tkd_core.records import Log, Record, log_files, read_parts

# TenSet's layout: the first holds a folder for each device, and the second programs with no results.
_MEASURED, _UNMEASURED = "measure_records", "to_measure_programs"


class Summary(msgspec.Struct, frozen=True):
    records: int
    valid: int
    failed: int
    skipped_lines: int
    tasks: int


class LogFile(NamedTuple):
    file: Path
    source: str  # the path that the user gave for it
    name: Optional[str]  # of its device

    def parts(self) -> Iterator[Log]:
        return read_parts(*self)


def _named(paths: Paths) -> Iterator[Tuple[Optional[str], Path]]:
    """A file whose own name has an = in it is taken as it is."""
    for given in path_list(paths):
        path = os.fspath(given)
        name, _, rest = path.partition("=")
        named = name and rest and os.sep not in name and not os.path.exists(path)
        yield (name, Path(rest)) if named else (None, Path(path))


def _tenset_device(file: Path) -> Optional[str]:
    folder = Path(os.path.abspath(file)).parent
    return folder.name if folder.parent.name == _MEASURED else None


def find_logs(paths: Paths) -> List[LogFile]:
    """Paths with one name are one device."""
    return [
        LogFile(file, str(path), name or _tenset_device(file))
        for name, path in _named(paths)
        for file in log_files(path)
        if not (file.parent == path / _UNMEASURED and (path / _MEASURED).is_dir())
    ]


def folders_of(paths: Paths) -> List[Path]:
    return [path.resolve() for _, path in _named(paths) if os.path.isdir(path)]


def describe_paths(paths: Paths) -> str:
    names = [os.fspath(path) for path in path_list(paths)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def stream_records(paths: Paths, *, one_source: bool = False) -> Iterator[Record]:
    """In order, and never all in memory. Logs with none are refused. `one_source` makes bare paths one device."""
    paths, records, skipped_lines = path_list(paths), 0, 0
    for log in find_logs(paths):
        for part in log._replace(source=describe_paths(paths) if one_source else log.source).parts():
            records, skipped_lines = records + len(part.records), skipped_lines + part.skipped_lines
            yield from part.records
    if not records:
        found = f"{skipped_lines} lines that are not Ansor records" if skipped_lines else "no record"
        raise InputError(
            f"{describe_paths(paths)}: found {found}; give an Ansor tuning log, such as the records.json of `tkd tune`"
        )


def summarize(paths: Paths) -> Summary:
    """Count what Ansor logs hold."""
    records, valid, skipped_lines, tasks = 0, 0, 0, set()
    for log in find_logs(paths):
        for part in log.parts():
            records, skipped_lines = records + len(part.records), skipped_lines + part.skipped_lines
            valid += sum(record.latency is not None for record in part.records)
            tasks |= {record.task for record in part.records}
    return Summary(records, valid, records - valid, skipped_lines, len(tasks))
