"""Adapts the shipped CPU teacher to a second, weaker device: this x86 machine, held to one core and 128-bit vectors.

Every latency is really measured. The student learns from the training workloads, and is judged on random
programs of a network that neither it nor its teacher has seen. Keep the machine idle; a stopped run resumes.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Sequence

import numpy as np

import tkd_host
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_host.learning.distiller import SHIPPED_TEACHERS

WEAKER = "--target", "llvm -mcpu=x86-64-v2", "--threads", 1
SEEDS = range(3)


def _adapt(out: Path, *arguments: object) -> Path:
    if not out.exists():
        command = [sys.executable, "-m", "tkd_host", "adapt", "--out", out, *arguments]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return out


def _row(name: str, models: Sequence[Path], test: Path) -> str:
    figures = [tkd_host.evaluate(model, test) for model in models]
    assert not any(each.seen_tasks for each in figures), "a test task was trained on"
    means = np.mean([(each.top1, each.top5, each.tau) for each in figures], axis=0)
    return f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", type=Path, metavar="MODEL.onnx", help="whose tasks the models are judged on")
    parser.add_argument("--out", type=Path, default=Path("build/weaker"))
    arguments = parser.parse_args()
    folder = arguments.out
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    _adapt(folder / "test.onnx", arguments.network, "--ratio", 0.5, "--sampler", "random", *WEAKER)
    adapted = _adapt(folder / "adapted.onnx", *WEAKER)
    test, labels = folder / "test.records.json", folder / "adapted.records.json"
    rows = {"The teacher alone": [SHIPPED_TEACHERS["cpu"]], "The shipped student": [SHIPPED_STUDENTS["cpu"]]}
    for transfer in ("scratch", "finetune"):  # on the very measurements that the adapted student got
        options = "--replay", labels, "--ratio", 1, "--sampler", "random", "--transfer", transfer
        rows[f"`{transfer}`"] = [_adapt(folder / f"{transfer}-{seed}.onnx", *options, "--seed", seed) for seed in SEEDS]
    rows["`tkd adapt`"] = [adapted]

    print(f"{tkd_host.summarize(labels).valid} labels; judged on {tkd_host.summarize(test).valid} programs\n")
    print("| | top-1 | top-5 | tau |\n|---|---|---|---|")
    print(*(_row(name, models, test) for name, models in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
