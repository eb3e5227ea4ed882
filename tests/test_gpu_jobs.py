"""The GPU path, with kernels that really compute: on an OpenCL device, and on an EMULATION of CUDA on the CPU."""

import json
import lzma
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from gpus import build_emulator, has_cuda_driver, nvidia_package, oclgrind_environment, require_opencl
from rig import Rig
from samples import ENGINE, ROOT, onnx_model, run
from tkd_agent.engines.protocol import Compiler, Decision, TrialLibrary
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import Argument, Code, Launch, Operand, Platform
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.jobs.preparing import extract, store_networks
from tkd_agent.measure.best import BestPrograms
from tkd_agent.measure.measurer import Measurer
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import try_kernel
from tkd_agent.predictor import Predictor
from tkd_agent.verify.compare import is_correct
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import Outcome, read_logs

pytestmark = pytest.mark.engine
node = helper.make_node
INPUT = "in/put:0 */ kernel"
X = np.random.default_rng(3).normal(size=(1, 3, 10, 10)).astype("f4")
PLAIN_TVM = """
import sys, numpy
from tkd_agent.engines.installed import import_tvm
import_tvm()
from tkd_agent.engines.common.executor import load_in_tvm
numpy.save("tvm.npy", load_in_tvm("out/model.so")({sys.argv[1]: numpy.load("x.npy")})[0])
"""


def small_network():
    """A first layer of three channels, a root of a square of negative numbers, a product and a softmax."""
    nodes = [
        node("Conv", [INPUT, "filters"], ["a"], pads=[1] * 4),
        node("Constant", [], ["two"], value_float=2.0),
        node("Pow", ["a", "two"], ["b"]),
        node("Sqrt", ["b"], ["c"]),
        node("Flatten", ["c"], ["d"], axis=2),
        node("MatMul", ["d", "matrix"], ["e"]),
        node("Softmax", ["e"], ["y"]),
    ]
    return onnx_model(nodes, {INPUT: X.shape}, {"filters": (8, 3, 3, 3), "matrix": (100, 16)})


@pytest.fixture
def model(tmp_path):
    (tmp_path / "small.onnx").write_bytes(small_network())
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "small.onnx"


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return {**os.environ, **build_emulator(tmp_path_factory.mktemp("cuda"))}


def assert_runs(model, environment, tolerance):
    """By the command, and from plain TVM."""
    folder, (expected,) = model.parent, onnxruntime.InferenceSession(model).run(None, {INPUT: X})
    done = run("tkd_agent", "run", "out", "--input", f"{INPUT}=x.npy", "--save", "y.npz", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    subprocess.run([sys.executable, "-c", PLAIN_TVM, INPUT], cwd=folder, env=environment, check=True)
    for found in (np.load(folder / "y.npz")["arr_0"], np.load(folder / "tvm.npy")):
        np.testing.assert_allclose(found, expected, atol=tolerance)


def assert_tuned(done, out, trials):
    """Nothing failed. Which of two right libraries is faster on a CPU is left to chance."""
    assert done.returncode == 0, done.stderr
    assert not re.search("did not compile|does not run|differs|failed|no search", done.stderr), done.stderr
    result, records = json.loads((out / "result.json").read_text()), read_logs([out]).records
    assert result["tasks_tuned"] == result["tasks"] or "is slower" in done.stderr
    assert [bool(record.latency) for record in records] == [True] * trials
    return result, records[0].device


def test_an_opencl_job_goes_through_host_agent_student_and_search(model, tmp_path):
    require_opencl()
    with Rig(tmp_path) as rig:
        rig.start_host()
        rig.start_agent("board")
        rig.client().close()
        host = "--host", rig.address, "--key", rig.key("client")
        done = run("tkd_host", "tune", model, "--out", tmp_path / "out", "--target", "opencl", "--trials", 6, *host)
    result, device = assert_tuned(done, tmp_path / "out", 6)
    assert (device.kind, f"-model={device.name} " in result["target"]) == ("gpu", True)
    assert not [each for each in Predictor(SHIPPED_STUDENTS["gpu"]).info.hardware if "opencl" in each.target]
    assert_runs(model, os.environ, 1e-4)


def test_a_tx2s_job_in_half_precision_on_emulated_cuda(model, emulated, tx2, tmp_path):
    environment = {**emulated, "TKD_SYSROOT": str(tx2)}
    options = "--target", "cuda", "--trials", 6, "--dtype", "float16"
    done = run("tkd_agent", "tune", model, "--out", tmp_path / "out", *options, env=environment)
    result, device = assert_tuned(done, tmp_path / "out", 6)
    assert ("-arch=sm_62" in result["target"], device.name, device.block_registers) == (True, "tx2", 32768)
    assert_runs(model, environment, 2e-2)

    for variable, words in (("EMULATED_REGISTERS", "threads of 4096 registers"), ("EMULATED_NO_DEVICE", "no device")):
        done = run("tkd_agent", "run", tmp_path / "out", env={**environment, variable: "4096"})
        assert (done.returncode, words in done.stderr, "another machine" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("target", "remedy"), [("opencl", "install the GPU's OpenCL driver"), ("cuda", "install NVIDIA")]
)
def test_a_job_with_no_device_says_what_to_install(target, remedy, model, tmp_path):
    if target == "cuda" and has_cuda_driver():
        pytest.skip("this machine has a CUDA driver")
    (tmp_path / "vendors").mkdir()
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path / "vendors")}
    done = run("tkd_agent", "tune", model, "--out", tmp_path / "out", "--target", target, env=environment)
    assert (done.returncode, remedy in done.stderr.splitlines()[-1]) == (2, True), done.stderr


