from hypothesis import given
from hypothesis import strategies as st

from tkd_agent.graph.executable import Argument, Code, Step
from tkd_agent.graph.memory import plan_memory

KERNEL = Code("kernel.o", "kernel")


@given(st.data())
def test_no_result_is_overwritten_while_something_still_reads_it(data):
    steps, count = [], 2  # an input and a weight come first
    for _ in range(data.draw(st.integers(1, 12))):
        inputs = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=3))
        reshapes = data.draw(st.booleans())
        outputs = list(range(count, count + (1 if reshapes else data.draw(st.integers(1, 2)))))
        steps.append(Step(None, inputs[:1], outputs) if reshapes else Step(KERNEL, inputs, outputs))
        count += len(outputs)
    tensors = [Argument("float32", (data.draw(st.integers(1, 200)),), constant=n == 1) for n in range(count)]
    kept = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=3))
    plan = plan_memory(tensors, [0], steps, kept)

    value, memory = {0: 0, 1: 1}, {plan.homes[tensor]: tensor for tensor in (0, 1) if tensor in plan.homes}
    for step in steps:
        for tensor in step.outputs:
            value[tensor] = tensor if step.code else value[step.inputs[0]]
            if step.code:
                memory[plan.homes[tensor]] = tensor
                assert plan.buffers[plan.homes[tensor]].weight is None
                assert plan.buffers[plan.homes[tensor]].size >= tensors[tensor].size
        assert all(memory[plan.homes[tensor]] == value[tensor] for tensor in step.inputs + step.outputs)
    assert all(memory[plan.homes[tensor]] == value[tensor] for tensor in [0, *kept])

    arena = [buffer for buffer in plan.buffers if buffer.weight is None]
    assert all(buffer.offset % 64 == 0 for buffer in plan.buffers)
    ends = [buffer.offset for buffer in arena[1:]] + [plan.arena_bytes]
    assert all(buffer.offset + buffer.size <= end for buffer, end in zip(arena, ends))


def test_a_chain_needs_two_buffers_besides_its_input():
    steps = [Step(KERNEL, [n], [n + 1]) for n in range(9)]
    assert len(plan_memory([Argument("float32", (4,))] * 10, [0], steps, [9]).buffers) == 3
