"""What kernels compile to on Arm. Their numbers are checked under qemu, here and in test_compile.py."""

import os
import subprocess
from pathlib import Path

import pytest
from onnx import helper

from inner_loops import GOAL, heaviest_loops
from quantised import SIGNED, UNSIGNED, classifier, static
from samples import ROOT, onnx_model, run

NODES = [
    helper.make_node("Conv", ["x", "first"], ["a"], pads=[1] * 4, strides=[2, 2]),
    helper.make_node("Conv", ["a", "second"], ["y"]),
]
MODEL = onnx_model(NODES, {"x": (1, 3, 40, 40)}, {"first": (128, 3, 3, 3), "second": (80, 128, 1, 1)})


def test_inner_loops_multiply_by_lane_with_no_spill_near_the_models_peak(monkeypatch):
    if "LLVM_BIN" not in os.environ:
        monkeypatch.setenv("LLVM_BIN", str(next(Path(ROOT, ".venv/lib").glob("*/site-packages/llvm/bin"))))
    (_, loop), (_, first_layer) = heaviest_loops("model", MODEL, "pi5", 2)
    assert (loop.share > GOAL, loop.by_lane, loop.spills, first_layer.by_lane) == (True, 1, 0, 1)
    assert any(line.endswith(".s[3]") for line in loop.instructions)


@pytest.mark.parametrize(("board", "warns"), [("pi5", False), ("pi4", True)])
def test_half_precision_is_tiled_where_the_processor_has_it_and_is_warned_of_elsewhere(tmp_path, board, warns):
    (tmp_path / "net.onnx").write_bytes(MODEL)
    done = run("tkd_host", "compile", "net.onnx", "--out", "out", "--board", board, "--dtype", "float16", cwd=tmp_path)
    assert (done.returncode, "has run under qemu" in done.stdout) == (0, True), done.stderr
    before_importing = done.stderr.partition("importing")[0]
    assert ("no half-precision arithmetic" in before_importing, "2 of 2 tasks" in done.stdout) == (warns, not warns)


@pytest.mark.parametrize(("board", "instruction"), [("pi5", "sdot"), ("pi4", "sadalp")])
def test_a_quantised_network_matches_under_qemu_with_the_processors_best_instructions(tmp_path, board, instruction):
    (tmp_path / "net.onnx").write_bytes(static(classifier(), weights=UNSIGNED if board == "pi5" else SIGNED))
    done = run("tkd_host", "compile", "net.onnx", "--out", "out", "--board", board, cwd=tmp_path)
    assert (done.returncode, "has run under qemu" in done.stdout, "note:" in done.stderr) == (0, True, False), (
        done.stderr
    )
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "out/libmodel.so"], text=True).split()
    assert (instruction in code, "sqxtn" in code, "sdot" in code) == (True, True, board == "pi5")
