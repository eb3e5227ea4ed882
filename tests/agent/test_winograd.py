"""Winograd's three operators, compiled into a whole network by a real worker."""

import threading

from onnx import helper

from samples import onnx_model
from tkd_agent.comparison import compare
from tkd_agent.engines import Engine
from tkd_agent.preparing import distinct_tasks, store_networks
from tkd_agent.workers.workshop import Workshop


def test_odd_sizes_uneven_padding_and_fused_tails_match_onnx_runtime(tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "first", "bias"], ["a"], pads=[0, 2, 1, 1]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "second"], ["c"], pads=[1] * 4),
        helper.make_node("Add", ["c", "b"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": (2, 3, 14, 5)}, {"first": (68, 3, 3, 3), "bias": (68,), "second": (68, 68, 3, 3)})
    (network,) = store_networks(["tall"], [model], {}, tmp_path)
    with Workshop(tmp_path, "cpu", None, threading.Event()) as workshop:
        tasks, device, library = distinct_tasks(workshop, [network]), workshop.device, str(tmp_path / "model.so")
        with workshop.runner() as worker:
            programs = [worker.call(Engine.sample, task, device, 1, 0, timeout=120)[0] for task in tasks]
            applied = worker.call(Engine.compile, network, device, programs, library, timeout=300)
            (verdict,) = worker.call(compare, network, [library], 1, 0, timeout=120).libraries
    assert [task.computation[-1].spatial for task in tasks] == [(36, 2 * 4 * 2, 68)] * 2
    assert applied == 2
    assert verdict.correct
