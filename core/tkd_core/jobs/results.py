"""The files in which a finished job describes itself."""

from __future__ import annotations

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Optional, Tuple, Type, TypeVar

import msgspec
from msgspec import Struct

from tkd_core.errors import InputError, check_version
from tkd_core.jobs.native import attachments, library_file, name_among
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.specs import RESULT_VERSION, AdaptResult, TuneResult
from tkd_core.system.files import read_file
from tkd_core.system.limits import SMALL_FILE_BYTES

LIBRARY, RECORDS, RESULT = "model.so", "records.json", "result.json"
DATABASE, DATABASE_FILES = "database", ("database_workload.json", "database_tuning_record.json")  # MetaSchedule's
REPORT_VERSION = 1

Content = TypeVar("Content")


class Report(Struct, frozen=True):
    """All that the page shows."""

    version: int = REPORT_VERSION
    tuned: Optional[TuneResult] = None
    adapted: Optional[AdaptResult] = None
    account: Optional[Profile] = None


class _Versioned(Struct):
    version: int


def report_paths(out: Path, tuning: bool) -> Tuple[Path, Path]:
    """Returns the paths of the facts and of the page, for a command's --out."""
    folder, stem = (out, "report") if tuning else (out.parent, f"{out.stem}.report")
    return folder / f"{stem}.json", folder / f"{stem}.html"


def with_library(result: TuneResult, library: bytes) -> TuneResult:
    """Returns the result with the name, the size and the hash of its library."""
    name = name_among(attachments(io.BytesIO(library)))
    return msgspec.structs.replace(
        result,
        library=library_file(name) if name else LIBRARY,
        library_bytes=len(library),
        library_sha256=hashlib.sha256(library).hexdigest(),
    )


def read_result(folder: Path) -> TuneResult:
    """Reads the `result.json` of a job's folder."""
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file; give the folder that `tkd tune` wrote")
    return _read(folder / RESULT, TuneResult, RESULT_VERSION, "a tuning result")


def read_report(path: Path) -> Report:
    """Reads the facts that a report's page shows."""
    return _read(path, Report, REPORT_VERSION, "a report's facts")


def _read(path: Path, kind: Type[Content], version: int, what: str) -> Content:
    content = read_file(path, SMALL_FILE_BYTES)
    try:
        text = content.decode(json.detect_encoding(content))
        check_version(str(path), msgspec.json.decode(text, type=_Versioned).version, version)
        return msgspec.json.decode(text, type=kind)
    except (RecursionError, UnicodeError, msgspec.DecodeError):
        raise InputError(f"{path} is not {what}; give the --out of a job that has finished") from None
