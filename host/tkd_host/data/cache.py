"""Logs as features on disk, so that training never holds them all in memory.

A shard holds one log file: its feature rows as float16, an entry for each program, a JSON summary, and the
summary's length. It is named by all that it was made from, so a stale one is never found.
"""

from __future__ import annotations

import fcntl
import gc
import hashlib
import multiprocessing
import os
import signal
import threading
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from pathlib import Path
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import msgspec
import numpy as np

from tkd_core.costmodel.bundle import ModelInfo
from tkd_core.errors import InputError, TkdError
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.ir.computation import arithmetic, operator_kind
from tkd_core.ir.metaschedule import workload_file
from tkd_core.records.logs import Record, by_task
from tkd_core.system import lock
from tkd_core.system.files import make_writable_folder, unreadable
from tkd_host.data.logs import Devices, LogFile, first_devices, mixed_kinds

VERSION = 4
ENTRY = np.dtype([("group", "<u4"), ("latency", "<f4"), ("program", "<u4"), ("first_row", "<u4"), ("rows", "u1")])
_ROW = np.dtype("<f2")
_SHORTEST = 1e-20  # seconds; single precision would round a damaged latency to 0


class Group(msgspec.Struct, frozen=True):
    """A group is one task on one device. Latencies compare only within one."""

    device: Device
    task: str
    fingerprint: Optional[str]
    operator: str
    arithmetic: float

    @classmethod
    def of(cls, record: Record) -> Group:
        """Describe the group that a record belongs to."""
        operations = float(min(arithmetic(record.computation), 1 << 100))  # a damaged note's may not fit a float
        return cls(record.device, record.task, record.fingerprint, operator_kind(record.computation), operations)


def program_numbers(records: Sequence[Record]) -> np.ndarray:
    """Give each record a number, which is equal for records of one program."""
    return np.array([zlib.crc32(record.identity) for record in records], np.uint32)


class _Summary(msgspec.Struct):
    groups: List[Group]
    programs: int
    rows: int
    columns: int
    skipped: Dict[str, int]


class Shard(NamedTuple):
    """A shard is the cache's file for one log."""

    path: Path
    summary: _Summary

    def entries(self) -> np.ndarray:
        """Read the table that gives each program's group, latency and rows, as an array of `ENTRY`."""
        offset = self.summary.rows * self.summary.columns * _ROW.itemsize
        return np.fromfile(self.path, ENTRY, self.summary.programs, offset=offset)

    def read(self, entries: np.ndarray, rows: int) -> np.ndarray:
        """Read some entries' features as [program, row, column], padded to `rows`."""
        present = np.arange(rows) < entries["rows"][:, None]
        features = np.zeros((len(entries), rows, self.summary.columns), np.float32)
        mapped = _mapped(self.path, self.summary.rows, self.summary.columns)
        features[present] = mapped[(entries["first_row"][:, None] + np.arange(rows))[present]]
        return features


@lru_cache(maxsize=256)  # each holds a file open
def _mapped(path: Path, rows: int, columns: int) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, _ROW, "r", shape=(rows, columns)))
    except OSError as error:
        raise TkdError(f"cannot read the cache {path}: {error.strerror}; run the command again") from None


def forget_mappings() -> None:
    """Close the shards that have been read. Until then, a deleted one keeps its room on the disk."""
    _mapped.cache_clear()


def featurize_logs(
    logs: Sequence[LogFile], info: ModelInfo, folder: Path, report: Callable[[float], None] = lambda _: None
) -> List[Shard]:
    """Give a shard for each log. Missing ones are made, a file to a core; `report` hears what share is done."""
    make_writable_folder(folder)
    with lock.working():
        devices = first_devices(logs, info.kind)
    shards = {folder / f"{_name(log, devices, info)}.features": log for log in logs}
    guard = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(guard, fcntl.LOCK_EX)  # of one machine's processes, the first does the work
        for draft in folder.glob("*.draft.features"):
            draft.unlink()
        missing = [(log, devices, info, path) for path, log in shards.items() if not _open(path)]
        report(0)
        for done, _ in enumerate(_write_all(missing), 1):
            report(done / len(missing))
    finally:
        os.close(guard)
    return list(filter(None, map(_open, shards)))


