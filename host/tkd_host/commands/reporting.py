"""`tkd report`: a finished job's page, from what the job left."""

from __future__ import annotations

import os
from pathlib import Path

from tkd_core.errors import InputError
from tkd_core.jobs.results import Report, read_report, read_result, report_paths
from tkd_core.report.page import render
from tkd_core.system.files import PathLike, write_file


def report(out: PathLike) -> Path:
    """Write a job's page again, and return its path. `out` is a tuning job's folder or an adapting job's student."""
    tuning = os.path.isdir(out)
    facts, page = report_paths(Path(out), tuning)
    if os.path.exists(facts):
        found = read_report(facts)
    elif tuning:
        found = Report(tuned=read_result(Path(out)))
    else:
        raise InputError(f"{out} has no report; give the --out of `tkd tune` or `tkd adapt`")
    write_file(page, render(found))
    return page
