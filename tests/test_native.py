"""What a job ships, in the hands of a C program, of a Python with no TVM, and of the last release's users."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnx import TensorProto, helper, numpy_helper

from gpus import require
from handmade import handmade_library
from hosting import RESULT
from samples import ENGINE, ROOT, onnx_model, run, tiny_network
from tkd_agent.engines.protocol import load_compiler
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.running import load_library
from tkd_agent.runtime.binding import Library
from tkd_agent.verify.compare import is_correct
from tkd_core.errors import InputError
from tkd_core.jobs.native import attachments

pytestmark = pytest.mark.engine
X = np.random.default_rng(1).normal(size=(4, 8, 12, 12)).astype("f4")
WITHOUT_TVM = """
import sys, numpy
sys.modules.update(tvm=None, onnx=None, onnxruntime=None, scipy=None, zmq=None)
from tkd_agent.running import load_library
numpy.save("y.npy", load_library("out")({"x": numpy.load("x.npy")})[0])
"""


def detector():
    """Its inputs are not in the order of their use, one is unused, and its outputs include an input and a weight."""
    graph = helper.make_graph(
        [
            helper.make_node("Sub", ["entrée", "kernel"], ["a"]),
            helper.make_node("TopK", ["a", "k"], ["scores", "places"], axis=1),
            helper.make_node("Flatten", ["kernel"], ["flat"], axis=0),
            helper.make_node("Identity", ["anchors"], ["boxes"]),
            helper.make_node("Greater", ["a", "kernel"], ["found"]),
        ],
        "detector",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (3, 40, 2)) for name in ("kernel", "spare", "entrée")],
        [onnx.ValueInfoProto(name=name) for name in ("places", "scores", "flat", "boxes", "found")],
        [numpy_helper.from_array(np.array([5]), "k"), numpy_helper.from_array(np.arange(6, dtype="f4"), "anchors")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    for model, out, name in ((tiny_network(batch=4), "out", "model"), (detector(), "det", "det")):
        (folder / f"{out}.onnx").write_bytes(model)
        done = run("tkd_agent", "tune", f"{out}.onnx", "--out", out, "--name", name, "--trials", 0, cwd=folder)
        assert (done.returncode, "did not compile" in done.stderr) == (0, False), done.stderr
    return folder


def expected_of(model, inputs):
    return onnxruntime.InferenceSession(model).run(None, inputs)


def build_examples(build, model, det, *options):
    """With a PATH that has the compilers, and no Python."""
    require(shutil.which("cmake"), "install cmake")
    (tools := build / "tools").mkdir()
    for name in ("cmake", "make", "cc", "c++", "as", "ld", "sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    configure = "-S", ROOT / "examples/native", "-B", build, f"-DMODEL={model}", f"-DDETECTOR={det}", *options
    for arguments in (configure, ("--build", build)):
        subprocess.run([tools / "cmake", *arguments], env={"PATH": str(tools)}, check=True)


def test_the_examples_build_and_run_with_neither_tvm_nor_python(shipped, tmp_path):
    strict = "-Wall -Wextra -Werror"
    build_examples(
        tmp_path, shipped / "out", shipped / "det", f"-DCMAKE_C_FLAGS={strict}", f"-DCMAKE_CXX_FLAGS={strict}"
    )
    X.tofile(tmp_path / "x.bin")
    name, *numbers = subprocess.check_output([tmp_path / "run", tmp_path / "x.bin"], env={}, text=True).split()
    assert name == "y:"
    np.testing.assert_allclose(
        np.array(numbers, float), expected_of(shipped / "out.onnx", {"x": X})[0][0, :8], atol=1e-3
    )
    assert "each gave what it gave alone" in subprocess.check_output([tmp_path / "together"], env={}, text=True)
    loaded = subprocess.check_output(["ldd", tmp_path / "together"], env={"PATH": os.defpath}, text=True)
    assert not [line for line in loaded.splitlines() if "tvm" in line.split()[0] or "python" in line.split()[0]]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_two_models_and_two_instances_run_at_once_under_a_sanitizer(sanitizer, tmp_path, monkeypatch):
    """A sanitizer cannot see into TVM's machine code, so the other model's kernels are written in C."""
    device = load_compiler().describe_device("cpu", 2)
    load_compiler().platform(device)  # it loads a little C into this process, which has no sanitizer
    monkeypatch.setenv("CC", f"cc -g -fsanitize={sanitizer}")
    (network,) = store_networks(["tiny"], [tiny_network(batch=4)], {}, tmp_path)
    path = tmp_path / "libdet.so"
    build_untuned(msgspec.structs.replace(network, library="det"), device, str(path))
    for library in (path, handmade_library(tmp_path, calls=8)):
        assert f"lib{sanitizer[0]}san".encode() in library.read_bytes()
        for name, content in attachments(library).items():
            (tmp_path / name).write_bytes(content)
    (tmp_path / "build").mkdir()
    build_examples(tmp_path / "build", tmp_path, tmp_path, f"-DCMAKE_CXX_FLAGS=-fsanitize={sanitizer}")
    # GCC's sanitizers fail under the wide address randomisation of recent kernels.
    done = subprocess.run(["setarch", platform.machine(), "-R", tmp_path / "build/together"], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_python_runs_a_library_with_numpy_and_no_tvm(shipped):
    np.save(shipped / "x.npy", np.asfortranarray(X, float))
    subprocess.run([sys.executable, "-c", WITHOUT_TVM], cwd=shipped, check=True)
    np.testing.assert_allclose(np.load(shipped / "y.npy"), expected_of(shipped / "out.onnx", {"x": X})[0], atol=1e-3)


def test_python_keeps_to_tvms_variable_for_threads(shipped, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    before = psutil.Process().num_threads()
    network = load_library(shipped / "out")
    assert (network({"x": X})[0].shape, psutil.Process().num_threads() <= before) == ((4, 24), True)


def test_inputs_and_outputs_are_the_models_own_and_the_result_describes_them(shipped):
    rng = np.random.default_rng(0)
    inputs = {
        name: rng.integers(9, size=(3, 40, 2)).astype("f4") for name in ("kernel", "spare", "entrée")
    }  # with ties
    expected = expected_of(shipped / "det.onnx", inputs)
    for found, wanted in zip(load_library(shipped / "det")(inputs), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    result, library = json.loads((shipped / "det/result.json").read_text()), (shipped / "det/libdet.so").read_bytes()
    names = "places", "scores", "flat", "boxes", "found"
    assert [*result["outputs"].items()] == [(n, [x.dtype.name, list(x.shape)]) for n, x in zip(names, expected)]
    facts = result["library"], result["library_bytes"], result["library_sha256"]
    assert facts == ("libdet.so", len(library), hashlib.sha256(library).hexdigest())
    assert (shipped / "det/model.so").samefile(shipped / "det/libdet.so")
    assert ' * input 1: "spare", float32 [3, 40, 2]' in (shipped / "det/det.h").read_text()


@pytest.mark.parametrize("damage", [lambda whole: whole[:9000], lambda whole: whole[:-90000] + b"?" + whole[-89999:]])
def test_a_damaged_library_is_refused(shipped, tmp_path, damage):
    library = shutil.copytree(shipped / "out", tmp_path / "out") / "libmodel.so"
    library.write_bytes(damage(library.read_bytes()))
    with pytest.raises(InputError, match="is damaged"):
        load_library(tmp_path / "out")
    done = run("tkd_agent", "run", tmp_path / "out")
    assert (done.returncode, "copy both again" in done.stderr) == (2, True)


def test_the_untuned_library_is_native_too(tmp_path):
    (network,), path = store_networks(["det"], [detector()], {}, tmp_path), tmp_path / "libmodel.so"
    build_untuned(network, load_compiler().describe_device("cpu", 1), str(path))
    assert [output.dtype.name for output in Library(path).outputs] == ["int64", *["float32"] * 3, "bool"]
    assert is_correct(network, str(path), 0)


def test_a_library_for_tvms_own_executor_still_loads(tmp_path):
    """As the last release wrote it, with a result that names no file."""
    (network,), compiler = store_networks(["tiny"], [tiny_network(batch=4)], {}, tmp_path), load_compiler()
    device = compiler.describe_device("cpu", 1)
    compiler.export_for_tvm(network, device, str(tmp_path / "model.so"))
    facts = {**msgspec.to_builtins(RESULT), "engine": ENGINE, "target": device.target, "inputs": network.inputs}
    released = {name: value for name, value in facts.items() if not name.startswith(("library", "outputs"))}
    (tmp_path / "result.json").write_text(json.dumps({**released, "threads": 1}))
    np.save(tmp_path / "x.npy", X)
    assert run("tkd_agent", "run", ".", "--input", "x=x.npy", "--save", "y.npz", cwd=tmp_path).returncode == 0
    code = "import numpy, tkd_agent.running as r; numpy.save('y', r.load_library('.')({'x': numpy.load('x.npy')})[0])"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for found in (np.load(tmp_path / "y.npz")["arr_0"], np.load(tmp_path / "y.npy")):
        np.testing.assert_allclose(found, expected_of(network.path, {"x": X})[0], atol=1e-3)


@pytest.mark.skipif(ENGINE != "metaschedule", reason="only Relax's virtual machine runs such a model")
def test_a_model_whose_sizes_depend_on_its_data_keeps_its_file_for_tvm(shipped, tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["most"], value=numpy_helper.from_array(np.array([3]))),
        helper.make_node("Constant", [], ["overlap"], value=numpy_helper.from_array(np.array([0.5], "f4"))),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap"], ["kept"]),
    ]
    model = onnx.load_from_string(onnx_model(nodes, {"boxes": (1, 9, 4), "scores": (1, 1, 9)}))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, tmp_path / "nms.onnx")
    out = shutil.copytree(shipped / "out", tmp_path / "out")
    done = run("tkd_agent", "tune", tmp_path / "nms.onnx", "--out", out, "--trials", 0)
    assert (done.returncode, "gets model.so and no libmodel.so" in done.stderr) == (0, True), done.stderr
    assert [path.name for path in out.glob("*model.*")] == ["model.so"]
    assert run("tkd_agent", "run", out).returncode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it relies on instructions that AMD dropped")
def test_a_processor_that_hides_what_its_name_promises_gets_a_library_without_it(tmp_path, monkeypatch):
    compiler, (network,) = load_compiler(), store_networks(["tiny"], [tiny_network(batch=4)], {}, tmp_path)
    assert "tbm" in compiler.platform(compiler.describe_device("llvm -mcpu=bdver2", 2)).instructions
    monkeypatch.setattr("tvm.target.codegen.llvm_get_system_cpu", lambda: "bdver2")
    build_untuned(network, compiler.describe_device("cpu", 1), str(tmp_path / "libmodel.so"))
    assert is_correct(network, str(tmp_path / "libmodel.so"), 0)


@pytest.mark.parametrize("name", ["../up", "9lives", "pthread", "m"])
def test_a_name_that_c_cannot_take_is_refused(name, tiny, tmp_path):
    done = run("tkd_agent", "tune", tiny, "--out", tmp_path / "out", "--name", name)
    assert (done.returncode, "--name is" in done.stderr, (tmp_path / "out").exists()) == (2, True, False)
