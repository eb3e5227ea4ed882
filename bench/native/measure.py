"""The native runtime: its latency beside TVM's executor, beside a busy process, its start, and the cost of a call.

It needs the Ansor engine and OpenVINO. Keep the machine idle.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from libraries import ARRAYS, FOR_EXECUTOR, NATIVE, make_libraries
from runtimes import take_turns
from tkd_agent.jobs.standalone import tune_alone
from tkd_agent.running import load_library
from tkd_agent.runtime.toolchain import SOURCES
from tkd_core.system.sessions import open_session

HERE = Path(__file__).resolve().parent
NETWORKS = "resnet18", "mobilenet-v2", "mobilenet-v3", "minilm"


def prepared(name: str, out: Path) -> Path:
    """The network's folder, with its model and its libraries."""
    folder = out / name
    if not (folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, HERE.parent / "networks.py", name, folder / "model.onnx"], check=True)
    make_libraries(folder / "model.onnx", {"": (1, 128)} if name == "minilm" else {}, folder)
    return folder


def quiet(out: Path) -> None:
    print("| ms | libmodel.so | the same, loaded by TVM | TVM's executor | native over executor, in a turn |")
    for name in NETWORKS:
        folder = prepared(name, out)
        entrants = {
            "native": ("native", folder / NATIVE),
            "loaded": ("tvm", folder / NATIVE),
            "executor": ("tvm", folder / FOR_EXECUTOR),
        }
        times = take_turns(entrants, folder / ARRAYS, turns=25, seconds=0.3)
        medians = {entrant: times[entrant].medians for entrant in entrants}
        low, middle, high = np.percentile(medians["native"] / medians["executor"], [25, 50, 75])
        cells = " | ".join(f"{np.median(each):.2f}" for each in medians.values())
        print(f"| {name} | {cells} | {middle:.3f} ({low:.2f} to {high:.2f}) |", flush=True)


def busy(out: Path) -> None:
    folder = prepared("mobilenet-v2", out)
    entrants = {
        "TKD": ("native", folder / NATIVE),
        "OpenVINO": ("openvino", folder / "model.onnx"),
        "ONNX Runtime": ("onnxruntime", folder / "model.onnx"),
        "TVM's executor": ("tvm", folder / FOR_EXECUTOR),
    }
    print(f"| MobileNet-V2 beside one busy process: median / 95th percentile, ms | {' | '.join(entrants)} |")
    for run in range(1, 6):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                times = take_turns(entrants, folder / ARRAYS, turns=9, seconds=0.6)
            finally:
                neighbour.kill()
        cells = ("{:.1f} / {:.1f}".format(*np.percentile(np.concatenate(times[e].turns), [50, 95])) for e in entrants)
        print(f"| run {run} | {' | '.join(cells)} |", flush=True)


def start(out: Path) -> None:
    library, program = prepared("resnet18", out).resolve() / NATIVE, out / "startup"
    subprocess.run(["cc", "-O2", f"-I{SOURCES}", HERE / "startup.c", "-o", program, "-ldl"], check=True)
    runs = [list(map(float, subprocess.check_output([program, library]).split())) for _ in range(9)]
    ready, first, kilobytes = np.median(runs, axis=0)
    print(f"ResNet-18 from C: ready in {ready:.1f} ms, with its first result at {first:.1f} ms")
    print(f"its library has {library.stat().st_size / 1e6:.1f} MB, and the process {kilobytes * 1024 / 1e6:.1f} MB")


def call(out: Path) -> None:
    folder = out / "relu"
    folder.mkdir(parents=True, exist_ok=True)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 16)) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), folder / "model.onnx")
    tune_alone(folder / "model.onnx", folder, trials=0)
    inputs = {"x": np.ones((1, 16), np.float32)}
    calls = {
        "load_library": partial(load_library(folder), inputs),
        "ONNX Runtime": partial(open_session(str(folder / "model.onnx"), 2).run, None, inputs),
    }
    turns = [[timeit.timeit(each, number=10_000) * 100 for each in calls.values()] for _ in range(9)]
    for name, microseconds in zip(calls, zip(*turns)):
        print(f"a call of one Relu from Python, by {name}: {statistics.median(microseconds):.1f} microseconds")


def main() -> None:
    parts = {part.__name__: part for part in (quiet, busy, start, call)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path("build/native"), help="delete it to compile again")
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given.out)


if __name__ == "__main__":
    main()
