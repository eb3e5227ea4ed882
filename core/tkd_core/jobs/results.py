"""The files in which a finished job describes itself."""

from __future__ import annotations

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Dict, Literal, Optional, Tuple, Type, TypeVar

import msgspec
from msgspec import Struct

from tkd_core.errors import InputError, check_version
from tkd_core.jobs.decisions import DECISION_VERSION, SavedDecision
from tkd_core.jobs.native import attachments, library_file, name_among
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.specs import RESULT_VERSION, AdaptResult, TuneResult
from tkd_core.system.files import read_file
from tkd_core.system.limits import DATABASE_BYTES, SMALL_FILE_BYTES

LIBRARY, RECORDS, RESULT = "model.so", "records.json", "result.json"
DATABASE, DATABASE_FILES = "database", ("database_workload.json", "database_tuning_record.json")  # MetaSchedule's
REPORT_VERSION = 1

Content = TypeVar("Content")
Tensors = Dict[str, Tuple[str, Tuple[int, ...]]]  # element type and shape, by name
Check = Literal["native", "qemu", "stand-in", "none"]


class Report(Struct, frozen=True):
    """All that the page shows."""

    version: int = REPORT_VERSION
    tuned: Optional[TuneResult] = None
    adapted: Optional[AdaptResult] = None
    account: Optional[Profile] = None


class Shipped(Struct, frozen=True, kw_only=True):
    """What any `result.json` says of its library, whether that was tuned or only compiled."""

    version: int = RESULT_VERSION
    engine: str
    target: str
    threads: int
    inputs: Tensors
    library: Optional[str] = None
    library_sha256: Optional[str] = None


class CompileResult(Shipped, frozen=True, kw_only=True):
    """The `result.json` of `tkd compile`. It has no times, and is the same at every run."""

    outputs: Tensors  # empty if nothing could be run
    library_bytes: Optional[int] = None
    dtype: Optional[str]
    board: Optional[str]
    glibc: Optional[str]  # the oldest on which it loads, if it is for a board
    tasks: int
    tasks_tuned: int
    records_used: int
    records_ignored: Dict[str, int]  # by cause
    check: Check
    max_abs_error: Optional[float]
    weakly_checked: Tuple[str, ...]


Result = TypeVar("Result", TuneResult, CompileResult)


class _Versioned(Struct):
    version: int


def report_paths(out: Path, tuning: bool) -> Tuple[Path, Path]:
    """Returns the paths of the facts and of the page, for a command's --out."""
    folder, stem = (out, "report") if tuning else (out.parent, f"{out.stem}.report")
    return folder / f"{stem}.json", folder / f"{stem}.html"


def with_library(result: Result, library: bytes) -> Result:
    """Returns the result with the name, the size and the hash of its library."""
    name = name_among(attachments(io.BytesIO(library)))
    return msgspec.structs.replace(
        result,
        library=library_file(name) if name else LIBRARY,
        library_bytes=len(library),
        library_sha256=hashlib.sha256(library).hexdigest(),
    )


def read_result(folder: Path) -> TuneResult:
    """Reads the `result.json` of a tuning job's folder."""
    return _read_result(folder, TuneResult)


def read_shipped(folder: Path) -> Shipped:
    """Reads what the `result.json` of a tuning or a compiling job says of its library."""
    return _read_result(folder, Shipped)


def _read_result(folder: Path, kind: Type[Content]) -> Content:
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file; give the folder that `tkd tune` wrote")
    return _read(folder / RESULT, kind, RESULT_VERSION, "a tuning result")


def read_decision(path: Path) -> SavedDecision:
    """Reads a job's `decision.json`."""
    return _read(path, SavedDecision, DECISION_VERSION, "a job's decision", DATABASE_BYTES)


def read_report(path: Path) -> Report:
    """Reads the facts that a report's page shows."""
    return _read(path, Report, REPORT_VERSION, "a report's facts")


def _read(path: Path, kind: Type[Content], version: int, what: str, most: int = SMALL_FILE_BYTES) -> Content:
    content = read_file(path, most)
    try:
        text = content.decode(json.detect_encoding(content))
        check_version(str(path), msgspec.json.decode(text, type=_Versioned).version, version)
        return msgspec.json.decode(text, type=kind)
    except (RecursionError, UnicodeError, msgspec.DecodeError):
        raise InputError(f"{path} is not {what}; give the --out of a job that has finished") from None
