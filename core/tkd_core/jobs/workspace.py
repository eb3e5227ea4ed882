"""What a run keeps beside its output, so that the same command resumes: its records, and the time it has spent."""

from __future__ import annotations

import fcntl
import hashlib
import io
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

import msgspec
from msgspec.structs import replace

from tkd_core.errors import InputError, TkdError, check_version
from tkd_core.jobs.native import (
    DECISION,
    DEFAULT_NAME,
    HEADER_START,
    attachments,
    header_file,
    library_file,
    name_among,
)
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.results import (
    DATABASE,
    DATABASE_FILES,
    LIBRARY,
    RECORDS,
    RESULT,
    Report,
    Result,
    read_decision,
    read_report,
    read_shipped,
    report_paths,
    with_library,
)
from tkd_core.jobs.specs import AdaptResult, Job, TuneResult
from tkd_core.records.logs import LogWriter, Record, decode_records
from tkd_core.report.page import render
from tkd_core.system.files import check_output_file, make_writable_folder, read_file, write_file
from tkd_core.system.folders import Watch
from tkd_core.system.replacement import Replacement

_Inputs = Dict[str, Tuple[str, Tuple[int, ...]]]

_CLOCK_VERSION = 1
_LABELS = "names", "name"  # the fields of a job that do not change its work

_log = logging.getLogger(__name__)


class FolderDeleted(TkdError):
    """The output folder, or the hidden one in it, was deleted while a run was using it."""


class _Clock(msgspec.Struct):
    version: int
    job: str = ""  # a digest of the models, and of the shapes, target, threads and time that they were given
    seconds: float = 0.0
    options: Optional[str] = None  # a digest of all the job's options; a clock that lacks it fits any