def _name(log: LogFile, devices: Devices, info: ModelInfo) -> str:
    try:
        status = log.file.stat()
    except OSError as error:
        raise unreadable(log.file, error) from None
    limits = known_limits(log.name) if log.name else None
    device = log.device_name, limits, devices.get((log.device_name, info.kind))
    features = info.architecture.features, info.feature_version, info.kind
    workloads = workload_file(log.file)
    described = workloads.stat().st_mtime_ns if workloads else None
    made_from = VERSION, os.path.realpath(log.file), status.st_size, status.st_mtime_ns, described, device, features
    return hashlib.sha256(ascii(made_from).encode()).hexdigest()[:24]


def _open(path: Path) -> Optional[Shard]:
    """Give None unless the shard is whole."""
    try:
        with path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            start = file.seek(end - int.from_bytes(file.read(8), "little"))
            summary = msgspec.json.decode(file.read(end - start), type=_Summary)
    except (OSError, OverflowError, ValueError, msgspec.DecodeError):
        return None
    size = summary.rows * summary.columns * _ROW.itemsize + summary.programs * ENTRY.itemsize
    return Shard(path, summary) if size == start else None


def _write_all(work: Sequence[Tuple[LogFile, Devices, ModelInfo, Path]]) -> Iterator[None]:
    if not work:
        return
    # Spawned workers would run the caller's script again.
    workers, context = min(len(work), len(os.sched_getaffinity(0))), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _begin_worker)
    try:
        for written in as_completed([pool.submit(_write, *item) for item in work]):
            yield written.result()
    except BrokenProcessPool:
        raise TkdError("a process that read the logs was killed; the same command resumes") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin_worker() -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    gc.disable()  # parsing makes many small lists and no cycles


def _write(log: LogFile, devices: Devices, info: ModelInfo, path: Path) -> None:
    groups: Dict[Tuple[Device, str], Tuple[int, Group]] = {}
    skipped: Counter[str] = Counter()
    entries, rows, draft = [np.zeros(0, ENTRY)], 0, path.with_suffix(f".{os.getpid()}.draft.features")
    try:
        with draft.open("wb") as file:
            for run in _runs(log, devices, info, skipped):
                first = run[0]
                number, _ = groups.setdefault((first.device, first.task), (len(groups), Group.of(first)))
                features = info.featurize([record.schedule for record in run], first.device)
                present = features.any(axis=2)
                file.write(features[present].astype(_ROW).tobytes())
                entry = np.zeros(len(run), ENTRY)
                entry["group"], entry["latency"] = number, np.maximum([r.latency or 0 for r in run], _SHORTEST)
                entry["program"] = program_numbers(run)
                entry["rows"] = counts = present.sum(axis=1)
                entry["first_row"] = rows + np.cumsum(counts) - counts
                entries.append(entry)
                rows += int(counts.sum())
            whole = np.concatenate(entries)
            summary = _Summary([group for _, group in groups.values()], len(whole), rows, info.input_shape[-1], skipped)
            text = msgspec.json.encode(summary)
            file.write(whole.tobytes() + text + len(text).to_bytes(8, "little"))
        draft.replace(path)
    except OSError as error:
        raise TkdError(f"cannot write the cache {path}: {error.strerror}; make room, or give --cache") from None
    finally:
        draft.unlink(missing_ok=True)


def _runs(log: LogFile, devices: Devices, info: ModelInfo, skipped: Counter[str]) -> Iterator[List[Record]]:
    """Yield the valid records, in runs of one task on one device. The other lines are counted in `skipped`."""
    parts = log.parts(devices)
    while True:
        with lock.working():  # between two parts, an agent on this machine may time
            part = next(parts, None)
            if part is None:
                return
            skipped.update(part.skipped)
            for run in by_task(part.records):
                if run[0].device.kind != info.kind:
                    raise InputError(mixed_kinds(log))
                yield run
