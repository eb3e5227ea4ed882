"""Writes the shipped schedule database: the fastest program of each task in a log."""

from __future__ import annotations

import argparse
from pathlib import Path

from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_core.records.logs import encode_records, read_logs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    records = read_logs([parser.parse_args().log]).records
    SHIPPED_SCHEDULES.write_bytes(encode_records(ScheduleDatabase(records[0].device, records).records))
