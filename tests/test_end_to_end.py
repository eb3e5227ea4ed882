"""Whole commands on a tiny model, as a user runs them."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import psutil
import pytest
from onnx import helper

from samples import ENGINE, is_gone, onnx_model, run, start, wait_until
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.jobs.specs import TECHNIQUES
from tkd_core.records.logs import read_logs
from tkd_host.learning.storage import read_model, to_bundle
from tkd_host.storage.store import Store

PLAIN_TVM = {
    "ansor": """
import sys, numpy, tvm
from tvm.contrib.graph_executor import GraphModule
sys.modules["tkd_core"] = sys.modules["tkd_agent"] = None
network = GraphModule(tvm.runtime.load_module("out/model.so")["default"](tvm.cpu()))
network.run(x=numpy.load("x.npy"))
numpy.save("y.npy", network.get_output(0).numpy())
""",
    "metaschedule": """
import sys, numpy, tvm
sys.modules["tkd_core"] = sys.modules["tkd_agent"] = None
network = tvm.relax.VirtualMachine(tvm.runtime.load_module("out/model.so"), tvm.cpu())["main"]
numpy.save("y.npy", network(tvm.runtime.tensor(numpy.load("x.npy"))).numpy())
""",
}


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def backwards_student(folder):
    """It has the shipped student's knowledge backwards, so that one which has learned anything beats it."""
    student = read_model(SHIPPED_STUDENTS["cpu"])
    student.head.weight.data.neg_()
    (folder / "backwards.onnx").write_bytes(to_bundle(student))
    return folder / "backwards.onnx"


@pytest.mark.engine
def test_a_batch_reaches_the_host_and_a_new_student_reaches_the_agent(tiny, tmp_path):
    host = start("tkd_host", "serve", "--listen", "tcp://127.0.0.1:*", "--state", tmp_path / "host")
    address = host.stdout.readline().split()[-1]
    agent = start("tkd_agent", "serve", "--host", address, "--name", "board", "--state", tmp_path / "agent")
    try:
        out = tmp_path / "out"
        options = "--trials", 126, "--model", backwards_student(tmp_path), "--host", address, "--device", "board"
        options += "--without", "budget"  # so that no task converges
        done = run("tkd_host", "tune", tiny, "--out", out, *options)
        again = run("tkd_host", "tune", tiny, "--out", tmp_path / "again", *options)
    finally:
        for process in (agent, host):
            process.terminate()
            process.communicate(timeout=60)
    assert (done.returncode, agent.returncode, host.returncode) == (0, 0, 0), done.stderr

    result, measured = result_in(out), read_logs([out]).records
    assert Store(tmp_path / "host" / "host.sqlite").newest(measured[0].device, 1000) == measured
    assert result_in(tmp_path / "again")["trials"] == 0, again.stderr
    assert "tuned before" in again.stderr
    assert result["students"] >= 2
    assert result["trials"] == len(measured) == 126
    if ENGINE == "ansor":
        from tvm import auto_scheduler

        assert len(list(auto_scheduler.load_records(str(out / "records.json")))) == 126
    else:
        assert len(read_logs([out / "database"]).records) == result["tasks_tuned"] == 2
    assert result["tasks"] == 2
    assert result["tasks_tuned"] == (2 if result["latency_ms"] < result["untuned_ms"] else 0)
    assert result["latency_ms"] <= result["untuned_ms"]
    assert "did not compile" not in done.stderr
    assert "differs" not in done.stderr

    x = np.random.default_rng(5).normal(size=(1, 8, 12, 12)).astype("f4")
    np.save(tmp_path / "x.npy", x)
    (expected,) = onnxruntime.InferenceSession(tiny).run(None, {"x": x})
    subprocess.run([sys.executable, "-c", PLAIN_TVM[ENGINE]], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-3)
    assert run("tkd_agent", "run", "out", "--input", "x=x.npy", "--save", "y.npz", cwd=tmp_path).returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["arr_0"], expected, atol=1e-3)


