import os
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fake_pool import DEVICE
from tkd_agent.engines.protocol import Decision
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import Built, Order, link_tuned
from tkd_agent.graph.executable import Code
from tkd_agent.graph.plan import Call
from tkd_agent.hardware.cpu import processor_name
from tkd_agent.remote.calls import JobFolder, moved_arguments, typed_arguments


def linking(folder):
    network = Network("/home/ann/m.onnx", f"{folder}/m.onnx", {"/x": ("float32", (1,))}, ("/y",))
    built = Built(Order(0, Call("f", [0], [1]), None), Code(f"{folder}/m.kernels/k.o", "k"), [0], {}, None)
    return [network, Artifacts(f"{folder}/m"), DEVICE, Decision({}, {}), [built], f"{folder}/m.kernels/out.so"]


def test_a_call_arrives_with_the_other_ends_paths_and_only_the_files_that_it_reads(tmp_path):
    board, builder = JobFolder(tmp_path / "board"), JobFolder(tmp_path / "builder")
    for name in ("m.onnx", "m.weights", "m.plan.json", "m.kernels/k.o", "m.kernels/other.o", "m.onnx.samples.npz"):
        Path(board.path_of(name)).write_text(name)
    sent = msgspec.json.encode(moved_arguments(link_tuned, linking(board.path), board.name_of))
    arrived = moved_arguments(link_tuned, typed_arguments(link_tuned, msgspec.json.decode(sent)), builder.path_of)
    assert (arrived, str(tmp_path).encode() in sent) == (linking(builder.path), False)

    files, chunks = board.offer(board.files_of(link_tuned, linking(board.path)))
    assert set(files) == {"m.onnx", "m.weights", "m.plan.json", "m.kernels/k.o"}

    class Host:
        def chunks(self, file):
            return map(chunks.pop, file)

    for _ in range(2):  # the second time, it has them
        builder.fetch(Host(), files)
    assert (builder.path / "m.kernels/k.o").read_text() == "m.kernels/k.o"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("a./-\0\n", max_size=10))
@example("../a")
@example("a/../../a")
@example("/a")
def test_a_name_from_the_other_end_is_refused_or_lies_inside_the_folder(tmp_path, name):
    with suppress(ValueError):
        assert os.path.realpath(JobFolder(tmp_path).path_of(name)).startswith(f"{os.path.realpath(tmp_path)}/")


@pytest.mark.parametrize(
    ("cores", "name"),
    [
        ([(0x41, 0xD08)] * 4, "cortex-a72"),
        ([(0x41, 0xD07), (0x4E, 0x003)], "cortex-a57"),
        ([(0x41, 0xD05), (0x41, 0xD0B)], "cortex-a76"),
        ([(0x61, 0x022)], "generic"),
    ],
)
def test_a_board_with_no_llvm_names_its_own_processor(tmp_path, monkeypatch, cores, name):
    monkeypatch.setenv("TKD_SYSROOT", str(tmp_path))
    (tmp_path / "proc").mkdir()
    lines = "processor\t: 0\nCPU implementer\t: {:#x}\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {:#05x}\n\n"
    (tmp_path / "proc/cpuinfo").write_text("".join(lines.format(*core) for core in cores))
    assert processor_name() == name
