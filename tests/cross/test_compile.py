"""`tkd compile`, for this machine and for boards."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import helper, numpy_helper

from arm import OLD_ROOT, newest_glibc
from samples import ROOT, onnx_model, run
from tkd_agent.running import load_library
from tkd_agent.runtime.foreign import version_of
from tkd_core.hardware.known_boards import BOARDS
from tkd_core.jobs.results import read_decision
from tkd_core.system.sessions import open_session

IMAGE = np.random.default_rng(1).normal(size=(1, 32, 16, 16)).astype("f4")


@pytest.fixture
def model(tmp_path):
    """It has a layer with several algorithms, kernels that TKD writes in C, and one that calls the C library."""
    nodes = [
        helper.make_node("Conv", ["x", "filters"], ["a"], pads=[1] * 4),
        helper.make_node("Sin", ["a"], ["b"]),
        helper.make_node("Flatten", ["b"], ["c"]),
        helper.make_node("Gemm", ["c", "matrix"], ["y"], transB=1),
    ]
    weights = {"filters": (32, 32, 3, 3), "matrix": (8, IMAGE.size)}
    (tmp_path / "net.onnx").write_bytes(onnx_model(nodes, {"x": IMAGE.shape}, weights))
    return tmp_path / "net.onnx"


def compiled(model, out, *options):
    done = run("tkd_host", "compile", model, "--out", out, *options)
    assert (done.returncode, "note:" in done.stderr) == (0, False), done.stderr
    return json.loads((out / "result.json").read_text()), done.stdout


def expected(model):
    return open_session(str(model), 1).run(None, {"x": IMAGE})[0]


@pytest.mark.parametrize("name", ["pi4", "tx2"])
def test_a_c_program_on_an_emulated_board_matches_onnx_runtime(model, tmp_path, monkeypatch, name):
    board, out = BOARDS[name], tmp_path / "out"
    if name == "tx2":  # so that the command's own check loads it on a C library that is older still
        assert (OLD_ROOT / "lib64/libc-2.17.so").exists(), "run `make test-cross`, which fetches it"
        monkeypatch.setenv("QEMU_LD_PREFIX", str(OLD_ROOT))
    result, _ = compiled(model, out, "--board", name)
    assert (result["check"], result["threads"], result["tasks_tuned"]) == ("qemu", 4, result["tasks"])
    assert newest_glibc(out / "libmodel.so") <= version_of(board.glibc)

    IMAGE.tofile(out / "x.bin")
    build = "aarch64-linux-gnu-gcc", ROOT / "examples/native/run.c", "-I.", "-L.", "-lmodel", f"-Wl,-rpath,{out}"
    subprocess.run(build, cwd=out, check=True)
    emulated = "qemu-aarch64-static", "-cpu", board.processor, "-L", "/usr/aarch64-linux-gnu", "a.out", "x.bin"
    printed = subprocess.check_output(emulated, cwd=out, text=True)
    np.testing.assert_allclose(list(map(float, printed.split()[1:])), expected(model)[0], atol=5e-3)


def test_a_jetsons_gpu_gets_ptx_that_its_driver_reads_and_is_checked_by_a_stand_in(tiny, tmp_path):
    result, _ = compiled(tiny, tmp_path / "out", "--board", "tx2", "--target", "cuda")
    library = tmp_path / "out/libmodel.so"
    assert (result["check"], newest_glibc(library) <= (2, 27)) == ("stand-in", True)
    assert set(re.findall(rb"\.version (\S+)\s+\.target (\S+)", library.read_bytes())) == {(b"6.5", b"sm_62")}


def test_new_weights_get_a_jobs_choices_and_the_same_bytes_every_time(model, tmp_path):
    job = tmp_path / "job"
    done = run("tkd_agent", "tune", model, "--out", job, "--trials", 12, "--threads", 1)
    assert done.returncode == 0, done.stderr
    retrained = onnx.load(model)
    for weight in retrained.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(-0.5 * numpy_helper.to_array(weight), weight.name))
    onnx.save(retrained, model)

    first, said = compiled(model, tmp_path / "first", "--records", job)
    again, _ = compiled(model, tmp_path / "again", "--records", job / "decision.json")
    assert (first["check"], first["threads"], first["library_sha256"]) == ("native", 1, again["library_sha256"])
    ours, theirs = (read_decision(folder / "decision.json") for folder in (tmp_path / "first", job))
    assert replace(ours, device=theirs.device) == theirs
    assert said.startswith(f"{first['tasks']} records are used\n")
    np.testing.assert_allclose(load_library(tmp_path / "first")({"x": IMAGE})[0], expected(model), atol=5e-3)

    other, said = compiled(model, tmp_path / "other", "--records", job, "--threads", 3)
    assert (other["records_used"], "are ignored: they are for --threads 1, and not 3" in said) == (0, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--board", "pi9"], "choose from pi4"),
        (["--board", "pi4", "--target", "cuda"], "give cpu"),
        (["--target", "llvm -mtriple=riscv64-linux-gnu"], "give --board"),
        (["--records", "absent"], "cannot read absent"),
        (["--out", "job"], "holds a tuning job"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tiny, tmp_path, options, words):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/records.json").touch()
    done = run("tkd_host", "compile", tiny, "--out", "out", *options, cwd=tmp_path)
    last = done.stderr.splitlines()[-1]
    assert (done.returncode, last.startswith("tkd: "), words in last) == (2, True, True), done.stderr
    assert not (tmp_path / "out").exists()
