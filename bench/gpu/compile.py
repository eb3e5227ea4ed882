"""Compiles the benchmark networks with NVRTC for a TX2, in both precisions, and reads what ptxas reports.

It takes each task's first programs, in every algorithm, and each fixed kernel. Nothing runs. A kernel that does not
compile ends the command. CUDA_HOME chooses the toolkit, and it resumes from --work.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import re
from functools import partial
from pathlib import Path
from typing import List, NamedTuple, Optional

from msgspec.structs import replace
from tqdm import tqdm

from picks import NETWORKS, PORTABLE, TX2, builders, candidates, distinct_calls, first_algorithms, model_file
from tkd_agent.engines.protocol import Decision, Task, load_compiler
from tkd_agent.frontend.simplify import simplified
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.planner import make_plan
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.runtime import nvrtc
from tkd_agent.runtime.cuda_text import cuda_text
from tkd_core.system.files import write_file

# From NVIDIA's table for compute capability 6.2. On purpose, the agent's own limits are not used.
_ARCHITECTURE, _THREADS, _REGISTERS, _SHARED_BYTES = 62, 1024, 32768, 48 << 10


class Report(NamedTuple):
    threads: int
    registers: int
    shared_bytes: int
    local_bytes: int  # spilled, or an array that is not in registers

    @property
    def can_launch(self) -> bool:
        """A block takes its registers in eights, and its warps in fours."""
        registers = (self.registers + -self.registers % 8) * (self.threads + -self.threads % 128)
        return self.threads <= _THREADS and registers <= _REGISTERS and self.shared_bytes <= _SHARED_BYTES


def reports_of(work: Path, count: int, function: str, task: Optional[Task]) -> List[Report]:
    reports = []
    for candidate in candidates(PORTABLE, count, function, task):
        text = cuda_text(candidate.text, candidate.code.launches)
        kept = work / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.report"
        if not kept.exists():
            _, log = nvrtc.compile_with_log(text, _ARCHITECTURE, "--ptxas-options=-v")
            assert "registers" in log, "this NVRTC passes on no report; use 11.1 or later"
            units = "registers", "bytes smem", "bytes stack frame"
            counts = [max(map(int, re.findall(rf"(\d+) {unit}", log)), default=0) for unit in units]
            write_file(kept, json.dumps(counts).encode())
        threads = max(math.prod(launch.block) for launch in candidate.code.launches)
        reports.append(Report(threads, *json.loads(kept.read_text())))
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="names, or ONNX files")
    parser.add_argument("--programs", type=int, default=8, help="of each task")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"))
    given, compiler = parser.parse_args(), load_compiler()
    (work := given.work.resolve() / compiler.name()).mkdir(parents=True, exist_ok=True)
    (work.parent / "reports").mkdir(exist_ok=True)
    print(f"NVRTC {nvrtc.version(_ARCHITECTURE)}, the {compiler.name()} engine, {TX2.target}")
    print("| Network | Precision | Tasks | Kernels | Spill | Cannot launch | Launches a call | Untuned |")
    with builders() as pool:
        for name in given.networks:
            model, shapes = model_file(name, work.parent)
            for dtype in (None, "float16"):
                network = replace(store_networks([name], [model.read_bytes()], shapes, work)[0], dtype=dtype)
                artifacts = Artifacts.beside(network, PORTABLE)
                extraction, plan = make_plan(network, PORTABLE, artifacts), artifacts.read_plan()
                calls = distinct_calls(plan)
                functions, tasks = (
                    [plan.functions[c.function] for c in calls],
                    [plan.tasks.get(c.task or "") for c in calls],
                )
                found = pool.map(partial(reports_of, work.parent / "reports", given.programs), functions, tasks)
                with simplified(network, TX2) as plain:
                    untuned = compiler.lower_untuned(plain, TX2, str(work / "untuned")).steps
                reports = [each for some in tqdm(found, name, len(calls), leave=False, disable=None) for each in some]
                first = plan.calls(Decision(first_algorithms(extraction, PORTABLE), {}))
                cells = [name, dtype or "float32", len(extraction.tasks), len(reports)]
                cells += [sum(each.local_bytes > 0 for each in reports), sum(not each.can_launch for each in reports)]
                cells += [sum(call.function not in plan.reshapes for call in first)]
                cells += [sum(len(step.code.launches) for step in untuned if step.code)]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
