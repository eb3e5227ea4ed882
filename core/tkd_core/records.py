"""Ansor's tuning logs, read and written with no TVM installed.

TKD adds what Ansor leaves out, the device and what each task computes, in comment lines that Ansor skips.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import statistics
import time
import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

import msgspec

from tkd_core.ansor_steps import parse_steps
from tkd_core.computation import Computation
from tkd_core.device import Device, device_from_target
from tkd_core.errors import InputError, TkdError, check_version
from tkd_core.files import PathLike
from tkd_core.schedule import Schedule, Step

NOTE_VERSION = 1
_NOTE = "# tkd "
_FAILED_COST = 1e10


class Outcome(IntEnum):
    """Ansor's error numbers, as far as TKD writes them."""

    OK = 0
    BUILD_FAILED = 2
    RUN_FAILED = 4
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7


@dataclass(frozen=True)
class Record:
    """One program of one task, and what measuring it gave."""

    device: Device
    task: str
    computation: Optional[Computation]
    steps: Sequence[Step]
    latency: Optional[float]  # the median cost in seconds; None if it failed or was never measured
    line: str

    @property
    def schedule(self) -> Schedule:
        return parse_steps(self.steps, self.computation)

    @property
    def identity(self) -> bytes:
        """Equal for two records of one task if they are of the same program."""
        return msgspec.json.encode(self.steps)

    @property
    def program(self) -> str:
        """The part of the line that says what to build."""
        return json.dumps(json.loads(self.line)["i"])


@dataclass
class Log:
    records: List[Record] = field(default_factory=list)
    skipped_lines: int = 0


class _Note(msgspec.Struct, omit_defaults=True):
    version: int
    device: Optional[Device] = None
    task: Optional[str] = None
    computation: Optional[Computation] = None


class _Versioned(msgspec.Struct):
    version: int


class _Task(msgspec.Struct, array_like=True):
    key: str
    target: str
    hardware: Tuple[int, ...] = ()


class _Result(msgspec.Struct, array_like=True):
    costs: List[float]
    error: int


class _Line(msgspec.Struct):
    i: Tuple[_Task, Tuple[Any, List[List[Any]]]]
    r: _Result


_decode_line = msgspec.json.Decoder(_Line).decode


def _latency(costs: Sequence[float], error: int) -> Optional[float]:
    median = statistics.median(costs) if costs else 0.0
    return median if error == Outcome.OK and 0 < median < _FAILED_COST else None


def program_steps(program: str) -> List[Step]:
    return msgspec.json.decode(program)[1][1]


def identity(program: str) -> bytes:
    """What `Record.identity` will be once the program is measured."""
    return msgspec.json.encode(program_steps(program))


def make_record(
    device: Device, computation: Optional[Computation], program: str, costs: Sequence[float], outcome: Outcome
) -> Record:
    costs = [float(f"{cost:.5g}") for cost in costs] or [_FAILED_COST]
    result = [costs, int(outcome), sum(costs), int(time.time())]
    return record_from_line(device, computation, f'{{"i": {program}, "r": {json.dumps(result)}, "v": "v0.6"}}')


def record_from_line(device: Device, computation: Optional[Computation], line: str) -> Record:
    parsed = _decode_line(line)
    task, (_, steps) = parsed.i
    return Record(device, task.key, computation, steps, _latency(parsed.r.costs, parsed.r.error), line)


def parse_log(lines: Iterable[str], name: str) -> Log:
    """`name` is the device of the records that no note describes."""
    log = Log()
    devices: Dict[str, Device] = {}
    computations: Dict[str, Computation] = {}
    for line in lines:
        line = line.strip("\0\ufeff \t\r\n")
        try:
            if line.startswith(_NOTE):
                text = line[len(_NOTE) :]
                check_version(f"the log {name}", msgspec.json.decode(text, type=_Versioned).version, NOTE_VERSION)
                note = msgspec.json.decode(text, type=_Note)
                if note.device:
                    devices[note.device.target] = note.device
                if note.task and note.computation:
                    computations[note.task] = note.computation
            elif line and not line.startswith("#"):
                parsed = _decode_line(line)
                task, (_, steps) = parsed.i
                if task.target not in devices:
                    devices[task.target] = device_from_target(name, task.target, task.hardware)
                latency = _latency(parsed.r.costs, parsed.r.error)
                record = Record(devices[task.target], task.key, computations.get(task.key), steps, latency, line)
                parse_steps(steps, record.computation)
                log.records.append(record)
        except (msgspec.DecodeError, ValueError, RecursionError):
            log.skipped_lines += 1
    return log


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            yield from io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            yield "the torn end of a compressed file, which counts as a skipped line"


def read_logs(paths: Iterable[PathLike]) -> Log:
    """Each path is a file or a folder of them, plain or gzipped, and stands for one device."""
    whole = Log()
    for path in map(Path, paths):
        try:
            for file in log_files(path):
                log = parse_log(_lines(file), str(path))
                whole.records += log.records
                whole.skipped_lines += log.skipped_lines
        except OSError as error:
            raise InputError(f"cannot read {error.filename or path}: {error.strerror}; check the path") from None
    return whole


def log_files(path: Path) -> List[Path]:
    """A folder's logs, without the libraries, models and results that lie beside them."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file() and file.name != "result.json")
    visible = (file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts))
    return sorted(file for file in visible if file.suffix not in (".so", ".onnx", ".safetensors", ".html", ".md"))


def by_task(records: Iterable[Record]) -> List[List[Record]]:
    """The valid records, in the groups within which latencies compare: one task on one device."""
    groups: Dict[Tuple[Device, str], List[Record]] = {}
    for record in records:
        if record.latency:
            groups.setdefault((record.device, record.task), []).append(record)
    return list(groups.values())


class LogWriter:
    """Turns records into a log's text, noting each device and task once."""

    def __init__(self) -> None:
        self._device: Optional[Device] = None
        self._tasks: Set[str] = set()

    def format(self, records: Iterable[Record]) -> bytes:
        lines = []
        for record in records:
            if record.device != self._device:
                self._device = record.device
                lines.append(_NOTE.encode() + msgspec.json.encode(_Note(NOTE_VERSION, device=record.device)))
            if record.computation and record.task not in self._tasks:
                self._tasks.add(record.task)
                note = _Note(NOTE_VERSION, task=record.task, computation=record.computation)
                lines.append(_NOTE.encode() + msgspec.json.encode(note))
            lines.append(record.line.encode())
        return b"".join(line + b"\n" for line in lines)

    def append(self, path: Path, records: Iterable[Record]) -> None:
        try:
            with path.open("ab") as file:
                file.write(self.format(records))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise TkdError(f"cannot write {path}: {error.strerror}; make room, and run the command again") from None


def encode_records(records: Iterable[Record]) -> bytes:
    return LogWriter().format(records)


def decode_records(log: bytes) -> List[Record]:
    return parse_log(log.decode(errors="replace").split("\n"), "a batch").records