def start_tuning(tiny, out, trials):
    """Returns once a batch is on disk."""
    process = start("tkd_host", "tune", tiny, "--out", out, "--trials", trials, start_new_session=True)
    wait_until(lambda: (out / "records.json").exists() or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 3  # the agent, a builder and the runner
    return process, family


def test_ctrl_c_keeps_the_measurements_and_the_same_command_resumes(tiny, tmp_path):
    process, family = start_tuning(tiny, tmp_path / "out", 30)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert errors.splitlines()[-1].endswith("the same command resumes")
    assert all(map(is_gone, family))
    kept = read_logs([tmp_path / "out"]).records
    assert 0 < len(kept) < 30

    assert run("tkd_host", "tune", tiny, "--out", tmp_path / "out", "--trials", 30).returncode == 0
    whole = read_logs([tmp_path / "out"]).records
    assert whole[: len(kept)] == kept
    assert len({(record.task, str(record.steps)) for record in whole}) == result_in(tmp_path / "out")["trials"] == 30


@pytest.mark.parametrize("victim", ["command", "agent"])
def test_a_killed_process_leaves_none_behind(tiny, tmp_path, victim):
    process, family = start_tuning(tiny, tmp_path / "out", 1000)
    (process if victim == "command" else psutil.Process(process.pid).children()[0]).kill()
    _, errors = process.communicate(timeout=60)
    wait_until(lambda: all(map(is_gone, family)))
    if victim == "agent":
        assert process.returncode == 1
        assert "the agent ended" in errors


def test_adapt_makes_a_student_that_the_agent_tunes_with_alone(tiny, tmp_path):
    student = tmp_path / "student.onnx"
    done = run("tkd_host", "adapt", tiny, "--out", student, "--ratio", 0.03)
    assert done.returncode == 0, done.stderr
    measured = read_logs([tmp_path / "student.records.json"]).records
    tasks = int(done.stdout.partition(" tasks")[0].split()[-1])  # how many ways there are depends on the vectors
    assert len(measured) == int(0.03 * tasks * 128) >= 15
    learned = set(Predictor(student).info.tasks) - set(Predictor().info.tasks)
    assert learned <= {record.task for record in measured}  # an early round's student may be the one that stays
    assert learned or done.stderr.count("the last student is kept") == 3

    done = run("tkd_agent", "tune", tiny, "--out", tmp_path / "out", "--trials", 4, "--model", student, "--threads", 1)
    assert done.returncode == 0, done.stderr
    assert {key: result_in(tmp_path / "out")[key] for key in ("trials", "threads")} == {"trials": 4, "threads": 1}


def test_no_trials_compile_from_the_library_and_the_student(tmp_path):
    nodes = [helper.make_node("Conv", ["x", "filters"], ["y"], pads=[1] * 4)]
    (tmp_path / "net.onnx").write_bytes(onnx_model(nodes, {"x": (1, 80, 24, 24)}, {"filters": (112, 80, 3, 3)}))
    done = run("tkd_host", "tune", "net.onnx", "--out", "out", "--trials", 0, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (result_in(tmp_path / "out")["trials"], (tmp_path / "out" / "records.json").read_text()) == (0, "")
    assert result_in(tmp_path / "out")["tasks_tuned"] == 1 or "is slower" in done.stderr


def test_the_search_works_with_every_technique_switched_off(tiny, tmp_path):
    switches = [f"--without={name}" for name in TECHNIQUES]
    done = run("tkd_host", "tune", tiny, "--out", tmp_path / "out", "--trials", 10, *switches)
    assert done.returncode == 0, done.stderr
    assert "no search" not in done.stderr
    assert len({record.task for record in read_logs([tmp_path / "out"]).records}) == 2  # and no Winograd
    assert result_in(tmp_path / "out")["students"] == 1


@pytest.mark.engine
def test_half_precision_keeps_the_models_inputs_and_passes_its_wider_check(tiny, tmp_path):
    done = run("tkd_agent", "tune", tiny, "--out", tmp_path / "out", "--trials", 2, "--dtype", "float16")
    assert done.returncode == 0, done.stderr
    result = result_in(tmp_path / "out")
    assert (result["dtype"], result["inputs"]["x"][0]) == ("float16", "float32")
    assert result["max_abs_error"] > 1e-3  # float32 is a hundred times nearer


def test_a_model_with_no_task_and_no_time_still_gets_a_checked_library(tmp_path):
    (tmp_path / "relu.onnx").write_bytes(onnx_model([helper.make_node("Relu", ["x"], ["y"])], {"x": ("n", 4)}))
    done = run("tkd_host", "tune", "relu.onnx", "--out", "out", "--minutes", 0.01, "--shape", "x=2,4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "no time to search" in done.stderr
    assert {key: result_in(tmp_path / "out")[key] for key in ("tasks", "max_abs_error")} == {
        "tasks": 0,
        "max_abs_error": 0,
    }
