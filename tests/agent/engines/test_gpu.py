"""What Ansor's search does for a TX2, with no GPU: real TVM, sketches, lowering and verifier."""

import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import tvm
from msgspec.structs import replace
from onnx import helper

from sample_board import GPU_BRAKE
from samples import onnx_model, planned, tiny_network
from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.common.formulas import formula_of
from tkd_agent.engines.protocol import Decision, SearchRequest, load_compiler
from tkd_agent.gpu.kernels import tiled_source
from tkd_agent.graph.assembly import build_order, list_orders
from tkd_agent.hardware.board import read_board
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.measure.best import BestPrograms
from tkd_agent.measure.measurer import Measurer
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.gpu.sketches import likely_to_launch
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import by_task, encode_records
from tkd_core.records.program import Program
from tx2_limits import fits_a_tx2

pytestmark = pytest.mark.engine
MATMUL = helper.make_node("MatMul", ["x", "w"], ["y"])


@pytest.fixture
def device(tx2):
    return replace(read_board().gpu, target="cuda -arch=sm_62 -max_num_threads=256")


@pytest.fixture
def network(tmp_path):
    return store_networks(["tiny"], [tiny_network(batch=8)], {}, tmp_path)[0]


@pytest.fixture
def convolution(network, device):
    """With no tilings, as a convolution in groups would be."""
    return replace(planned(network, device)[1].tasks[0], tiled=False)


def verdict(task, device, program):
    dag = search_task(task, device).compute_dag
    return fits_a_tx2(kernels.lower_program(dag, program, device, "main"))


def with_tiles(program, tiles):
    """For each output axis: virtual threads, threads, and two levels within a thread."""
    parsed = json.loads(program.text)
    for step, factors in zip([step for step in parsed[1][1] if step[0] == "SP" and len(step[4]) == 4], tiles):
        step[4] = factors
    return Program(json.dumps(parsed))


def test_only_programs_that_verify_are_proposed_and_no_other_can_be_built(convolution, device, tmp_path):
    engine = load_compiler()
    proposal = engine.search(convolution, device, str(SHIPPED_STUDENTS["gpu"]), SearchRequest(wanted=3))
    assert [verdict(convolution, device, candidate.program) for candidate in proposal.best] == [True] * 3

    crowded = with_tiles(proposal.best[0].program, [[1, n, 1, 1] for n in (8, 12, 12, 2)])
    assert not verdict(convolution, device, crowded)
    assert not likely_to_launch(AnsorEvolution(convolution, device), [crowded.steps])[0]
    assert not AnsorEvolution(convolution, device).is_valid(crowded)
    with pytest.raises(tvm.TVMError, match="more threads or shared memory"):
        engine.build(convolution, device, crowded, str(tmp_path / "kernel.so"))

    cramped = replace(device, shared_bytes=4)
    assert not AnsorEvolution(convolution, cramped).is_valid(proposal.best[0].program)


def test_stock_ansor_builds_a_tilings_steps_into_the_same_launch(network, device):
    device, rng = replace(device, target="opencl"), np.random.default_rng(0)
    for task in planned(network, device)[1].tasks[::2]:
        space = space_of(task.computation, device, True)
        for staged in (True, False):
            program = AnsorEvolution(task, device).program(space.write(space.draw(rng)._replace(staged=staged)))
            lowered = str(kernels.lower_program(search_task(task, device).compute_dag, program, device, "main"))
            source = tiled_source(formula_of(load_compiler().task_stages(task)), task.computation, program, device)
            sizes = [int(re.search(rf'"{name}Idx.x", (\d+)', lowered)[1]) for name in ("block", "thread")]
            assert sizes == [source.launch.grid[0], source.launch.block[0]]
            assert len(re.findall(r'T.allocate.*"shared"', lowered)) == source.text.count("aligned(16)")


def test_a_block_that_would_run_out_of_a_tx2s_registers_is_avoided(convolution, device):
    (program,) = load_compiler().sample(convolution, device, 1, 0)
    steps = with_tiles(program, [[1, 4, 1, 2], [1, 12, 1, 1], [1, 12, 1, 1], [1, 1, 1, 16]]).steps
    roomy = replace(device, shared_bytes=1 << 20)
    assert not likely_to_launch(AnsorEvolution(convolution, roomy), [steps])[0]
    assert likely_to_launch(AnsorEvolution(convolution, replace(roomy, block_registers=64 << 10)), [steps])[0]


def test_a_copy_in_vectors_of_over_16_bytes_is_avoided(convolution, device):
    steps = load_compiler().sample(convolution, device, 1, 0)[0].steps
    fetch = next(step for step in steps if step[0] == "SP" and step[4] == [1])
    for lanes, likely in ((4, True), (8, False)):
        fetch[4] = [lanes]
        assert likely_to_launch(AnsorEvolution(convolution, device), [steps])[0] == likely


def test_half_precision_has_tasks_of_its_own(network, convolution, device):
    half = planned(replace(network, dtype="float16"), device)[1].tasks[0]
    assert half.key != convolution.key
    assert {argument.dtype for argument in half.arguments} == {"float16"}
    assert {operation.dtype for operation in half.computation} == {"float16"}
    assert verdict(half, device, *load_compiler().sample(half, device, 1, 0))
    pick = load_compiler().search(half, device, None, SearchRequest()).best[0].program
    text = tiled_source(formula_of(load_compiler().task_stages(half)), half.computation, pick, device).text
    assert (" = as_uint(fma(" in text, " * " in re.findall(r"sum\d+ \+= .*", text)[0]) == (True, False)  # in pairs


@pytest.mark.parametrize("lanes", [3, 5, 6])
def test_a_fetch_of_halves_has_only_vectors_that_opencl_has(device, lanes, tmp_path):
    (network,) = store_networks(["product"], [onnx_model([MATMUL], {"x": (8, 60)}, {"w": (60, 16)})], {}, tmp_path)
    network, device = replace(network, dtype="float16"), replace(device, target="opencl")
    artifacts, extraction = planned(network, device)
    (task,) = extraction.tasks
    program = json.loads(with_tiles(*load_compiler().sample(task, device, 1, 0), [[1, 2, 1, 1], [1, 2, 1, 1]]).text)
    for step in (step for step in program[1][1] if step[0] == "SP" and len(step[4]) < 4):
        step[4] = [lanes] if len(step[4]) == 1 else [60, 1]
    orders = list_orders(artifacts, Decision({}, {task.key: Program(json.dumps(program))}))
    (order,) = (order for order in orders if order.program)
    text = Path(build_order(artifacts, device, order, str(tmp_path)).code.path).read_text()
    assert set(re.findall(r"vload(\d+)", text)) == ({"3"} if lanes == 3 else set())


def test_what_is_timed_under_a_brake_is_marked_and_still_an_ansor_record(tx2, network, tmp_path):
    (tx2 / GPU_BRAKE).write_text("1")
    with WorkerPool(tmp_path, "cpu", 1, threading.Event()) as workers:
        task = distinct_tasks(workers, [network])[0]
        (program,) = load_compiler().sample(task, workers.device, 1, 0)
        records = []
        Measurer(workers, BestPrograms()).measure([(task, program)], records.append)
    assert ([record.throttled for record in records], by_task(records)) == ([True], [])
    (tmp_path / "log").write_bytes(encode_records(records))
    assert len(list(tvm.auto_scheduler.load_records(str(tmp_path / "log")))) == 1
