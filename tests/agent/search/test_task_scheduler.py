"""How the budget is shared, on made-up timings."""

from samples import product
from tkd_agent.engines.protocol import Algorithm, Extraction, FixedKernel, Task
from tkd_agent.search.roofline import Peak
from tkd_agent.search.task_scheduler import TaskScheduler
from tkd_agent.search.task_state import TaskState
from tkd_core.hardware.device import Device
from tkd_core.records.logs import Outcome, make_record
from tkd_core.records.program import Program

PEAK = Peak(operations=2e6, weight_bytes=1e9, activation_bytes=1e9)  # a task's floor is its size, in seconds


def scheduler(groups, tasks, fixed_kernels=()):
    """`tasks` gives each one's floor, and then the latencies of its trials."""
    states, seconds = {}, dict(fixed_kernels)
    for key, (floor, *latencies) in tasks.items():
        states[key] = TaskState(Task(key, key, product(floor, 1000, 1000), (), True, 1.0, ""))
        for latency in latencies:
            program = Program.of([key, "llvm"], [])
            states[key].add(make_record(Device("cpu", "cpu", "llvm"), None, program, [latency], Outcome.OK))
            seconds[key] = min(latencies)
    kernels = [state.task for state in states.values()], [FixedKernel(key, (), "") for key in fixed_kernels]
    return TaskScheduler(Extraction(*kernels, groups, 0, 0), states, PEAK, seconds.get)


def alone(**counts):
    return {key: [Algorithm("direct", {key: count}, {})] for key, count in counts.items()}


def test_trials_go_to_the_largest_saving_and_not_to_the_largest_task():
    tasks = {"near the peak": (100, 115), "far": (10, 30), "far and frequent": (10, 30)}
    priorities = scheduler(alone(**{"near the peak": 1, "far": 1, "far and frequent": 3}), tasks).priorities()
    assert sorted(priorities, key=priorities.get) == ["near the peak", "far", "far and frequent"]


def test_a_task_converges_at_the_peak_or_when_it_stalls_or_hardly_matters():
    improving = [300 - 4 * n for n in range(60)]
    tasks = {
        "peak": (9000, *[9100] * 30),
        "stalled": (10, *[90] * 60),
        "slight": (1, *[2] * 30),
        "open": (10, *improving),
        "new": (1,),
    }
    assert scheduler(alone(**dict.fromkeys(tasks, 1)), tasks).priorities().keys() == {"open", "new"}


def test_a_rival_algorithm_is_tried_only_if_it_could_win():
    groups = {
        "layer": [Algorithm("direct", {"direct": 1}, {}), Algorithm("winograd", {"product": 1}, {"transform": 1})]
    }

    def tried(*product_trials):
        return (
            scheduler(groups, {"direct": (40,), "product": (10, *product_trials)}, {"transform": 5}).priorities().keys()
        )

    assert tried() == tried(20) == {"product"}
    assert tried(80) == {"direct"}


def test_a_fixed_kernel_that_was_never_timed_is_still_a_finalist():
    groups = {"layer": [Algorithm("direct", {"task": 1}, {}), Algorithm("untuned", {}, {"own": 1})]}
    assert len(scheduler(groups, {"task": (1, 10)}, {"own": None}).finalists("layer")) == 2
    assert scheduler(groups, {"task": (1, 10)}, {"own": 2}).finalists("layer") == groups["layer"][1:]
