"""Writes the folder 441f27f. It runs under that commit's code, and not under today's: see README.md."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from tkd_core.bundle import Architecture

import tkd_host
from tkd_core.client import Client
from tkd_core.records import by_task, encode_records, read_logs
from tkd_host import architectures
from tkd_host.serving.server import Host

TARGET = "llvm -mcpu=x86-64"


def write_convolution(path, channels):
    weights = np.random.default_rng(0).normal(0, 0.2, (channels, 8, 3, 3)).astype("f4")
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "filters"], ["y"], pads=[1] * 4)],
        "convolution",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 8, 8, 8))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "filters")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    Path(path).write_bytes(model.SerializeToString())


def train_small_models(log):
    records = [record for group in by_task(read_logs([log]).records)[::20] for record in group[:24]]
    Path("training.json").write_bytes(encode_records(records))
    architectures.TEACHERS["tiles"] = Architecture("tiles", width=8, heads=2, encoder_layers=1, decoder_layers=2)
    tkd_host.train("training.json", "teacher.safetensors")
    tkd_host.train("training.json", "bundle.onnx", teacher="teacher.safetensors")
    os.unlink("training.json")


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def run_jobs():
    """Two jobs finish. In the third, the command is killed, then the host stops, and then the agent is killed."""
    host, stop = Host("tcp://127.0.0.1:*", Path("host")), threading.Event()
    serving = threading.Thread(target=host.run, args=[stop], kwargs={"private": True})
    serving.start()
    agent = subprocess.Popen(
        [sys.executable, "-m", "tkd_agent", "serve", "--host", host.address, "--name", "board", "--state", "agent"]
    )
    options = {"model": "bundle.onnx", "target": TARGET, "threads": 1}
    with Client(host.address) as client:
        client.collect(client.tune("finished.onnx", trials=6, **options), "finished")
    tkd_host.tune("no-graph.onnx", "no-graph", trials=6, without=["graph"], host=host.address, **options)
    flags = [f"--{name}={value}" for name, value in {**options, "minutes": 30, "host": host.address}.items()]
    command = subprocess.Popen([sys.executable, "-m", "tkd_host", "tune", "killed.onnx", "--out", "killed", *flags])
    wait_until(Path("killed/.tkd/clock.json").exists)
    command.kill()
    stop.set()
    serving.join()
    wait_until(lambda: any(b'"batch"' in path.read_bytes() for path in Path("agent/spool").glob("[0-9]*")))
    agent.kill()
    agent.wait()
    shutil.rmtree("no-graph")
    shutil.rmtree("agent/work", ignore_errors=True)
    for path in ("no-graph.onnx", "finished/report.html", "agent/agent.lock", "host/host.lock"):
        os.unlink(path)


def main(source, folder):
    folder.mkdir()
    os.chdir(folder)
    for name, channels in (("finished", 8), ("no-graph", 16), ("killed", 24)):
        write_convolution(f"{name}.onnx", channels)
    train_small_models(source / "data" / "cpu-records.json.gz")
    run_jobs()
    models = "teacher.safetensors", "bundle.onnx"
    scores = {model: tkd_host.score(model, "finished/records.json").tolist() for model in models}
    Path("scores.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
