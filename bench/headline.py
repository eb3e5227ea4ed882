"""The headline table: TKD beside ONNX Runtime, OpenVINO, ncnn and MNN, in float32 on the same threads.

Every TKD library is one whole `tkd tune` from an empty state. Keep the machine idle; a stopped run resumes.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import onnx

import networks
from runtimes import PEERS, Timed, take_turns
from tkd_agent.frontend.folding import sized
from tkd_agent.frontend.inputs import save_arrays
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.measure.in_network import described_kernels, profile_libraries
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.roofline import Peak
from tkd_agent.verify.compare import first_case
from tkd_core.jobs.results import read_report, read_result, report_paths

BUILT = "resnet18", "mobilenet-v2", "mobilenet-v3", "minilm", "unet"
PUBLIC = "fastestdet", "ultraface_rfb320"
TUNED, FIRST_PICKS, METASCHEDULE = "TKD", "TKD, --trials 0", "TKD on MetaSchedule"

_LIBRARY, _MODEL, _ARRAYS, _INPUTS = "libmodel.so", "model.onnx", "arrays.npz", "inputs.npz"
_TOKENS = 1, 128
_PROBES = 10


class Row(NamedTuple):
    """One network's timing."""

    network: str
    timed: Dict[str, Timed]
    jobs: Dict[str, Path]  # the folder of each of TKD's entrants

    def ms(self, entrant: str) -> float:
        return float(np.median(self.timed[entrant].medians))

    def over(self, entrant: str, other: str) -> float:
        """Neighbouring turns meet the same machine, so this is the median of their ratios."""
        return float(np.median(self.timed[entrant].medians / self.timed[other].medians))

    @property
    def best_peer(self) -> str:
        return min(PEERS.keys() & self.timed.keys(), key=self.ms)


def prepare(name: str, models: Path, folder: Path) -> None:
    """Writes the model with fixed shapes and with no weight among its inputs, so that every runtime may fold them."""
    if (folder / _ARRAYS).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    content = networks.NETWORKS[name]() if name in BUILT else (models / f"{name}.onnx").read_bytes()
    (network,) = store_networks([name], [content], {"": _TOKENS} if name == "minilm" else {}, folder)
    model = sized(network)
    onnx.load_external_data_for_model(model, str(folder))
    onnx.save(model, folder / _MODEL)
    inputs, outputs = first_case(network, 0)
    save_arrays(folder / _INPUTS, inputs)
    save_arrays(folder / _ARRAYS, {**inputs, "": outputs[0]})


def tune(python: str, model: Path, out: Path, options: Sequence[object]) -> Path:
    """Runs one job, unless an earlier run has, and notes how long the whole command took."""
    if not (out / "seconds").exists():
        print(out, file=sys.stderr)
        shutil.rmtree(out, ignore_errors=True)
        start = time.monotonic()
        command = [python, "-m", "tkd_host", "tune", model, "--out", out, *options]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        (out / "seconds").write_text(f"{time.monotonic() - start:.1f}")
    return out


def measure(name: str, given: argparse.Namespace) -> Row:
    folder = given.out / name
    prepare(name, given.models, folder)
    model, budget = folder / _MODEL, ["--minutes", given.minutes] if given.minutes else ["--trials", 0]
    jobs = {FIRST_PICKS: tune(sys.executable, model, folder / "ansor-0", ["--trials", 0])}
    for seed in range(given.seeds):
        out = folder / f"ansor-{given.minutes:g}-{seed}" if given.minutes else jobs[FIRST_PICKS]
        jobs[f"{TUNED}, seed {seed}" if seed else TUNED] = tune(sys.executable, model, out, [*budget, "--seed", seed])
    if given.metaschedule:
        jobs[METASCHEDULE] = tune(given.metaschedule, model, folder / f"metaschedule-{given.minutes:g}", budget)
    entrants = {label: ("native", out / _LIBRARY) for label, out in jobs.items()}
    entrants.update((label, (runtime, model)) for label, runtime in PEERS.items())
    return Row(name, take_turns(entrants, folder / _ARRAYS, given.turns, seconds=0.12), jobs)


def measure_peak(folder: Path) -> Tuple[str, Peak]:
    """Returns the device's description, and the best rates that its probes reach just now."""
    with WorkerPool(folder, "cpu", None, threading.Event()) as workers:
        for _ in range(_PROBES):
            workers.measure_peak(64 << 20)
        return f"{workers.device.name}, {workers.device.cores} threads", workers.peak


