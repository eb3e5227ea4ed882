import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from samples import onnx_model
from tkd_agent.cli import main
from tkd_agent.frontend.simplify import rules, simplifier
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import try_reference
from tkd_core.errors import InputError
from tkd_core.system.sessions import open_session

needs_a_desk = pytest.mark.skipif(onnxruntime.__version__.startswith("1.11."), reason="it cannot load the model")


def block(opset=20):
    """Its weights are large enough to lie in a file of their own."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Gelu", ["product"], ["active"]),
        helper.make_node("LayerNormalization", ["active", "scale"], ["y"]),
    ]
    return onnx_model(nodes, {"x": ("rows", 128)}, {"w": (128, 256), "scale": (256,)}, opset=opset)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my net.onnx").write_bytes(block())
    return tmp_path


@pytest.mark.parametrize(("opset", "ir_version"), [(999, 7), (13, 999)])
def test_a_model_that_is_too_new_is_refused_with_the_command_for_a_desk(tmp_path, opset, ir_version):
    model = onnx.load_from_string(onnx_model([helper.make_node("Relu", ["x"], ["y"])], {"x": ("n", 2)}, opset=opset))
    model.ir_version = ir_version
    (network,) = store_networks(["my net.onnx"], [model.SerializeToString()], {"n": (3,)}, tmp_path)
    with pytest.raises(InputError, match="too new") as refusal:
        try_reference(network, 0)
    command = shlex.split(str(refusal.value).split("`")[1])
    assert command == ["tkd-agent", "simplify", "my net.onnx", "--out", "simplified.onnx", "--shape", "x=3,2"]


@needs_a_desk
def test_the_file_stands_alone_suits_an_old_runtime_and_can_be_simplified_again(folder):
    assert main(["simplify", "my net.onnx", "--out", "old.onnx", "--shape", "x=3,128"]) == 0
    content = (folder / "old.onnx").read_bytes()
    model = onnx.load_from_string(content)
    assert (model.ir_version, [each.version for each in model.opset_import]) == (8, [16])

    (network,) = store_networks(["old.onnx"], [content], {}, folder)
    again = simplifier.simplify(network, loops=True)
    onnx.load_external_data_for_model(again, str(folder))
    inputs = {"x": np.random.default_rng(0).normal(size=(3, 128)).astype("f4")}
    (expected,) = open_session(block(), 1).run(None, inputs)
    for each in (content, again.SerializeToString()):
        np.testing.assert_allclose(open_session(each, 1).run(None, inputs)[0], expected, atol=1e-5)


@needs_a_desk
def test_a_wrong_rewrite_writes_no_file(folder, monkeypatch, capsys):
    monkeypatch.setitem(rules.RULES, "Gelu", lambda call: call.input().apply("Relu"))
    assert main(["simplify", "my net.onnx", "--out", "old.onnx", "--shape", "x=3,128"]) == 1
    assert "fails the check once it is simplified" in capsys.readouterr().err
    assert not (folder / "old.onnx").exists()


def test_the_model_itself_is_never_overwritten(folder):
    assert main(["simplify", "my net.onnx", "--out", "./my net.onnx", "--shape", "x=3,128"]) == 2
    assert (folder / "my net.onnx").read_bytes() == block()
