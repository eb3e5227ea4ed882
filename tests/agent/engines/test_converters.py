"""Simplified models through the installed engine, against ONNX Runtime."""

import random
import threading

import numpy as np
import onnx
import pytest
from onnx import helper

import operators
from samples import ENGINE, onnx_model, planned
from tkd_agent.engines.protocol import load_compiler
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.verify.compare import is_correct
from tkd_core.errors import InputError

pytestmark = pytest.mark.engine
node = helper.make_node


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with WorkerPool(tmp_path_factory.mktemp("work"), "cpu", None, threading.Event()) as opened:
        yield opened


def test_a_sample_of_onnxs_own_tests_pass_or_are_refused_by_name(workers):
    cases = filter(None, map(operators.read_case, random.Random(0).sample(operators.names(), 16)))
    outcomes = [operators.try_case(workers, case) for case in cases]
    others = [each for each in outcomes if each[0] != operators.PASSED]
    assert all(outcome == operators.REFUSED and " operator " in cause for outcome, cause in others), others
    assert len(outcomes) - len(others) >= 10


@pytest.mark.parametrize("name", ["test_einsum_inner_prod", "test_logsoftmax_large_number", "test_top_k_smallest"])
def test_a_case_that_one_engine_would_misread(workers, name):
    assert operators.try_case(workers, operators.read_case(name)) == (operators.PASSED, "")


def test_an_input_may_be_empty(workers):
    nodes = [node("Concat", ["cache", "x"], ["keys"], axis=0), node("MatMul", ["keys", "w"], ["y"])]
    model = onnx.load_from_string(onnx_model(nodes, {"cache": ("past", 8), "x": (1, 8)}, {"w": (8, 4)}))
    case = operators.Case("first token", model, {"cache": np.zeros((0, 8), "f4")})
    assert operators.try_case(workers, case) == (operators.PASSED, "")


def test_recurrent_layers_of_each_kind_run_as_loops(workers):
    nodes, weights, kinds = [], {}, [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1})]
    for n, (name, gates, options) in enumerate([*kinds, ("LSTM", 4, {})]):
        weights.update({f"w{n}": (2, 5 * gates, 3), f"r{n}": (2, 5 * gates, 5), f"b{n}": (2, 10 * gates)})
        states, outputs = ["state", "cells"][: gates // 4 + 1], [f"y{n}", f"h{n}", "c"][: gates // 4 + 2]
        operands = ["x", f"w{n}", f"r{n}", f"b{n}", "", *states]
        nodes.append(node(name, operands, outputs, hidden_size=5, direction="bidirectional", **options))
    nodes.append(node("Sum", [name for each in nodes for name in each.output], ["sum"]))
    inputs = {"x": (300, 2, 3), "state": (2, 2, 5), "cells": (2, 2, 5)}  # too many steps to unroll
    case = operators.Case("layers", onnx.load_from_string(onnx_model(nodes, inputs, weights)), {})
    assert operators.try_case(workers, case) == (operators.PASSED, "")


def check(folder, model):
    engine, library = load_compiler(), str(folder / "model.so")
    (network,) = store_networks(["net"], [model], {}, folder)
    build_untuned(network, engine.describe_device("cpu", 1), library)
    return is_correct(network, library, 0)


def test_a_convolution_of_one_channel_has_a_task(tmp_path):
    model = onnx_model([node("Conv", ["x", "w"], ["y"])], {"x": (1, 1, 9, 9)}, {"w": (1, 1, 3, 3)})
    engine, (network,) = load_compiler(), store_networks(["net"], [model], {}, tmp_path)
    assert planned(network, engine.describe_device("cpu", 1))[1].tasks


def test_a_local_function_is_inlined(tmp_path):
    model = onnx.load_from_string(onnx_model([node("Twice", ["x"], ["y"], domain="own")], {"x": (4,)}, domains=["own"]))
    body = [node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], body, model.opset_import[:1]))
    model.ir_version = 8
    assert check(tmp_path, model.SerializeToString())


TO_INTEGERS = node("Cast", ["x"], ["n"], to=onnx.TensorProto.INT64)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (
            [node("NonZero", ["x"], ["a"]), node("ReduceMax", ["a"], ["y"])],
            "the NonZero operator 'a' of net has a size that depends on the data",
        ),
        ([TO_INTEGERS, node("Reshape", ["x", "n"], ["y"])], "the Reshape operator 'y' of net"),
        ([TO_INTEGERS, node("ReduceSum", ["x", "n"], ["y"], name="total")], "the ReduceSum operator 'total' of net"),
        ([node("Relu", ["x"], ["a"]), node("Concat", ["a", "x"], ["b"], axis=3), node("Relu", ["b"], ["y"])], "Concat"),
    ],
)
def test_a_refusal_names_the_operator(tmp_path, nodes, words):
    with pytest.raises(InputError, match=words):
        check(tmp_path, onnx_model(nodes, {"x": (1,)}))


@pytest.mark.skipif(ENGINE != "ansor", reason="Relax's importer types each node as it goes")
def test_the_work_of_reading_a_node_does_not_grow_with_the_nodes_before_it(tmp_path, monkeypatch):
    from tvm.relay.frontend import onnx as importer

    from tkd_agent.engines.ansor.graph.importing import untuned_module
    from tkd_agent.engines.ansor.graph.rewriting import in_order

    sizes, fold = [], importer.fold_constant
    monkeypatch.setattr(importer, "fold_constant", lambda graph: sizes.append(len(in_order(graph))) or fold(graph))
    nodes = [helper.make_node("Tanh", [f"x{n}"], [f"x{n + 1}"]) for n in range(40)]
    (network,) = store_networks(["chain"], [onnx_model(nodes, {"x0": (4,)})], {}, tmp_path)
    whole = len(in_order(untuned_module(network)["main"].body))
    assert (len(sizes), sizes[-1] == sizes[0], whole > 40) == (40, True, True)
