"""A stock tuner's run, as it is stored: a folder with its log, and `run.json`."""

from __future__ import annotations

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import List, Optional, Tuple

import msgspec

from tkd_core.system.files import write_file


class Run(msgspec.Struct):
    date: str
    target: str
    tasks: int
    round_trials: int
    rounds: List[Tuple[float, int]]  # when each ended, in seconds since the start, and the trials so far


def read_run(folder: Path) -> Optional[Run]:
    path = folder / "run.json"
    return msgspec.json.decode(path.read_bytes(), type=Run) if path.exists() else None


def write_run(folder: Path, run: Run, log: bytes) -> None:
    write_file(folder / "log.json.gz", gzip.compress(log, mtime=0))
    write_file(folder / "run.json", msgspec.json.encode(run) + b"\n")


def read_log(folder: Path, trials: int) -> bytes:
    return b"".join(gzip.decompress((folder / "log.json.gz").read_bytes()).splitlines(keepends=True)[:trials])


def trials_by_task(log: bytes, valid: bool = False) -> Counter[str]:
    records = map(json.loads, log.splitlines())
    return Counter(record["i"][0][0] for record in records if not (valid and record["r"][1]))
