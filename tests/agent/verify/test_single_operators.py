from onnx import TensorProto, helper

from samples import onnx_model
from tkd_agent.frontend.network import Network
from tkd_agent.verify.single_operators import cut_out


def branch(operator):
    output = helper.make_tensor_value_info(operator, TensorProto.FLOAT, [4])
    return helper.make_graph([helper.make_node(operator, ["a"], [operator])], operator, [], [output])


def test_operators_are_cut_out_if_they_lie_between_an_input_and_an_output(tmp_path):
    nodes = [
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("Exp", ["x"], ["unread"]),
        helper.make_node("Constant", [], ["yes"], value=helper.make_tensor("", TensorProto.BOOL, [], [True])),
        helper.make_node("If", ["yes"], ["b"], then_branch=branch("Abs"), else_branch=branch("Sin")),
        helper.make_node("Cos", ["w"], ["constant"]),
        helper.make_node("Add", ["b", "constant"], ["y"]),
    ]
    path = tmp_path / "net.onnx"
    path.write_bytes(onnx_model(nodes, {"x": (4,)}, {"w": (4,)}))
    _, *operators = cut_out(Network("net", str(path), {"x": ("float32", (4,))}, ("y",)), 0, str(tmp_path))
    assert [(each.name, list(each.inputs)) for each in operators] == [
        ("the Relu operator 'a'", ["x"]),
        ("the Add operator 'y'", ["b"]),
    ]
