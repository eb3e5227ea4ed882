"""Writes the shipped schedule database for GPUs: for each task and device, the tiling of its fastest program.

A tiling is written in TKD's own steps, and has no latency, since that very program was never timed.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Iterable, List, Optional

from tkd_agent.search.database import SHIPPED_SCHEDULES
from tkd_agent.search.spaces.gpu.space import TiledGpuSpace
from tkd_agent.search.spaces.gpu.steps import completed
from tkd_agent.search.spaces.gpu.tilings import Tilings
from tkd_core.records.logs import Record, encode_records, read_parts, unmeasured_record
from tkd_core.records.program import Program


def measured(file: Path) -> List[Record]:
    """Reads the valid records of one task's log. Its folder names the device."""
    device = file.parent.name
    return [record for part in read_parts(file, device, device) for record in part.records if record.latency]


def space_of(record: Record) -> TiledGpuSpace:
    return TiledGpuSpace(Tilings(completed(record.computation or ()), record.device))


def best_tiling(file: Path) -> Optional[Record]:
    records = sorted(measured(file), key=lambda record: record.latency or 0)
    if not records:
        return None
    space, device = space_of(records[0]), records[0].device
    tiling = next(filter(space.holds, filter(None, (space.read(record.program) for record in records))))
    program = Program.of([file.name.partition(".")[0], device.target], space.write(tiling))
    return unmeasured_record(device, space.tilings.computation, program)


def database(files: Iterable[Path]) -> List[Record]:
    return list(filter(None, map(best_tiling, files)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+", help="one for each task, in a folder for each device")
    SHIPPED_SCHEDULES["gpu"].write_bytes(encode_records(database(parser.parse_args().logs)))
