"""A library's schedules, as a database that stock TVM applies. It travels as a zip archive at the library's end."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path
from typing import Sequence, Tuple

from tvm.s_tir import meta_schedule

from tkd_agent.engines.metaschedule.evolution import evolution_of
from tkd_agent.engines.metaschedule.targets import stock_target
from tkd_agent.engines.protocol import Task
from tkd_core.hardware.device import Device
from tkd_core.jobs.results import DATABASE_FILES
from tkd_core.records.program import Program


def append_database(library: str, measured: Sequence[Tuple[Task, Program, float]], device: Device) -> None:
    """TVM applies no record that lacks a time, and it takes the lowest, so only the measured winners are written."""
    if not measured:
        return
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.database.JSONDatabase(work_dir=folder)
        for task, program, seconds in measured:
            evolution = evolution_of(task, device)
            try:
                schedule = evolution.schedule(program)
            except ValueError:  # a GPU's tiling that needs more shared memory in TVM's hands than in TKD's
                continue
            workload = database.commit_workload(evolution.module)
            arguments = meta_schedule.arg_info.ArgInfo.from_entry_func(schedule.mod)
            record = meta_schedule.database.TuningRecord(
                schedule.trace, workload, [seconds], stock_target(device), arguments
            )
            database.commit_tuning_record(record)
        with zipfile.ZipFile(library, "a", zipfile.ZIP_DEFLATED) as archive:
            for name in DATABASE_FILES:
                archive.write(Path(folder, name), name)
