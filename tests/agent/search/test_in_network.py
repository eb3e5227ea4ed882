import pytest

from fake_pool import product_task
from tkd_agent.engines.protocol import Decision
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.plan import Call, Layer, Plan
from tkd_agent.search.in_network import best_of
from tkd_core.jobs.profile import KernelProfile, NetworkProfile
from tkd_core.records.program import Program

A, B = Program("a"), Program("b")
ACTIVATION, FILTERS, PLANES = (
    Argument("float32", (9,)),
    Argument("float32", (9,), True),
    Argument("float32", (36,), True),
)
PLAN = Plan(
    tensors=[ACTIVATION, FILTERS, PLANES],
    layers=[
        Layer(None, {"direct": [Call("reshape", [0], [0])]}),
        Layer("conv", {
            "direct": [Call("f", [0, 1], [0], "direct")],
            "winograd": [Call("transform", [0], [0]), Call("g", [0, 2], [0], "product")],
        }),
        Layer("pool", {"direct": [Call("h", [0], [0], "pool")]}),
    ],
    names=dict.fromkeys(["reshape", "f", "transform", "g", "h"], ""),
    reshapes=["reshape"],
    tasks={key: product_task(key, 1, 1, 1) for key in ("direct", "product", "pool")},
)  # fmt: skip


def entrant(algorithm, programs, *times):
    decision = Decision({"conv": algorithm, "pool": "direct"}, programs)
    return decision, NetworkProfile(sum(times), [KernelProfile("", [], ms) for ms in (*times, 0.1)])


@pytest.mark.parametrize(("direct_ms", "winner"), [(12, "winograd"), (10.2, "direct"), (9, "direct")])
def test_each_layer_takes_what_is_fastest_in_place_and_within_the_noise_what_is_smaller(direct_ms, winner):
    searched = entrant("winograd", {"product": A, "pool": A}, 3, 7, 2)
    first = entrant("direct", {"direct": B, "pool": B}, direct_ms, 1)
    mixed = best_of(PLAN, [searched, first])
    assert mixed.algorithms == {"conv": winner, "pool": "direct"}
    assert mixed.programs == {"pool": B, **({"product": A} if winner == "winograd" else {"direct": B})}
