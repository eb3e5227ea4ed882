"""Writes the shipped schedule database: the fastest program of each task on each device of some logs."""

from __future__ import annotations

import argparse
from pathlib import Path

from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_core.records.logs import encode_records, read_logs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+")
    records = read_logs(parser.parse_args().logs).records
    SHIPPED_SCHEDULES["cpu"].write_bytes(encode_records(ScheduleDatabase(records[0].device, records).records))