def floor_ms(library: Path, peak: Peak) -> float:
    """The least for the library's own arithmetic, or for reading its weights once, whichever is more."""
    operations = sum(kernel.operations for kernel in described_kernels(library) or ())
    return 1e3 * max(operations / peak.operations, library.stat().st_size / peak.weight_bytes)


def profiled_share(job: Path) -> float:
    """Returns the sum of a library's kernels over the time of a whole call."""
    (profile,) = profile_libraries([str(job / _LIBRARY)], str(job.with_name(_INPUTS)), seconds=1)
    return sum(kernel.ms or 0 for kernel in profile.kernels) / profile.latency_ms


def estimated_share(job: Path) -> Optional[float]:
    """Returns the last latency on a job's progress line over the one in its result."""
    profile = read_report(report_paths(job, tuning=True)[0]).account
    estimate = profile.moments[-1].latency_ms if profile else None
    return estimate / read_result(job).latency_ms if estimate else None


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(*(f"| {' | '.join(cells)} |" for cells in (heading, ["---"] * len(heading), *rows)), "", sep="\n")


def report(rows: List[Row], peak: Peak) -> None:
    ours = list(rows[0].jobs)
    latencies = [[f"{row.ms(each):.2f}" if each in row.timed else "" for each in (*PEERS, *ours)] for row in rows]
    print_table(["ms", *PEERS, *ours], [[row.network, *cells] for row, cells in zip(rows, latencies)])

    ratios = [[row.over(each, row.best_peer) for each in ours] for row in rows]
    named = [
        *zip((row.network for row in rows), ratios),
        ("geometric mean", map(statistics.geometric_mean, zip(*ratios))),
    ]
    print_table(["Over the best peer", *ours], [[name, *(f"{each:.2f}" for each in some)] for name, some in named])

    def sizes(row: Row) -> List[str]:
        library = row.jobs[TUNED] / _LIBRARY
        resident = [f"{row.timed[each].resident_bytes / 1e6:.0f}" for each in (TUNED, row.best_peer)]
        stored = f"{library.stat().st_size / 1e6:.1f}"
        return [row.network, f"{floor_ms(library, peak):.2f}", stored, resident[0], f"{resident[1]}, {row.best_peer}"]

    def tuning(row: Row, entrant: str) -> List[str]:
        job = row.jobs[entrant]
        shares = row.over(entrant, FIRST_PICKS), profiled_share(job), estimated_share(job)
        spent = (job / "seconds").read_text(), str(read_result(job).trials)
        return [row.network, entrant, *spent, *(f"{share:.2f}" if share else "" for share in shares)]

    print_table(["TKD", "Floor, ms", "Library, MB", "Process, MB", "The best peer's"], list(map(sizes, rows)))
    heading = "Seconds", "Trials", "Over --trials 0", "Kernels over a call", "Last estimate over the result"
    print_table(["Network", "Job", *heading], [tuning(row, entrant) for row in rows for entrant in ours])
    print(f"The peaks are {peak.operations / 1e9:.0f} GFLOP/s, and {peak.weight_bytes / 1e9:.0f} GB/s of weights.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, help=f"a folder with {' and '.join(f'{name}.onnx' for name in PUBLIC)}")
    add("--networks", nargs="+", choices=BUILT + PUBLIC, help="(default: all, or all but those two without --models)")
    add("--minutes", type=float, default=5, help="of each job; 0 is --trials 0 (default: 5)")
    add("--seeds", type=int, default=1)
    add("--metaschedule", metavar="PYTHON", help="also tune with that environment's engine")
    add("--turns", type=int, default=31)
    add("--out", type=Path, default=Path("build/headline"), help="delete it to tune again")
    given = parser.parse_args()
    if not given.models and set(PUBLIC) & set(given.networks or ()):
        parser.error("that network is a public file; give its folder with --models")

    rows, peaks = [], []
    for name in given.networks or (BUILT + PUBLIC if given.models else BUILT):
        rows.append(measure(name, given))
        device, peak = measure_peak(given.out)  # a shared machine has slow spells, so one moment does not give its peak
        peaks.append(peak)
    print(f"{device}\n")
    report(rows, Peak(*map(max, zip(*peaks))))


if __name__ == "__main__":
    main()
