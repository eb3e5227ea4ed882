"""A board's facts, from a sample of a TX2's files."""

import importlib.metadata
import math
import os
import platform
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from sample_board import GPU_BRAKE, GPU_HEAT
from samples import tiny_network
from tkd_agent.frontend.network import Network
from tkd_agent.hardware import board
from tkd_agent.hardware.cpu import tvm_environment
from tkd_agent.hardware.doctor import Doctor
from tkd_agent.measure import cooling
from tkd_agent.predictor import Predictor, wants_cuda
from tkd_agent.verify.tensorrt import find_trtexec, time_tensorrt
from tkd_core.errors import InputError, TkdError
from tkd_core.hardware.board import Conditions
from tkd_core.system import offline_cores
from tkd_core.system.sessions import open_session


def test_a_tx2_is_known_by_its_files(tx2):
    found = board.read_board()
    assert (found.model, found.power_mode, found.cuda) == ("Jetson TX2 (quill)", "MAXN", "10.2")
    assert (found.cores, board.jetpack_release()) == (len(os.sched_getaffinity(0)), "32.7.1")
    gpu = found.gpu
    assert (gpu.target, gpu.multiprocessors, gpu.shared_bytes, gpu.block_registers) == (
        "cuda -arch=sm_62",
        2,
        49152,
        32768,
    )
    # Neither the PMIC's 100 C nor the fan counts.
    assert board.read_conditions() == Conditions(41.0, {"17000000.gp10b": 114750000, "cpu0": 2035200000}, False)


@pytest.mark.parametrize(
    ("path", "content"),
    [("var/lib/nvpmodel/status", "pmode:0001"), ("usr/local/cuda/version.txt", "CUDA Version 10.0.3")],
)
def test_another_power_mode_or_cuda_is_another_kind(tx2, path, content):
    before = board.read_board().kind
    (tx2 / path).write_text(content)
    assert board.read_board().kind != before


@pytest.mark.parametrize(("path", "content"), [(GPU_BRAKE, "3"), (GPU_HEAT, "95500")])
def test_a_brake_or_great_heat_is_throttling(tx2, path, content):
    (tx2 / path).write_text(content)
    assert board.is_throttled()


def test_files_that_say_nothing_are_no_error(tx2):
    for path in [path for path in tx2.rglob("*") if path.is_file()]:
        path.write_bytes(b"\xff\0")
    assert (board.read_board().gpu, board.read_conditions()) == (None, Conditions())


def test_the_sensor_of_a_gpu_that_is_powered_down_is_left_out(tx2, monkeypatch):
    """Its read fails with EAGAIN, as that of an empty pipe does that may not block."""
    reading, writing = os.pipe2(os.O_NONBLOCK)
    usual = Path.read_bytes
    with open(reading, "rb") as sensor, open(writing, "wb"):
        monkeypatch.setattr(Path, "read_bytes", lambda path: sensor.read() if path == tx2 / GPU_HEAT else usual(path))
        assert board.read_conditions().celsius == 39.5


def test_the_doctor_names_the_group_of_a_render_node(tx2, tmp_path, monkeypatch):
    (tx2 / "dev/dri").mkdir()
    (tx2 / "dev/dri/renderD128").touch()
    monkeypatch.setattr(os, "access", lambda path, _: "render" not in Path(path).name)  # root may open anything
    findings = Doctor(None, None, None, tmp_path, "cuda").examine(False, print)
    found = next(finding for finding in findings if finding.subject == "GPU access")
    assert found.text.startswith("this user may not open /dev/dri/renderD128; add it to the group render")


@pytest.mark.parametrize(("cores", "pins"), [({0, 1, 2, 3}, "1"), ({0, 3, 4, 5}, "0")])
def test_tvm_pins_no_thread_to_a_core_that_is_offline(monkeypatch, cores, pins):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    assert tvm_environment(4)["TVM_BIND_THREADS"] == pins


@pytest.mark.parametrize(
    ("version", "offline", "refused"), [("1.22.0", "4-7", True), ("1.22.0", "", False), ("1.27.0", "4-7", False)]
)
def test_an_onnx_runtime_that_offline_cores_crash_is_refused(tx2, monkeypatch, version, offline, refused):
    (tx2 / "sys/devices/system/cpu/offline").write_text(f"{offline}\n")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    monkeypatch.setattr(offline_cores, "_crashes", offline_cores._crashes.__wrapped__)
    assert open_session(tiny_network(), 1)  # this machine's survives
    monkeypatch.setattr(offline_cores, "_TRIAL", f"{offline_cores._TRIAL}; import os; os.kill(os.getpid(), 9)")
    with pytest.raises(InputError, match=r"cores 4-7 are offline.*nvpmodel") if refused else nullcontext():
        open_session(tiny_network(), 1)


def test_a_hot_board_is_waited_for_until_it_is_cool_or_the_time_is_up(tx2, monkeypatch):
    monkeypatch.setattr(cooling, "_PAUSE_SECONDS", 0)
    told = []

    def cool(celsius):
        told.append(celsius)
        (tx2 / GPU_HEAT).write_text(f"{celsius - 5:.0f}000")

    for heat, deadline in (("79000", math.inf), ("84000", time.monotonic()), ("84000", math.inf)):
        (tx2 / GPU_HEAT).write_text(heat)
        cooling.cool_down(threading.Event(), deadline, cool)
    assert told == [84, 79, 74]


def test_trtexec_gets_the_jobs_shapes_and_precision_and_its_failure_is_named(tx2, tmp_path):
    """Against a script that prints as TensorRT 8's does."""
    assert find_trtexec() is None
    script, model = tx2 / "usr/src/tensorrt/bin/trtexec", tmp_path / "a model.onnx"
    script.parent.mkdir(parents=True)
    script.write_text(f"""#!/bin/sh
[ "$1" != --help ] || exec cat {tmp_path}/usage
printf '%s\\n' "$@" > {tmp_path}/arguments
test -e "${{1#--onnx=}}" || {{ echo '[E] Failed to parse onnx file'; exit 1; }}
echo '[12:00:00] [I] End-to-End Host Latency: min = 9 ms, max = 9 ms, mean = 9 ms, median = 9.5 ms'
echo '[12:00:00] [I] Latency: min = 4.1 ms, max = 5 ms, mean = 4.4 ms, median = 4.25 ms, percentile(99%) = 5 ms'
""")
    script.chmod(0o755)
    (tmp_path / "usage").write_text("--workspace=N  --memPoolSize=poolspec")
    arguments = find_trtexec(), Network("a", str(model), {}, (), "float16"), {"x:0": (1, 3)}, threading.Event()
    with pytest.raises(TkdError, match="Failed to parse"):
        time_tensorrt(*arguments)
    model.write_bytes(tiny_network())
    assert time_tensorrt(*arguments) == 4.25
    assert (tmp_path / "arguments").read_text().splitlines() == [f"--onnx={model}", "--fp16", "--shapes='x:0':1x3"]
    (tmp_path / "usage").write_text("--workspace=N  Set workspace size in megabytes (default = 16)")  # up to 8.2
    time_tensorrt(*arguments)
    assert "--workspace=1024" in (tmp_path / "arguments").read_text().splitlines()


def test_a_cuda_provider_that_is_asked_for_and_absent_is_named(monkeypatch):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this is onnxruntime-gpu")
    monkeypatch.setenv("TKD_PREDICTOR", "cuda")
    with pytest.raises(InputError, match="install onnxruntime-gpu"):
        Predictor(cuda=wants_cuda())
