"""Ansor's tuning logs, read and written with no TVM installed. MetaSchedule's records are read as Ansor's.

TKD adds what Ansor leaves out, the device and what each task computes, in comment lines that Ansor skips.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

import msgspec

from tkd_core.errors import TkdError, check_version
from tkd_core.hardware.device import Device, device_from_target
from tkd_core.hardware.known_devices import known_limits
from tkd_core.ir import metaschedule
from tkd_core.ir.ansor import AnsorSchedule, parse_steps
from tkd_core.ir.ansor.inference import VOTERS, infer_computation
from tkd_core.ir.computation import Computation, fingerprint
from tkd_core.ir.metaschedule.traces import Untranslatable
from tkd_core.ir.schedule import Step
from tkd_core.records.peak import PeakFilter
from tkd_core.records.program import Heading, Program
from tkd_core.records.text import text_lines
from tkd_core.system.files import PathLike
from tkd_core.system.garbage import without_collection
from tkd_core.system.limits import LINE_CHARACTERS, NESTING, is_too_deep

NOTE_VERSION = 1
_NOTE = "# tkd "
_FAILED_COST = 1e10
_NOT_LOGS = ".so", ".h", ".onnx", ".safetensors", ".features", ".html", ".md", ".pkl", ".npy", ".npz", "report.json"
_JOB_FILES = "result.json", "decision.json"
_VERSION, _THROTTLED = '"v0.6"}', '"v0.6+throttled"}'  # Ansor aborts on an unknown key, and takes any version
_PART = 512  # records
_REMEMBERED = 1 << 19  # lines of one file, and of those before it, among which a repeat is found
_SEAMS = re.compile(
    r'(?=\{"i": ?\[)|(?=\[\d+,\[\[\[\[")|(?=# tkd \{)|(?<=\})(?=\ufeff?#)'
)  # where a line's end is missing

# Why a line is skipped. Each completes "lines that are".
_DAMAGED, REPEATED = "not tuning records", "repeats"
_FALSE = "impossibly fast, or timed against one that is"
_AUTOTVM = re.compile(r'\{"input": ?\[|\{"i": ?\["')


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

    @cached_property
    def schedule(self) -> AnsorSchedule:
        return parse_steps(self.steps, self.computation)

    @property
    def identity(self) -> bytes:
        """This is equal for two records of one task if they are of the same program."""
        return msgspec.json.encode(self.steps)

    @property
    def fingerprint(self) -> Optional[str]:
        """This is equal for two tasks that are described alike, whatever their keys."""
        return fingerprint(self.computation) if self.computation else None

    @cached_property
    def program(self) -> Program:
        """This is the part of the line that says what to build."""
        return Program(bytes(msgspec.json.decode(self.line, type=_Input).i).decode())

    @property
    def failed(self) -> bool:
        """Unlike a program that was never measured."""
        if self.latency:
            return False
        result = _decode_line(self.line).r
        return result.error != Outcome.OK or any(result.costs)

    @property
    def throttled(self) -> bool:
        """The board had slowed itself down, so nothing may learn from the latency."""
        return self.line.endswith(_THROTTLED)

    def as_throttled(self) -> Record:
        return replace(self, line=self.line.replace(_VERSION, _THROTTLED))

    def unmeasured(self) -> Record:
        return unmeasured_record(self.device, self.computation, self.program)


@dataclass
class Log:
    """The records of some lines, and how many of the lines were skipped."""

    records: List[Record] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # lines, by cause

    @property
    def skipped_lines(self) -> int:
        return sum(self.skipped.values())


class _Note(msgspec.Struct, omit_defaults=True):
    version: int
    device: Optional[Device] = None
    task: Optional[str] = None
    computation: Optional[Computation] = None


class _Versioned(msgspec.Struct):
    version: int


class _Result(msgspec.Struct, array_like=True):
    costs: List[float]
    error: int


class _Line(msgspec.Struct):
    i: Tuple[Heading, Tuple[Any, List[List[Any]]]]
    r: _Result


class _Input(msgspec.Struct):
    i: msgspec.Raw


_decode_line = msgspec.json.Decoder(_Line).decode


def _latency(costs: Sequence[float], error: int) -> Optional[float]:
    median = statistics.median(costs) if costs else 0.0
    return median if error == Outcome.OK and 0 < median < _FAILED_COST else None


def line_latency(line: str) -> Optional[float]:
    """Returns the median cost in a record's line, or None if it failed or was never measured."""
    result = _decode_line(line).r
    return _latency(result.costs, result.error)