class Workspace:
    """A workspace owns one run's output files. It is entered for the length of the run.

    `log` is the file of records, and `history` is what that holds. `state` is a hidden folder that only one run may use
    at a time, and `outputs` are the files that the run will write.
    """

    history: List[Record]

    def __init__(self, log: Path, state: Path, products: Sequence[Path], report: Sequence[Path]) -> None:
        self.log, self.state, self._report = log, state, report
        self.outputs = [*products, *report, log]
        self._writer = LogWriter()
        self._began = time.monotonic()
        self.digest: Optional[str] = None  # the clock's `job`
        self._options: Optional[str] = None

    @classmethod
    def for_tuning(cls, folder: Path, name: str = DEFAULT_NAME) -> Workspace:
        """Return the workspace of a tuning job with this `--out` and `--name`."""
        products = [folder / file for file in (LIBRARY, library_file(name), header_file(name), RESULT)]
        return cls(folder / RECORDS, folder / ".tkd", products, report_paths(folder, True))

    @classmethod
    def for_adapting(cls, bundle: Path) -> Workspace:
        """Return the workspace of an adapting job with this `--out`. Its other files lie beside the bundle."""
        log, state = bundle.parent / f"{bundle.stem}.records.json", bundle.parent / f".{bundle.stem}.tkd"
        return cls(log, state, [bundle], report_paths(bundle, False))

    def __enter__(self) -> Workspace:
        self._new_folder = not os.path.exists(self.log.parent)
        for path in self.outputs:
            check_output_file(path)
        make_writable_folder(self.state)
        self._lock = os.open(self.state, os.O_RDONLY)
        try:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing {self.log}; wait for it, or choose another --out") from None
            self.history = _open_log(self.log)
            self._lines = {record.line for record in self.history}
            self._watch = Watch(self.state)
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> None:
        try:
            if isinstance(error, Exception):
                self.require_folder()  # which is then the cause, whatever was the first to fail
            if error is None:
                (self.state / "clock.json").unlink(missing_ok=True)  # the next run has a budget of its own
            elif not isinstance(error, InputError):
                with suppress(TkdError):  # a lost clock costs only time, and must not hide the cause
                    self._save_clock()
            elif not self.log.exists():  # refused before any work: leave nothing behind
                shutil.rmtree(self.state, ignore_errors=True)
                if self._new_folder:
                    with suppress(OSError):
                        self.log.parent.rmdir()
        finally:
            self._watch.close()
            os.close(self._lock)

    def require_folder(self) -> None:
        """Raise FolderDeleted if the run's folder is gone. It is not made again, since somebody wanted it gone."""
        if self._watch.is_gone:
            folder = self.state if os.path.isdir(self.log.parent) else self.log.parent
            raise FolderDeleted(f"{folder} was deleted or moved while the job ran; run the command again") from None

    @property
    def seconds(self) -> float:
        """The job has taken this long, with the interrupted runs before this one."""
        return time.monotonic() - self._began

    def resume(self, job: Job, models: Sequence[bytes]) -> None:
        """Count the time of an interrupted run, if it was of the same models with the same options and budget."""
        digest = hashlib.sha256(msgspec.json.encode([sorted(job.shapes.items()), job.target, job.threads, job.seconds]))
        for model in models:
            digest.update(model)
        self.digest = digest.hexdigest()
        options = {name: value for name, value in given_options(job).items() if name not in _LABELS}
        self._options = hashlib.sha256(msgspec.json.encode(options, order="sorted")).hexdigest()
        with suppress(OSError, ValueError, msgspec.DecodeError):  # a lost clock costs only time
            clock = msgspec.json.decode((self.state / "clock.json").read_bytes(), type=_Clock)
            check_version(str(self.state / "clock.json"), clock.version, _CLOCK_VERSION)
            if clock.job == self.digest and clock.options in (None, self._options):
                self._began -= clock.seconds

    def add(self, records: Sequence[Record]) -> None:
        """Append to the log those of the records that it lacks."""
        self._restore_log()
        new = [record for record in records if record.line not in self._lines]
        self._writer.append(self.log, new)
        self._lines.update(record.line for record in new)
        self.history = [*self.history, *new]
        self._save_clock()

    def ship(
        self, result: TuneResult, library: bytes, profile: Optional[Profile], seconds: Optional[float] = None
    ) -> TuneResult:
        """Write a tuning job's files in place of an earlier run's, all or none, and return the result as written.

        `seconds` is the job's length, if that is not the time that this workspace has counted.
        """
        folder, attached = self.log.parent, attachments(io.BytesIO(library))
        earlier_inputs = _earlier_inputs(folder)
        if name_among(attached) and result.library is None:  # an older host passes on none of its facts
            result = with_library(result, library)
        result = replace(result, seconds=round(self.seconds if seconds is None else seconds, 1))
        self._restore_log()
        with Replacement() as files:
            result = write_library(files, folder, library, result)
            _write_database(files, folder / DATABASE, attached)
            self._write_report(files, Report(tuned=result, account=profile))
            files.write(folder / RESULT, msgspec.json.format(msgspec.json.encode(result)) + b"\n")
        if earlier_inputs and earlier_inputs != result.inputs:
            _log.warning(
                "note: the library in %s took %s, and is replaced by one that takes %s",
                *(folder, _describe(earlier_inputs), _describe(result.inputs)),
            )
        return result

    def ship_student(self, result: AdaptResult, bundle: bytes, profile: Optional[Profile]) -> AdaptResult:
        """Write an adapting job's bundle and report in place of an earlier run's, all or none."""
        reported, records = self.state / "reported", hashlib.sha256("\n".join(sorted(self._lines)).encode()).digest()
        with suppress(TkdError):
            if profile and not profile.rounds and read_file(reported) == records:
                profile = self._with_earlier_rounds(profile)
        with Replacement() as files:
            files.write(self.outputs[0], bundle)
            self._write_report(files, Report(adapted=result, account=profile))
            files.write(reported, records)
        return result

    def _restore_log(self) -> None:
        """The log is written whole if it is not there, as after `rm out/*`, which spares the hidden folder."""
        self.require_folder()
        if not os.path.exists(self.log):
            self._writer = LogWriter()
            self._writer.append(self.log, self.history)

    def _with_earlier_rounds(self, profile: Profile) -> Profile:
        """A run that measured nothing has no rounds: those of the last report of its records chose them."""
        last = read_report(self._report[0]).account
        if not last or not last.rounds:
            return profile
        notices = [*profile.notices, "this run measured nothing, so the rounds and predictions are an earlier run's"]
        return replace(profile, rounds=last.rounds, predictions=last.predictions, notices=notices)

    def _write_report(self, files: Replacement, report: Report) -> None:
        facts, page = self._report
        files.write(facts, msgspec.json.encode(report) + b"\n")
        files.write(page, render(report))

    def _save_clock(self) -> None:
        if self.digest:
            clock = _Clock(_CLOCK_VERSION, self.digest, self.seconds, self._options)
            write_file(self.state / "clock.json", msgspec.json.encode(clock))