def written_kernel(path, body, threads=1):
    Path(f"{path}.cl").write_text(f"__kernel void written(__global volatile int *x) {{ {body} }}")
    code = Code(f"{path}.cl", launches=(Launch("written", (1, 1, 1), (threads, 1, 1), (Operand(0),)),))
    write_trial(code, [Argument("int32", (4,))], Platform("opencl"), Path(path))
    return TrialLibrary(str(path), (Argument("int32", (4,)),), gpu=True)


def test_a_kernel_that_hangs_or_kills_its_driver_costs_only_itself(tmp_path, monkeypatch):
    require_opencl()
    with WorkerPool(tmp_path, "opencl", None, threading.Event()) as workers:
        (network,) = store_networks(["small"], [small_network()], {}, tmp_path)
        artifacts = Artifacts.beside(network, workers.device)
        tasks = workers.build(lambda builder: extract(builder, network, workers.device, artifacts)).tasks[:2]
        programs = workers.share_out(lambda w, t: w.call(Compiler.sample, t, workers.device, 4, 0, timeout=99), tasks)

        measurer, records = Measurer(workers, BestPrograms()), []
        for program, body in zip(programs[0], ["x[1L << 40] = 1;", "no such words", "while (!x[0]);", None]):
            if body:
                measurer._libraries[program] = written_kernel(workers.new_kernel_path(), body)
            with monkeypatch.context() as patient:
                if body and "while" in body:
                    patient.setattr(WorkerPool, "build_limit", 3)
                measurer.measure([(tasks[0], program)], records.append)
        outcomes = [json.loads(record.line)["r"][1] for record in records]
        assert outcomes == [Outcome.RUN_FAILED, Outcome.RUN_FAILED, Outcome.RUN_TIMEOUT, Outcome.OK]

        # The first untried pick builds, and then does not launch.
        too_wide, calls, notes = [written_kernel(workers.new_kernel_path(), "", 1 << 20)], workers._runner.call, []

        def call(function, *arguments, timeout):
            return calls(
                function, *([too_wide.pop()] if function is try_kernel and too_wide else arguments), timeout=timeout
            )

        monkeypatch.setattr(workers._runner, "call", call)
        decision = Decision({}, {task.key: some[-1] for task, some in zip(tasks, programs)})
        library, applied = NetworkCompiler(workers, network, artifacts, notes.append).compile(decision)
        assert (len(applied.programs), ["threads in a group" in note for note in notes]) == (1, [True])
        assert calls(is_correct, network, str(library), 0, timeout=120)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    (folder / "small.onnx").write_bytes(small_network())
    options = "--networks", "small.onnx", "--programs", "2", "--out", "pack", "--work", "work"
    subprocess.run([sys.executable, ROOT / "bench/gpu/pack.py", *options], cwd=folder, check=True)
    return folder / "pack"


def check(pack, target, out, environment):
    """In a Python that finds NumPy, and no other package."""
    (site := out / "site").mkdir(parents=True)
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    command = sys.executable, "-S", pack / "check.py", "--target", target, "--out", out
    done = subprocess.run(command, env={**environment, "PYTHONPATH": str(site)}, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def test_the_gpu_check_under_oclgrind_on_opencl_and_on_emulated_cuda(pack, emulated, tmp_path):
    """One test, since each process that shares the tests would pack its own folder."""
    require_opencl()
    oclgrind = oclgrind_environment(tmp_path)
    for name, target, environment in (
        ("cl", "opencl", os.environ),
        ("grind", "opencl", oclgrind),
        ("cu", "cuda", emulated),
    ):
        done = check(pack, target, tmp_path / name, environment)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.partition("\n\n")[2] in (tmp_path / name / "table.md").read_text()
        assert re.search(r"\| small \| float32 \|( [\d.]+ \(right to .{5}\) \|){2}", done.stdout)
        tried, right = re.search(r"Of (\d+) kernels, (\d+) are right", done.stdout).groups()
        records = read_logs([tmp_path / name / "records.json"]).records
        assert int(tried) == int(right) >= sum(bool(record.latency and record.computation) for record in records) >= 4
        assert {record.device.target.split()[0] for record in records} == {target}
    assert re.search(r"\| small \| float16 \|( [\d.]+ \(right to .{5}\) \|){2}( none: [^|]+ \|){3}", done.stdout)
    again = subprocess.run(
        [sys.executable, pack / "check.py", "--out", tmp_path / "cu"], env=emulated, capture_output=True
    )
    assert again.stdout.decode().strip() == done.stdout.partition("\n\n")[2].strip()  # it had nothing left to do
    if ENGINE == "ansor":
        from tvm import auto_scheduler

        assert len(list(auto_scheduler.load_records(str(tmp_path / "cu/records.json")))) == len(records)

    # Neither check is blind: with no barriers the numbers are wrong, and Oclgrind sees the race.
    for path in (pack / "kernels").iterdir():
        path.write_bytes(
            lzma.compress(lzma.decompress(path.read_bytes()).replace(b"barrier(CLK_LOCAL_MEM_FENCE);", b""))
        )
    done = check(pack, "opencl", tmp_path / "racing", {**oclgrind, "OCLGRIND_MAX_ERRORS": "3"})
    assert (done.returncode, "WRONG" in done.stdout, "data race" in done.stderr) == (1, True, True)


def test_nvrtc_compiles_every_kernel_for_a_tx2_in_both_precisions_with_no_spill(model, tmp_path):
    environment = {**os.environ, "CUDA_HOME": str(nvidia_package("cuda_nvrtc"))}
    command = sys.executable, ROOT / "bench/gpu/compile.py", "--networks", model, "--work", tmp_path, "--programs", "2"
    table = subprocess.check_output(command, env=environment, text=True)
    assert re.findall(r"(float\d\d) \| [1-9] \| [1-9]\d* \| 0 \| 0 \|", table) == ["float32", "float16"]
