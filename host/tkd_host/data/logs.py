"""The logs that users name: PATH, or NAME=PATH to say which device measured it."""

from __future__ import annotations

import logging
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import msgspec

from tkd_core.errors import InputError
from tkd_core.hardware.device import Device, Kind
from tkd_core.records.logs import Log, Record, Repeats, log_files, read_parts
from tkd_core.system.files import Paths, path_list

# TenSet's layout: the first holds a folder for each device, and the second programs with no results.
_MEASURED, _UNMEASURED = "measure_records", "to_measure_programs"
_PATHS_SHOWN = 3

# The one description of each device that the user has named, by a NAME or by a PATH.
Devices = Dict[Tuple[str, Kind], Device]

_log = logging.getLogger(__name__)


class Summary(msgspec.Struct, frozen=True):
    """`tkd records` prints these counts."""

    records: int
    valid: int
    failed: int  # all that are not valid, the unmeasured included
    skipped_lines: int
    tasks: int
    unmeasured: int = 0  # programs with a cost of 0, which were never run


class LogFile(NamedTuple):
    """This is one file among the paths that a user gave."""

    file: Path
    source: str  # the path that the user gave for it
    name: Optional[str]  # of its device

    @property
    def device_name(self) -> str:
        """This names the device of its records. Only a note in the log of a bare PATH can name another."""
        return self.name or self.source

    def parts(self, devices: Devices, repeats: Optional[Repeats] = None) -> Iterator[Log]:
        """Read the file a part at a time. Records of the named device all get its description in `devices`.

        The first such record puts it there. Later ones may give another target or other `hardware_params`, but those
        are settings of a search.
        """
        for part in read_parts(self.file, self.source, self.name, repeats):
            yield Log([self._on_one_device(record, devices) for record in part.records], part.skipped)

    def _on_one_device(self, record: Record, devices: Devices) -> Record:
        if record.device.name != self.device_name:
            return record
        device = devices.setdefault((self.device_name, record.device.kind), record.device)
        return record if device == record.device else replace(record, device=device)


def first_devices(logs: Sequence[LogFile], kind: Kind) -> Devices:
    """Describe each device that has several files, so that those can then be read side by side and still agree."""
    devices: Devices = {}
    files = Counter(log.device_name for log in logs)
    for log in logs:
        if files[log.device_name] > 1 and (log.device_name, kind) not in devices:
            next(log.parts(devices))
    return devices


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
    """List the files of some paths, each with its device's name. Paths with one name are one device."""
    return [
        LogFile(file, str(path), name or _tenset_device(file))
        for name, path in _named(paths)
        for file in log_files(path)
        if not (file.parent == path / _UNMEASURED and (path / _MEASURED).is_dir())
    ]


def folders_of(paths: Paths) -> List[Path]:
    """List those of the paths that are folders, without their names."""
    return [path.resolve() for _, path in _named(paths) if os.path.isdir(path)]


def describe_paths(paths: Paths) -> str:
    """Name the first few paths, for a message."""
    names = [os.fspath(path) for path in path_list(paths)]
    shown = ", ".join(names[:_PATHS_SHOWN])
    return f"{shown} and {len(names) - _PATHS_SHOWN} more" if len(names) > _PATHS_SHOWN else shown


def describe_skipped(skipped: Mapping[str, int]) -> str:
    """Say how many lines were skipped for each cause, for a message."""
    return ", and ".join(
        f"{count:,} lines that are {cause}" if count > 1 else f"1 line ({cause})" for cause, count in skipped.items()
    )


def mixed_kinds(log: LogFile) -> str:
    """Word the refusal of logs that have both CPU and GPU records."""
    return f"the logs mix CPU and GPU records, as {log.file} shows; a model is for one kind, so give them apart"


class _Reading:
    """One pass over some logs, and what it has met."""

    def __init__(self, paths: Paths) -> None:
        self.paths = path_list(paths)
        self.records = 0
        self.skipped: Counter[str] = Counter()
        self.mixture: Optional[str] = None
        self._kinds: set[str] = set()

    def parts(self, source: Optional[str] = None, files_apart: bool = False) -> Iterator[List[Record]]:
        repeats = None if files_apart else Repeats()
        devices: Devices = {}
        for log in find_logs(self.paths):
            for part in log._replace(source=source or log.source).parts(devices, repeats):
                self.records += len(part.records)
                self.skipped += part.skipped
                self._kinds |= {record.device.kind for record in part.records if record.latency}
                if len(self._kinds) > 1:
                    self.mixture = self.mixture or mixed_kinds(log)
                yield part.records

    @property
    def emptiness(self) -> str:
        found = describe_skipped(self.skipped) or "no record"
        remedy = "give a log of Ansor's or MetaSchedule's, such as the records.json of `tkd tune`"
        return f"{describe_paths(self.paths)}: found {found}; {remedy}"

    def tell(self) -> None:
        if not self.records:
            _log.warning("note: %s", self.emptiness)
        elif self.skipped:
            _log.warning("note: skipped %s", describe_skipped(self.skipped))
        if self.mixture:
            _log.warning("note: %s", self.mixture)


def stream_records(paths: Paths, *, one_source: bool = False, files_apart: bool = False) -> Iterator[Record]:
    """Yield the logs' records in order, with only a part in memory. Logs with none are refused.

    `one_source` makes bare paths one device. `files_apart` keeps a record that an earlier file has too.
    """
    reading = _Reading(paths)
    for records in reading.parts(describe_paths(reading.paths) if one_source else None, files_apart):
        if reading.mixture:
            raise InputError(reading.mixture)
        yield from records
    if not reading.records:
        raise InputError(reading.emptiness)
    reading.tell()


def summarize(paths: Paths) -> Summary:
    """Count what logs hold."""
    reading, tasks = _Reading(paths), set()
    valid = unmeasured = 0
    for records in reading.parts():
        valid += sum(record.latency is not None for record in records)
        unmeasured += sum(record.latency is None and not record.failed for record in records)
        tasks |= {record.task for record in records}
    reading.tell()
    return Summary(reading.records, valid, reading.records - valid, reading.skipped.total(), len(tasks), unmeasured)
