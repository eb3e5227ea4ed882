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


@pytest.mark.parametrize("out", ["./my net.onnx", "weights", "x.npy", "."])
def test_nothing_that_it_reads_is_overwritten(folder, out):
    onnx.save(onnx.load_from_string(block()), "my net.onnx", save_as_external_data=True, location="weights")
    np.save("x.npy", np.ones((3, 128), "f4"))
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(["simplify", "my net.onnx", "--out", out, "--fix", "x=x.npy"]) == 2
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@needs_a_desk
@pytest.mark.parametrize(
    ("name", "domain", "reason"), [("BitwiseNot", "", "has no form at opset 16"), ("Own", "mine", "Runtime lacks")]
)
def test_an_operator_that_a_runtime_lacks_is_refused_with_the_outputs_before_it(folder, capsys, name, domain, reason):
    nodes = [
        helper.make_node("Cast", ["x"], ["whole"], to=onnx.TensorProto.INT32),
        helper.make_node(name, ["whole"], ["changed"], domain=domain),
        helper.make_node("Cast", ["changed"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    (folder / "odd.onnx").write_bytes(onnx_model(nodes, {"x": (9,)}, opset=18, domains=["mine"]))
    command = ["simplify", "odd.onnx", "--out", "old.onnx"]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert f"the {name} operator" in message
    assert reason in message
    assert main([*command, *shlex.split(message.rpartition(": ")[2])]) == 0


@needs_a_desk
@pytest.mark.parametrize(("last", "status"), [("picked", 2), ("number", 0)])
def test_an_integer_that_only_chooses_a_branch_must_be_fixed(folder, last, status):
    """One that is also computed with is data, and then both branches run."""

    def branch(operator):
        result = helper.make_tensor_value_info(operator, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, ["x"], [operator])], operator, [], [result])

    nodes = [
        helper.make_node("Cast", ["token"], ["is_set"], to=onnx.TensorProto.BOOL),
        helper.make_node("Cast", ["token"], ["number"], to=onnx.TensorProto.FLOAT),
        helper.make_node("If", ["is_set"], ["picked"], then_branch=branch("Abs"), else_branch=branch("Neg")),
        helper.make_node("Add", ["picked", last], ["y"]),
    ]
    model = onnx.load_from_string(onnx_model(nodes, {"x": (9,)}))
    model.graph.input.append(helper.make_tensor_value_info("token", onnx.TensorProto.INT64, [1]))
    onnx.save(model, "branch.onnx")
    assert main(["simplify", "branch.onnx", "--out", "old.onnx"]) == status
    assert main(["simplify", "branch.onnx", "--out", "old.onnx", "--fix", "token=true"]) == 0
