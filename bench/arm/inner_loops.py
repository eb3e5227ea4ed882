"""The inner loops of each network's heaviest kernels, as `tkd compile --board` builds them, in llvm-mca's models.

With --training it takes the training workloads, on which the rules for Arm's tilings were chosen.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Iterator, Optional, Tuple

from msgspec.structs import replace

from mca import InnerLoop, inner_loop
from tkd_agent.compile.pool import CompilingPool
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import build_order, list_orders
from tkd_agent.jobs.preparing import GRAPH_SECONDS, extract, store_networks
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.workloads import training_model
from tkd_agent.search.tuner import Tuner
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.known_boards import BOARDS

GOAL = 0.85


def heaviest_loops(
    name: str, model: bytes, board: str, count: int, dtype: Optional[str] = None
) -> Iterator[Tuple[str, InnerLoop]]:
    """Yields the tasks that have the most arithmetic in the network, each with the inner loop of its first pick."""
    link = StandaloneLink(SHIPPED_STUDENTS["cpu"].read_bytes(), lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        (network,) = store_networks([name], [model], {"": (1, 128)} if name == "minilm" else {}, Path(folder))
        network = replace(network, dtype=dtype)
        with CompilingPool(Path(folder), "cpu", None, threading.Event(), 0, BOARDS[board]) as workers:
            device, artifacts = workers.device, Artifacts.beside(network, workers.device)
            extraction = workers.build(lambda builder: extract(builder, network, device, artifacts))
            decision, plan = Tuner(workers, extraction, link).decide(-math.inf), artifacts.read_plan()
            work: Counter[str] = Counter()
            for call in plan.calls(decision):
                if call.task and len(plan.tasks[call.task].arguments) > 2:  # unlike a pool, which multiplies nothing
                    work[call.task] += plan.tasks[call.task].operations
            orders = {order.task: order for order in list_orders(artifacts, decision)}
            for key, _ in work.most_common(count):
                facts = artifacts, device, orders[key], folder
                built = workers.build(lambda one: one.call(build_order, *facts, timeout=GRAPH_SECONDS))  # noqa: B023
                (main,) = (each for each in plan.tasks[key].computation if each.reduction)
                yield f"{main.spatial} by {main.reduction}", inner_loop(Path(built.code.path), BOARDS[board].processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--boards", nargs="+", default=["tx2", "pi4", "pi5"])
    parser.add_argument("--kernels", type=int, default=10)
    parser.add_argument("--dtype")
    parser.add_argument(
        "--each", action="store_true", help="list the kernels, and the code of those that miss the goal"
    )
    given = parser.parse_args()
    models = {"training": training_model()} if given.training else {}
    models.update((path.stem, path.read_bytes()) for path in given.models)
    print(f"| Network | Processor | At {GOAL:.0%} | Lowest | Median | By lane | Registers, median | With a spill |")
    print("|---" * 8 + "|")
    for name, model in models.items():
        for board in given.boards:
            named = list(heaviest_loops(name, model, board, given.kernels, given.dtype))
            for shape, loop in named if given.each else ():
                print(f"    {shape}: {loop.share:.0%}, {len(loop.instructions)} instructions, {loop.spills} spills")
                if loop.share < GOAL:
                    print(f"        {dict(Counter(line.split()[0] for line in loop.instructions))}")
            shares, by_lane, registers, spills, _ = zip(*(loop for _, loop in named))
            cells = (
                name, BOARDS[board].processor, f"{sum(share >= GOAL for share in shares)} of {len(shares)}",
                f"{min(shares):.1%}", f"{statistics.median(shares):.0%}", f"{statistics.fmean(by_lane):.0%}",
                f"{statistics.median(registers):.0f}", str(sum(map(bool, spills))),
            )  # fmt: skip
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