def make_record(
    device: Device, computation: Optional[Computation], program: Program, costs: Sequence[float], outcome: Outcome
) -> Record:
    """Returns the record of a program that has just been measured."""
    costs = [float(f"{cost:.5g}") for cost in costs] or [_FAILED_COST]
    # Ansor's `all_cost` must not be the sum of the costs, by which `peak` knows the records of earlier releases.
    result = [costs, int(outcome), 0, int(time.time())]
    return record_from_line(device, computation, f'{{"i": {program.text}, "r": {json.dumps(result)}, "v": "v0.6"}}')


def unmeasured_record(device: Device, computation: Optional[Computation], program: Program) -> Record:
    """A cost of 0 is how published logs mark the programs that are still to be measured."""
    return record_from_line(device, computation, f'{{"i": {program.text}, "r": [[0], 0, 0, 0], "v": "v0.6"}}')


def record_from_line(device: Device, computation: Optional[Computation], line: str) -> Record:
    """Returns the record of a line whose device and task are known."""
    parsed = _decode_line(line)
    heading, (_, steps) = parsed.i
    return Record(device, heading.task, computation, steps, _latency(parsed.r.costs, parsed.r.error), line)


class Repeats:
    """The lines that some files have held, in bounded memory. Two measurements differ in their costs or their time."""

    def __init__(self) -> None:
        self._earlier: Set[int] = set()
        self._own: Set[int] = set()

    def begin_file(self) -> None:
        self._earlier.update(islice(self._own - self._earlier, _REMEMBERED - len(self._earlier)))
        self._own = set()

    def in_earlier_file(self, record: Record) -> bool:
        return bool(self._earlier) and hash((record.line, record.device)) in self._earlier

    def in_this_file(self, record: Record) -> bool:
        """And from now on it is."""
        key = hash((record.line, record.device))
        if key in self._own:
            return True
        if len(self._own) < _REMEMBERED:
            self._own.add(key)
        return False


