"""Checks and times TKD's networks on this machine's GPU, beside PyTorch, ONNX Runtime and TensorRT where they exist.

It needs Python 3.8, NumPy, a C compiler and the CUDA toolkit. It runs from the folder that pack.py wrote, and leaves
table.md and records.json, an Ansor log, in --out. The same command goes on from where it stopped.
The exit code is 1 if any numbers are wrong or a network fails, and 2 if there is no device.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Dict, Iterator, List

from apart import Runner
from linking import kernels_of, link_network, run_network
from packed import HERE, Gpu, Stored
from rivals import RIVALS
from tkd_agent.graph.executable import CUDA, OPENCL
from tkd_core.errors import InputError, gist
from trials import RIGHT, WRONG, Trials

_NETWORK_SECONDS, _RIVAL_SECONDS = 600, 1200  # TensorRT tunes too
_FAULTS = "WRONG", "FAILED"


class Check:
    """It fills the table a column at a time, from the cheapest, so that a run which is cut short has whole columns."""

    def __init__(self, pack: Stored, gpu: Gpu, out: Path) -> None:
        self._pack, self._gpu, self._runner = pack, gpu, Runner()
        (kept := out / f".{pack['digest']}-{gpu.platform.backend}").mkdir(parents=True, exist_ok=True)
        self.trials, self._file = Trials(gpu, pack["kernels"], kept / "trials", self._runner), kept / "cells.json"
        self._cells: Dict[str, str] = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._counts = {"First pick" if count == 1 else f"Best of {count}": count for count in pack["counts"]}
        self._rivals = list(RIVALS) if gpu.platform.backend == CUDA else []

    def run(self, networks: List[Stored], end: float) -> None:
        first, *later = self._counts
        for column in (first, *self._rivals, *later):
            for network in networks:
                key = f"{network['name']} {network['dtype']} {column}"
                if key in self._cells:
                    continue
                count = self._counts.get(column, 1)
                if time.monotonic() > end or (count > 1 and not self.trials.measure(kernels_of(network), count, end)):
                    return
                self._cells[key] = self._rival(network, column) if column in RIVALS else self._ours(network, count)
                print(f"{key}: {self._cells[key]}", flush=True)
                self._file.write_text(json.dumps(self._cells))

    def _ours(self, network: Stored, count: int) -> str:
        path = self._gpu.work / f"{network['name']}-{network['dtype']}-{count}.so"
        try:
            link_network(network, self._gpu, self.trials, count, path)
            fault, error, ms = self._runner.call(_NETWORK_SECONDS, run_network, path, network)
        except (RuntimeError, TimeoutError) as failure:
            return f"FAILED: {gist(failure)}"
        finally:
            path.unlink(missing_ok=True)
        return f"WRONG: {fault}" if fault else f"{ms:.3f} (right to {error:.0e})"

    def _rival(self, network: Stored, name: str) -> str:
        with closing(Runner()) as runner:
            try:
                return f"{runner.call(_RIVAL_SECONDS, RIVALS[name], network):.3f}"
            except (RuntimeError, TimeoutError) as failure:
                return f"none: {gist(failure)[:60]}"

    def table(self, networks: List[Stored]) -> Iterator[str]:
        columns = [*self._counts, *self._rivals]
        yield f"{self._gpu.limits.name}, as `{self._gpu.target}`, with candidates for the {self._pack['device']}."
        yield from ("Each cell is a whole call's milliseconds, with the copies to and from the host.", "")
        yield from (f"| Network | Precision | {' | '.join(columns)} |", "|---" * (2 + len(columns)) + "|")
        for network in networks:
            cells = (self._cells.get(f"{network['name']} {network['dtype']} {each}", "not reached") for each in columns)
            yield f"| {network['name']} | {network['dtype']} | {' | '.join(cells)} |"
        outcomes = self._outcomes()
        right, wrong, tried = outcomes[RIGHT], outcomes[WRONG], sum(outcomes.values())
        failed = tried - right - wrong
        yield f"\nOf {tried} kernels, {right} are right, {wrong} are wrong, and {failed} failed to build or run."

    def kernel_table(self) -> Iterator[str]:
        yield from ("", "| Kernel | Tried | The first's ms | The best's ms | Its GFLOP/s |", "|---|---|---|---|---|")
        for key, kernel in self._pack["kernels"].items():
            (first, _), (best, _) = (self.trials.best(key, count) for count in (1, kernel["candidates"]))
            if best < math.inf:
                tried, rate = len(self.trials.done[key]), kernel["operations"] / best / 1e9
                yield f"| {kernel['name']} | {tried} | {first * 1e3:.4f} | {best * 1e3:.4f} | {rate:.1f} |"

    def _outcomes(self) -> Counter[int]:
        return Counter(trial.outcome for some in self.trials.done.values() for trial in some.values())

    @property
    def has_faults(self) -> bool:
        """A few kernels may be too large for a device, but not most."""
        outcomes = self._outcomes()
        most_failed = sum(outcomes.values()) > 2 * outcomes[RIGHT]
        return outcomes[WRONG] > 0 or most_failed or any(cell.startswith(_FAULTS) for cell in self._cells.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=[CUDA, OPENCL], default=CUDA)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no more work starts")
    parser.add_argument("--dtype", choices=["float32", "float16"], help="only this precision")
    parser.add_argument("--candidates", type=int, help="leave out the columns that try more of a task's")
    given, pack = parser.parse_args(), json.loads((HERE / "pack.json").read_text())
    pack["counts"] = [count for count in pack["counts"] if count <= max(given.candidates or count, 1)]
    with tempfile.TemporaryDirectory() as work:
        try:
            gpu = Gpu(given.target, Path(work))
        except InputError as error:
            print(error, file=sys.stderr)
            return error.exit_code
        dtypes = {"float32", "float16"} if gpu.limits.has_half else {"float32"}
        networks = [
            each for each in pack["networks"] if each["dtype"] in dtypes and given.dtype in (None, each["dtype"])
        ]
        check = Check(pack, gpu, given.out)
        try:
            check.run(networks, time.monotonic() + 60 * given.minutes)
        except KeyboardInterrupt:
            print("stopped; the same command goes on from here", file=sys.stderr)
        print("\n".join(["", *check.table(networks)]))
        (given.out / "table.md").write_text("\n".join([*check.table(networks), *check.kernel_table(), ""]))
        (given.out / "records.json").write_text("\n".join([*check.trials.records(), ""]))
    return int(check.has_faults)


if __name__ == "__main__":
    sys.exit(main())
