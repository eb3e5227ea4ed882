import json

from hypothesis import given
from hypothesis import strategies as st

from tkd_agent.engines import Argument
from tkd_agent.engines.ansor.graph.executor import RESHAPE, Node, executor_graph


@given(st.data())
def test_no_result_is_overwritten_while_something_still_reads_it(data):
    nodes, count = [], 1
    for _ in range(data.draw(st.integers(1, 12))):
        inputs = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=3))
        reshapes = inputs[0] > 0 and data.draw(st.booleans())
        outputs = list(range(count, count + (1 if reshapes else data.draw(st.integers(1, 2)))))
        nodes.append(Node(RESHAPE, inputs[:1], outputs) if reshapes else Node("kernel", inputs, outputs))
        count += len(outputs)
    tensors = [Argument("float32", (data.draw(st.integers(1, 9)),)) for _ in range(count)]
    kept = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=3))
    storage = json.loads(executor_graph(tensors, {"x": 0}, nodes, kept))["attrs"]["storage_id"][1]

    value, memory = {0: 0}, {storage[0]: 0}
    for node in nodes:
        for tensor in node.outputs:
            value[tensor] = value[node.inputs[0]] if node.kernel == RESHAPE else tensor
            if node.kernel != RESHAPE:
                memory[storage[tensor]] = tensor
        assert all(memory[storage[tensor]] == value[tensor] for tensor in node.inputs + node.outputs)
    assert all(memory[storage[tensor]] == value[tensor] for tensor in [0, *kept])


def test_a_chain_needs_two_buffers():
    nodes = [Node("kernel", [n], [n + 1]) for n in range(9)]
    graph = json.loads(executor_graph([Argument("float32", (4,))] * 10, {"x": 0}, nodes, [9]))
    assert len(set(graph["attrs"]["storage_id"][1][1:])) == 2