def write_library(files: Replacement, folder: Path, library: bytes, result: Result) -> Result:
    """Write a library under both its names, with its header and its decision. Return the result that describes it."""
    attached = attachments(io.BytesIO(library))
    name = name_among(attached)
    files.write(folder / LIBRARY, library)
    if name is None:
        _remove_native_library(files, folder)
    elif theirs := _users_own(folder, name):
        _log.warning("note: %s is not TKD's, so the library is only %s; for C, give another --name", theirs, LIBRARY)
        result = replace(result, library=LIBRARY)
    else:
        files.write(folder / header_file(name), attached[header_file(name)])
        files.link(folder / library_file(name), folder / LIBRARY)  # one file, for C and for TVM
    if not os.path.lexists(folder / DECISION) or _is_decision(folder / DECISION):
        if DECISION in attached:
            files.write(folder / DECISION, attached[DECISION])
        else:
            files.remove(folder / DECISION)
    return result


def _is_decision(path: Path) -> bool:
    """A user's own file of that name is left as it is."""
    with suppress(InputError):
        return bool(read_decision(path))
    return False


def given_options(job: Job) -> Dict[str, object]:
    """Return the fields that differ from their defaults, so that one which a later release adds changes nothing."""
    options = {}
    for field in msgspec.structs.fields(job):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if (value := getattr(job, field.name)) != default:
            options[field.name] = value
    return options


def _earlier_inputs(folder: Path) -> _Inputs:
    try:
        return read_shipped(folder).inputs
    except InputError:
        return {}


def _describe(inputs: _Inputs) -> str:
    return ", ".join(f"{name!r} as {dtype} {list(shape)}" for name, (dtype, shape) in inputs.items())


def _users_own(folder: Path, name: str) -> Optional[Path]:
    """Return a file of somebody else's that lies where the header or the library would go."""
    header, library = folder / header_file(name), folder / library_file(name)
    if header.exists():
        return None if read_file(header).startswith(HEADER_START) else header
    return library if library.exists() and not name_among(attachments(library)) else None


def _remove_native_library(files: Replacement, folder: Path) -> None:
    """The library of the run before would otherwise pass for this one's."""
    name = name_among(attachments(folder / LIBRARY))
    if name and not _users_own(folder, name):
        files.remove(folder / library_file(name))
        files.remove(folder / header_file(name))


def _write_database(files: Replacement, folder: Path, attached: Dict[str, bytes]) -> None:
    """The MetaSchedule engine's libraries end with one. Without, an earlier database stays: its records still hold."""
    if attached.keys() >= {*DATABASE_FILES}:
        make_writable_folder(folder)
        for file in DATABASE_FILES:
            files.write(folder / file, attached[file])


def _open_log(path: Path) -> List[Record]:
    """Return the records so far. A line that a crash tore is cut off, because Ansor's reader aborts on one."""
    content = read_file(path) if path.exists() else b""
    records = decode_records(content)
    if content and not records and not content.startswith(b"# tkd "):
        raise InputError(f"{path} is not a plain tuning log; move it away, or choose another --out")
    whole, line_end, last = content.rpartition(b"\n")
    if decode_records(last):  # it lacks only its line's end
        write_file(path, content + b"\n")
    elif last:
        write_file(path, whole + line_end)
    if content and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}; make it writable, or choose another --out")
    return records
