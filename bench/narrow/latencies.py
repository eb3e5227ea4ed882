"""TKD in int8 and in bfloat16, beside ONNX Runtime and OpenVINO on the same files, and beside its own float32.

Every TKD library is one whole `tkd tune` from an empty state. Keep the machine idle; a stopped run resumes.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path
from typing import Dict, List, Tuple

import numpy as np
from quantising import ARRAYS, MODEL, NETWORKS, pictures, prepare_both

from headline import Row, print_table, tune
from runtimes import take_turns
from tkd_agent.runtime.binding import Library
from tkd_core.jobs.results import read_result
from tkd_core.system.sessions import open_session

INT8, METASCHEDULE, FLOAT32, BFLOAT16 = "TKD", "TKD on MetaSchedule", "TKD in float32", "TKD in bfloat16"
RUNTIME, OPENVINO, OPENVINO_BFLOAT16 = "ONNX Runtime", "OpenVINO", "OpenVINO in bfloat16"
OPENVINO_MIXED = "OpenVINO, with bfloat16 for the rest"

_LIBRARY = "libmodel.so"
_PICTURES = 200


def budget(minutes: float) -> List[object]:
    return ["--minutes", minutes] if minutes else ["--trials", 0]


def measure(name: str, given: argparse.Namespace) -> Row:
    folder = given.out / name
    prepare_both(name, given.models, folder)
    floats, integers = folder / "float32", folder / "int8"

    def job(python: str, source: Path, label: str, minutes: float, *options: str) -> Path:
        return tune(python, source / MODEL, source / f"{label}-{minutes:g}", [*budget(minutes), *options])

    jobs = {
        INT8: job(sys.executable, integers, "ansor", given.minutes),
        FLOAT32: job(sys.executable, floats, "ansor", given.minutes),
    }
    peers: Dict[str, Tuple[str, Path]] = {RUNTIME: ("onnxruntime", integers), OPENVINO: ("openvino", integers)}
    if given.metaschedule:
        jobs[METASCHEDULE] = job(given.metaschedule, integers, "metaschedule", given.other_minutes)
    if given.bfloat16:
        jobs[BFLOAT16] = job(sys.executable, floats, "bfloat16", given.other_minutes, "--dtype", "bfloat16")
        peers.update(
            {OPENVINO_MIXED: ("openvino_bfloat16", integers), OPENVINO_BFLOAT16: ("openvino_bfloat16", floats)}
        )
    entrants = {label: ("native", out / _LIBRARY) for label, out in jobs.items()}
    entrants.update((label, (runtime, source / MODEL)) for label, (runtime, source) in peers.items())
    own = dict.fromkeys((FLOAT32, BFLOAT16, OPENVINO_BFLOAT16), floats / ARRAYS)
    return Row(name, take_turns(entrants, integers / ARRAYS, given.turns, 0.12, own, is_narrow=True), jobs)


def report(rows: List[Row]) -> None:
    labels = list(rows[0].timed)
    times = [[row.network, *(f"{row.ms(each):.2f}" if each in row.timed else "" for each in labels)] for row in rows]
    print_table(["ms", *labels], times)

    pairs = [(INT8, other) for other in (RUNTIME, OPENVINO, OPENVINO_MIXED, FLOAT32)] + [(BFLOAT16, OPENVINO_BFLOAT16)]
    pairs = [pair for pair in pairs if all(set(pair) <= row.timed.keys() for row in rows)]
    ratios = {row.network: [row.over(*pair) for pair in pairs] for row in rows}
    ratios["geometric mean"] = list(map(statistics.geometric_mean, zip(*ratios.values())))
    cells = [[name, *(f"{each:.2f}" for each in some)] for name, some in ratios.items()]
    print_table(["", *(" over ".join(pair) for pair in pairs)], cells)

    def job(row: Row, label: str) -> List[str]:
        out, result = row.jobs[label], read_result(row.jobs[label])
        sizes = (f"{path.stat().st_size / 1e6:.2f}" for path in (out.with_name(MODEL), out / _LIBRARY))
        spent = (out / "seconds").read_text(), str(result.trials), f"{result.tasks_tuned} of {result.tasks}"
        return [row.network, label, *spent, *sizes]

    heading = "Network", "Job", "Seconds", "Trials", "Tasks tuned", "ONNX file, MB", "Library, MB"
    print_table(heading, [job(row, label) for row in rows for label in row.jobs])


def agreement(job: Path) -> None:
    """Counts the pictures on which two runs of a classifier give the same top class."""
    model, library = str(job.with_name(MODEL)), Library(job / _LIBRARY)
    sessions = {"optimised": open_session(model, 2), "plain": open_session(model, 2, optimised=False)}
    (given,) = sessions["plain"].get_inputs()
    inputs = [{given.name: picture} for picture in pictures(given.shape, _PICTURES, seed=2)]
    tops = {name: np.array([each.run(None, x)[0].argmax() for x in inputs]) for name, each in sessions.items()}
    tops["TKD"] = np.array([library(x)[0].argmax() for x in inputs])
    pairs = ("optimised", "plain"), ("TKD", "optimised"), ("TKD", "plain")
    print_table([" and ".join(pair) for pair in pairs], [[str((tops[a] == tops[b]).sum()) for a, b in pairs]])
    print(f"Those are of {_PICTURES} pictures, in which the optimised run sees {len(set(tops['optimised']))} classes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, help="a folder with fastestdet.onnx, without which that network is left out")
    add("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    add("--minutes", type=float, default=5, help="of the jobs in int8 and in float32; 0 is --trials 0 (default: 5)")
    add("--other-minutes", type=float, default=0, help="of the next two options' jobs (default: 0)")
    add("--metaschedule", metavar="PYTHON", help="also tune in int8 with that environment's engine")
    add("--bfloat16", action="store_true", help="also compare in bfloat16, which the processor must have")
    add("--turns", type=int, default=31)
    add("--out", type=Path, default=Path("build/narrow"), help="delete it to tune again")
    given = parser.parse_args()
    rows = [measure(name, given) for name in given.networks if given.models or name != "fastestdet"]
    print(read_result(rows[0].jobs[INT8]).target, end="\n\n")
    report(rows)
    for row in rows:
        if row.network == "resnet18":
            agreement(row.jobs[INT8])


if __name__ == "__main__":
    main()
