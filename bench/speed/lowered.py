"""Lowers the project's CPU records for TenSet-MLP: a file of features a task, and one log of the same programs."""

from __future__ import annotations

import sys
import threading
from itertools import compress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tenset_loop import statement_features
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.jobs.workloads import training_model
from tkd_agent.measure.pool import WorkerPool
from tkd_core.records.logs import Record, by_task, encode_records, read_logs
from tkd_core.system.files import write_file


def main(folder: Path) -> None:
    (work := folder / "work").mkdir(parents=True, exist_ok=True)
    with WorkerPool(work, "cpu", None, threading.Event()) as workers:
        tasks = {
            t.key: t
            for t in distinct_tasks(workers, store_networks(["training workloads"], [training_model()], {}, work))
        }
    records = read_logs(sorted(Path(__file__).parents[2].glob("data/*.json.gz"))).records
    lowered: list[Record] = []
    for number, group in enumerate(tqdm([g for g in by_task(records) if g[0].task in tasks], mininterval=10)):
        path = folder / f"{number:03}.npz"
        if not path.exists():
            features = statement_features(tasks[group[0].task], group[0].device, [record.program for record in group])
            np.savez(work / "draft.npz", features=features, latencies=[record.latency for record in group])
            (work / "draft.npz").replace(path)
        lowered += compress(group, np.load(path)["features"].any(axis=(1, 2)))
    write_file(folder / "records.json", encode_records(lowered))
    print(f"{len(lowered):,} of {len(records):,} records, of {len({record.task for record in lowered})} tasks")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
