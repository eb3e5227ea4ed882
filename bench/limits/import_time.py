"""How the time to import a model grows with its nodes, on a chain of MatMul and Tanh. Keep the machine idle.

Importing is what a builder does before the search: it plans the network, and compiles it untuned.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Tuple

from memory import write_dense_model
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.preparing import compile_untuned, extract, store_networks
from tkd_agent.measure.pool import WorkerPool

_WIDTH = 32


def import_seconds(workers: WorkerPool, nodes: int) -> Tuple[float, float]:
    """Returns the seconds to plan the chain, and those to compile it untuned."""
    with tempfile.TemporaryDirectory(dir=workers.folder) as folder:
        write_dense_model(model := Path(folder, "chain.onnx"), nodes // 2, _WIDTH)
        start = time.perf_counter()
        (network,) = store_networks(["chain"], [model.read_bytes()], {}, Path(folder))
        facts = network, workers.device, Artifacts.beside(network, workers.device)
        workers.build(lambda builder: extract(builder, *facts))
        planned = time.perf_counter()
        workers.build(lambda builder: compile_untuned(builder, *facts))
        return planned - start, time.perf_counter() - planned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, WorkerPool(Path(folder), "cpu", None, threading.Event()) as workers:
        import_seconds(workers, 2)  # what a builder does only once would flatter the ratio
        turns = [[import_seconds(workers, nodes) for nodes in given.nodes] for _ in range(given.turns)]
    print(f"The {workers.engine} engine, medians of {given.turns} turns\n")
    print("| Nodes | Planning, s | Untuned library, s | Both, s | Over the first |\n|---|---|---|---|---|")
    totals = [statistics.median(map(sum, times)) for times in zip(*turns)]
    for nodes, times, total in zip(given.nodes, zip(*turns), totals):
        planning, untuned = map(statistics.median, zip(*times))
        print(f"| {nodes} | {planning:.2f} | {untuned:.2f} | {total:.2f} | {total / totals[0]:.1f} |")


if __name__ == "__main__":
    main()
