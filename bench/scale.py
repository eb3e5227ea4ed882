"""What learning from GPU logs costs in time and memory, at one and at ten times the V100's records.

RECORDS holds the folders v100 and k80. Keep the machine idle; it takes a few minutes.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Tuple

import psutil

from tkd_core.records.logs import log_files
from tkd_host.data.cache import featurize_logs
from tkd_host.data.logs import find_logs, summarize
from tkd_host.learning.architectures import DEFAULT, teacher_architecture
from tkd_host.learning.transfer import new_model

_TURNS = 3


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _reading_rates(logs: Path, folder: Path) -> Tuple[float, float]:
    """Seconds on one core: into the cache, and for the baseline, which only unzips and parses the JSON."""
    info, cores = new_model(teacher_architecture(DEFAULT, "gpu"), "gpu", 0).info, os.sched_getaffinity(0)

    def featurize() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        featurize_logs(find_logs(f"v100={logs}"), info, folder)

    def parse() -> None:
        for file in log_files(logs):
            with gzip.open(file) as lines:
                for line in lines:
                    json.loads(line)

    os.sched_setaffinity(0, [max(cores)])
    ours, theirs = zip(*((_timed(featurize), _timed(parse)) for _ in range(_TURNS)))
    os.sched_setaffinity(0, cores)
    return statistics.median(ours), statistics.median(theirs)


def _run(*arguments: object) -> Tuple[float, float]:
    """Seconds, and the peak in GB of the summed resident sets of the command's processes."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "tkd_host", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, metavar="RECORDS")
    records = parser.parse_args().records.resolve()
    count = summarize(records / "v100").records
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        ours, theirs = _reading_rates(records / "v100", folder / "cache")
        for copies in (1, 10):  # laid out as TenSet is, with each copy as a device of its own
            data = folder / f"{copies}x"
            for copy in range(copies):
                shutil.copytree(records / "v100", data / "measure_records" / (f"copy-{copy}" if copy else "v100"))
            rows.append((f"`tkd train`, {count * copies:,} records", _run("train", data, "--out", f"{data}.model")))
        replay = "--replay", f"k80={records / 'k80'}", "--teacher", folder / "1x.model", "--out", folder / "k80.onnx"
        rows.append(("`tkd adapt --replay`, the K80's pools", _run("adapt", *replay)))

    print(f"Records a second a core: {count / ours:,.0f} read and featurised; {count / theirs:,.0f} as JSON only\n")
    print("| Command | Seconds | Peak memory |\n|---|---|---|")
    for name, (seconds, peak) in rows:
        print(f"| {name} | {seconds:.0f} | {peak:.2f} GB |")


if __name__ == "__main__":
    main()