class _Parser:
    """Of one file, a part at a time."""

    def __init__(
        self, source: str, name: Optional[str] = None, file: Optional[Path] = None, repeats: Optional[Repeats] = None
    ) -> None:
        self._source, self._name, self._repeats = source, name, repeats
        self._database = metaschedule.Database(file)
        self._limits = known_limits(name) if name else {}
        self._devices: Dict[str, Device] = {}
        self._computations: Dict[str, Optional[Computation]] = {}
        self._skipped: Counter[str] = Counter()
        self._peak = PeakFilter()

    def parts(self, lines: Iterable[str], size: Optional[int]) -> Iterator[Log]:
        """At least one. A part's size is in records, so that no comment changes which of them describe a task."""
        records, full = (record for line in lines for record in self._read(line)), True
        while full:
            with without_collection():
                part = self._describe(list(islice(records, size)))
                sound = list(filter(_is_sound, part))
                true = self._peak.true_records(sound)
            # Only now, because an earlier file's records help to describe their task in this one too.
            new = [record for record in true if not (self._repeats and self._repeats.in_earlier_file(record))]
            dropped = Counter(
                {_DAMAGED: len(part) - len(sound), _FALSE: len(sound) - len(true), REPEATED: len(true) - len(new)}
            )
            log, self._skipped = Log(new, self._skipped + dropped), Counter()
            full = len(part) == size
            yield log

    def _read(self, line: str, whole: bool = True) -> List[Record]:
        """A line that a crash tore runs into the next one, which is still good."""
        line = line.strip("\0\x1a\ufeff \t\r\n")
        if not line or (line.startswith("#") and not line.startswith(_NOTE)) or metaschedule.WORKLOAD.match(line):
            return []
        if len(line) > LINE_CHARACTERS:
            return self._skip(line, f"over {LINE_CHARACTERS:,} characters long")
        if is_too_deep(line):
            return self._skip(line, f"nested over {NESTING} deep")
        try:
            if line.startswith(_NOTE):
                self._note(line[len(_NOTE) :])
                return []
            record = self._record(self._rewrite(line) if metaschedule.RECORD.match(line) else line)
        except Untranslatable:
            return self._skip(line, "MetaSchedule's, with instructions that TKD does not read")
        except (msgspec.DecodeError, ValueError, RecursionError):
            pieces = list(filter(None, _SEAMS.split(line))) if whole else []
            if len(pieces) < 2:
                return self._skip(line, _DAMAGED)
            return [record for piece in pieces for record in self._read(piece, whole=False)]
        # MetaSchedule writes no time of day, so two failures of one program are alike.
        may_repeat = record.latency or not metaschedule.RECORD.match(line)
        if may_repeat and self._repeats and self._repeats.in_this_file(record):
            return self._skip(line, REPEATED)
        return [record]

    def _skip(self, line: str, cause: str) -> List[Record]:
        self._skipped["AutoTVM's" if _AUTOTVM.match(line) else cause] += 1
        return []

    def _note(self, text: str) -> None:
        check_version(f"the log {self._source}", msgspec.json.decode(text, type=_Versioned).version, NOTE_VERSION)
        note = msgspec.json.decode(text, type=_Note)
        if note.device:
            self._add_device(note.device)
        if note.task and note.computation:
            self._computations[note.task] = note.computation

    def _add_device(self, device: Device) -> None:
        self._devices[device.target] = msgspec.structs.replace(device, name=self._name or device.name, **self._limits)

    def _rewrite(self, line: str) -> str:
        line, task, computation = self._database.rewrite(line)
        if computation:
            self._computations[task] = computation
        return line

    def _record(self, line: str) -> Record:
        parsed = _decode_line(line)
        heading, (_, steps) = parsed.i
        if heading.target not in self._devices:
            self._add_device(device_from_target(self._source, heading.target, heading.hardware))
        latency = _latency(parsed.r.costs, parsed.r.error)
        return Record(
            self._devices[heading.target], heading.task, self._computations.get(heading.task), steps, latency, line
        )

    def _describe(self, records: List[Record]) -> List[Record]:
        """Give a GPU task that has no note the description that its programs imply."""
        bare: Dict[str, List[Record]] = {}
        for record in records:
            if record.device.kind == "gpu" and record.task not in self._computations:
                bare.setdefault(record.task, []).append(record)
        for task, group in bare.items():
            self._computations[task] = infer_computation([r.schedule for r in group[:VOTERS] if _is_sound(r)])
        return [replace(r, computation=self._computations[r.task]) if r.task in bare else r for r in records]


def _is_sound(record: Record) -> bool:
    try:
        return bool(record.schedule)
    except ValueError:
        return False


def parse_log(lines: Iterable[str], source: str) -> Log:
    """`source` is the device of the records that no note describes."""
    return next(_Parser(source).parts(lines, None))


def read_parts(file: Path, source: str, name: Optional[str] = None, repeats: Optional[Repeats] = None) -> Iterator[Log]:
    """Yields a file's records a part at a time. `name` says which device measured it, whatever its notes say."""
    repeats = repeats or Repeats()
    repeats.begin_file()
    return _Parser(source, name, file, repeats).parts(text_lines(file), _PART)


def read_logs(paths: Iterable[PathLike]) -> Log:
    """Each path is a file or a folder of them, and stands for one device."""
    files, repeats = [(file, str(path)) for path in map(Path, paths) for file in log_files(path)], Repeats()
    parts = [part for file, source in files for part in read_parts(file, source, repeats=repeats)]
    return Log([record for part in parts for record in part.records], sum((part.skipped for part in parts), Counter()))


def log_files(path: Path) -> List[Path]:
    """A folder's logs, without the libraries, models and results that lie beside them."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file() and file.name not in _JOB_FILES)
    visible = (file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts))
    # A job's database only repeats its winners.
    new = (
        file for file in visible if file.parent.name != "database" or not file.parent.with_name("records.json").exists()
    )
    return sorted(file for file in (visible if path.name == "database" else new) if not file.name.endswith(_NOT_LOGS))


def by_task(records: Iterable[Record]) -> List[List[Record]]:
    """The valid, unthrottled records, in the groups within which latencies compare: one task on one device."""
    groups: Dict[Tuple[Device, str], List[Record]] = {}
    for record in records:
        if record.latency and not record.throttled:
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
    """Returns a whole log's text."""
    return LogWriter().format(records)


def decode_records(log: bytes) -> List[Record]:
    """Returns the records in a log's text, and skips what cannot be read."""
    return parse_log(log.decode(errors="replace").split("\n"), "a batch").records
