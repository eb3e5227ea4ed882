"""The most memory that `tkd tune` holds at once, over all of its processes: command, host, trainer, agent and workers.

Memory is the sum of the processes' proportional set sizes. So it counts mapped files, and counts a shared page once.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

_SAMPLE_SECONDS = 0.05
# Layers and their width. Either way the weights take 400 MB.
LARGE_MODELS = {"deep-400mb": (24, 2048), "wide-400mb": (1, 10000)}


class Peak(NamedTuple):
    total: int
    by_role: Dict[str, int]


def write_dense_model(path: Path, layers: int, width: int) -> None:
    rng, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(layers):
        matrix = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        weights.append(numpy_helper.from_array(matrix, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"p{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"p{layer}"], [f"x{layer + 1}"]))
    given, result = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (1, width)) for n in (0, layers))
    graph = helper.make_graph(nodes, "dense", [given], [result], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), str(path))


def environment_of(baseline: Optional[Path]) -> Dict[str, Dict[str, str]]:
    """Returns the variables under which each version runs: this one, and that of the checkout `baseline`."""
    versions = {"this one": dict(os.environ)}
    if baseline:
        parts = (str(baseline.resolve() / part) for part in ("core", "agent", "export", "host"))
        versions["baseline"] = {**os.environ, "PYTHONPATH": os.pathsep.join(parts)}
    return versions


def _role(process: psutil.Process) -> str:
    line = " ".join(process.cmdline())
    roles = {"tkd_agent.": "workers", "tkd_agent": "agent", "trainer": "trainer", "tkd_host": "command"}
    return next((role for word, role in roles.items() if word in line), "compiler")


def watch(command: List[str], environment: Dict[str, str]) -> Dict[str, Peak]:
    """Runs the command, and returns the peak of each phase that its progress lines name."""
    peaks: Dict[str, Peak] = {}
    lines = ["starting"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stderr
        threading.Thread(target=lines.extend, args=[run.stderr], daemon=True).start()
        while run.poll() is None:
            sizes: Counter[str] = Counter()
            with suppress(psutil.Error):
                for process in [root := psutil.Process(run.pid), *root.children(recursive=True)]:
                    with suppress(psutil.Error):
                        sizes[_role(process)] += process.memory_full_info().pss
            latest = next(line for line in reversed(lines) if not line.startswith("note"))
            phase, now = latest.split(",")[0].strip(), Peak(sum(sizes.values()), dict(sizes))
            peaks[phase] = max(peaks.get(phase, now), now, key=lambda peak: peak.total)
            time.sleep(_SAMPLE_SECONDS)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(lines[-5:])}")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["build/resnet18.onnx", *LARGE_MODELS], help="names, or files")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit, which is measured too")
    parser.add_argument("--phases", action="store_true", help="show each phase, and who holds the memory")
    parser.add_argument("--work", type=Path, default=Path("build/limits"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    versions = environment_of(given.baseline)
    print("| Model | Version | Peak, GB | While | Tasks tuned |\n|---|---|---|---|---|")
    for name in given.models:
        model = given.work / f"{name}.onnx" if name in LARGE_MODELS else Path(name)
        if name in LARGE_MODELS and not model.exists():
            write_dense_model(model, *LARGE_MODELS[name])
        for version, environment in versions.items():
            with tempfile.TemporaryDirectory(dir=given.work) as out:
                options = "--out", out, "--trials", str(given.trials)
                peaks = watch([sys.executable, "-m", "tkd_host", "tune", str(model), *options], environment)
                result = json.loads(Path(out, "result.json").read_text())
            phase = max(peaks, key=lambda phase: peaks[phase].total)
            tuned = f"{result['tasks_tuned']} of {result['tasks']}"
            print(f"| {model.stem} | {version} | {peaks[phase].total / 1e9:.2f} | {phase} | {tuned} |", flush=True)
            for phase, peak in peaks.items() if given.phases else ():
                holders = ", ".join(f"{role} {size / 1e6:.0f}" for role, size in peak.by_role.items())
                print(f"    {phase}: {peak.total / 1e6:.0f} MB ({holders})", flush=True)


if __name__ == "__main__":
    main()
