"""A model that is unusual in many ways, from the command to a library in use and its report in a browser."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from selenium.webdriver.common.by import By

from hosting import RESULT
from sample_board import write_tx2
from samples import ENGINE, onnx_model, run

NAME, INPUT = "<img src=x onerror=document.title=1> [a].onnx", "</td><script>alert(1)</script>/in:0"
FULL_LINKER = """#!/bin/sh
case "$*" in *.onnx.*) echo "ld: No space left on device" >&2; exit 1;; esac
exec {real} "$@"
"""
MISREADING = """
from tkd_agent.frontend.simplify.rules import RULES
RULES["Softsign"] = lambda call: call.input().apply("Tanh")
"""
IN_PYTHON = f"""
import numpy, pytest
from tkd_agent.running import load_library
from tkd_core.errors import InputError
with pytest.raises(InputError, match="give a dict"):
    load_library("out")(numpy.ones(3))
outputs = load_library("out")({{"ids": numpy.load("ids.npy"), {INPUT!r}: numpy.ones((2, 5, 48))}})
numpy.savez("outputs.npz", *outputs)
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("stranger"), np.random.default_rng(0)
    weights = {"table": (99, 32), "matrix": (32, 48)}
    declared = {"ids": ("batch", "tokens"), INPUT: ("batch", "tokens", 48), **weights}
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "ids"], ["a"]),
            helper.make_node("MatMul", ["a", "matrix"], ["b"]),
            helper.make_node("Add", ["b", INPUT], ["sum"]),
            helper.make_node("ArgMax", ["sum"], ["best"], axis=2),
        ],
        "stranger",
        [helper.make_tensor_value_info(n, TensorProto.INT64 if n == "ids" else 1, s) for n, s in declared.items()],
        [helper.make_tensor_value_info(*output, None) for output in (("sum", 1), ("best", TensorProto.INT64))],
        [numpy_helper.from_array(rng.normal(size=shape).astype("f4"), name) for name, shape in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, folder / NAME, save_as_external_data=True)
    np.save(folder / "ids.npy", rng.integers(99, size=(2, 5)))
    board = {**os.environ, "TKD_SYSROOT": str(write_tx2(folder / "tx2"))}  # for its heat sensors
    done = run(
        "tkd_host", "tune", NAME, "--out", "out", "--trials", 12, "--input", "ids=ids.npy", cwd=folder, env=board
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.engine
def test_a_few_lines_of_python_run_the_library(tuned):
    subprocess.run([sys.executable, "-c", IN_PYTHON], cwd=tuned, check=True)
    inputs = {"ids": np.load(tuned / "ids.npy"), INPUT: np.ones((2, 5, 48), "f4")}
    expected = onnxruntime.InferenceSession(tuned / NAME).run(None, inputs)
    for found, wanted in zip(np.load(tuned / "outputs.npz").values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_profile_is_a_table_or_json(tuned):
    profile = json.loads(run("tkd_agent", "profile", "out", "--json", cwd=tuned).stdout)
    assert profile["latency_ms"] > 0
    assert all(kernel["ms"] > 0 and isinstance(kernel["nodes"], list) for kernel in profile["kernels"])
    heading, *rows, total = run("tkd_agent", "profile", "out", cwd=tuned).stdout.splitlines()
    assert ("ONNX nodes" in heading, len(rows), "a whole call" in total) == (True, len(profile["kernels"]), True)


def test_the_report_in_a_browser(tuned, browser):
    page, result = tuned / "out" / "report.html", json.loads((tuned / "out" / "result.json").read_text())
    written = page.read_bytes()
    page.unlink()
    assert run("tkd_host", "report", "out", cwd=tuned).stdout == "out/report.html\n"
    assert page.read_bytes() == written

    browser.get(page.as_uri())
    assert (browser.title, browser.find_element(By.TAG_NAME, "h1").text) == (f"{NAME} - TKD", NAME)
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img")
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")
    texts = {each.get_attribute("id"): each.text for each in browser.find_elements(By.TAG_NAME, "section")}
    assert INPUT in texts["setup"]
    assert f"{result['onnxruntime_ms']:#.3g} ms" in texts["latency"]
    assert "matmul" in texts["tasks"] or "dense" in texts["tasks"]
    assert "copying the inputs and outputs" in texts["kernels"]
    assert "than ONNX Runtime" in browser.find_element(By.CLASS_NAME, "headline").text
    assert ("advice" in texts) == (result["latency_ms"] > result["onnxruntime_ms"])
    assert "building" in texts["time"]
    assert "The board reached" in texts["heat"]
    for chart in ("progress", "predictions", "heat"):
        frame = browser.find_element(By.CSS_SELECTOR, f"#{chart} svg").rect
        dots = [dot.rect for dot in browser.find_elements(By.CSS_SELECTOR, f"#{chart} circle")]
        assert dots
        assert all(dot["width"] > 2 and frame["y"] < dot["y"] < frame["y"] + frame["height"] for dot in dots)
    browser.set_window_size(400, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_folder_from_before_reports_gets_one_from_its_result(tmp_path):
    (tmp_path / "result.json").write_bytes(msgspec.json.encode(RESULT))
    assert run("tkd_host", "report", tmp_path).returncode == 0
    assert "TVM, untuned" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it relies on an instruction that AMD dropped")
@pytest.mark.skipif(ENGINE != "ansor", reason="it builds with Relay")
def test_a_library_for_another_processor_is_named_and_kills_nobody(tmp_path):
    import tvm
    from tvm import relay

    model = onnx_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": (16, 16)}, {"w": (16, 16)})
    target = "llvm -mcpu=bdver1"  # with FMA4
    with tvm.transform.PassContext(opt_level=3):
        module, _ = relay.frontend.from_onnx(onnx.load_from_string(model))
        relay.build(module, target).export_library(tmp_path / "model.so")
    changes = {"target": target, "threads": 999, "inputs": {"x": ["float32", [16, 16]]}}
    (tmp_path / "result.json").write_text(json.dumps({**msgspec.to_builtins(RESULT), **changes}))

    done = run("tkd_agent", "run", tmp_path)
    assert done.returncode == 2
    assert f"was built for another machine, '{target}'" in done.stderr
    assert "SIGILL" in done.stderr
    code = "from tkd_agent.running import load_library; load_library('.')"
    loading = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (loading.returncode, "was built for another machine" in loading.stderr) == (1, True)


def test_a_library_of_the_other_engine_is_named(tmp_path):
    other = "metaschedule" if ENGINE == "ansor" else "ansor"
    (tmp_path / "result.json").write_text(json.dumps({**msgspec.to_builtins(RESULT), "engine": other}))
    done = run("tkd_agent", "run", tmp_path)
    assert (done.returncode, f"is the '{other}' engine's" in done.stderr) == (2, True)


def test_an_operator_that_is_misread_is_named_before_a_long_search(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(MISREADING)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("Softsign", ["a"], ["b"], "squash"),
        helper.make_node("Relu", ["b"], ["y"]),
    ]
    (tmp_path / "net.onnx").write_bytes(onnx_model(nodes, {"x": (16, 16)}, {"w": (16, 16)}))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = run("tkd_agent", "tune", "net.onnx", "--out", "out", "--minutes", 5, cwd=tmp_path, env=environment)
    assert (done.returncode, "differs from ONNX Runtime" in done.stderr) == (1, True), done.stderr
    assert "the Softsign operator 'squash' fails by itself" in done.stderr
    assert done.stderr.endswith("--outputs a\n")
    assert not (tmp_path / "out" / "records.json").exists()


def test_the_option_that_a_refusal_gives_works(tmp_path):
    branches = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node(op, ["a"], [name])], name, [], [onnx.ValueInfoProto(name=name)]
        )
        for name, op in (("then", "Relu"), ("else", "Neg"))
    }
    nodes = [
        helper.make_node("Abs", ["x"], ["a"]),
        helper.make_node("Constant", [], ["usual"], value_int=16000),
        helper.make_node("Equal", ["rate", "usual"], ["is_usual"]),
        helper.make_node("If", ["is_usual"], ["the scores"], **branches),
        helper.make_node("Unique", ["the scores"], ["y"]),
    ]
    model = onnx.load_from_string(onnx_model(nodes, {"x": (8,)}))
    model.graph.input.append(helper.make_tensor_value_info("rate", TensorProto.INT64, []))
    onnx.save(model, tmp_path / "net.onnx")
    options = []
    while (
        done := run("tkd_agent", "tune", "net.onnx", "--out", "out", "--trials", 0, *options, cwd=tmp_path)
    ).returncode:
        assert (done.returncode, len(options) < 4) == (2, True), done.stderr
        options += shlex.split(done.stderr.rpartition(": ")[2])
    assert options == ["--fix", "rate=16000", "--outputs", "the scores"]
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert (list(result["inputs"]), list(result["outputs"])) == (["x"], ["the scores"])


def test_a_failing_linker_is_not_blamed_on_an_operator(tmp_path):
    (tmp_path / "cc").write_text(FULL_LINKER.format(real=shutil.which("cc")))
    (tmp_path / "cc").chmod(0o755)
    (tmp_path / "net.onnx").write_bytes(onnx_model([helper.make_node("Relu", ["x"], ["y"])], {"x": (8,)}))
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = run("tkd_agent", "tune", "net.onnx", "--out", "out", "--trials", 0, cwd=tmp_path, env=environment)
    assert (done.returncode, "No space left" in done.stderr, "by itself" in done.stderr) == (1, True, False), (
        done.stderr
    )


def test_a_library_is_asked_for_by_its_folder(tuned):
    done = run("tkd_agent", "run", "out/model.so", cwd=tuned)
    assert (done.returncode, "give the folder" in done.stderr) == (2, True)
