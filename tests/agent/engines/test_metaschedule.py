"""What only the MetaSchedule engine does: its traces, its database, its public cost model, and real CUDA."""

import zipfile

import numpy as np
import pytest
import tvm
from msgspec.structs import replace
from tvm import te, topi
from tvm.s_tir import meta_schedule

from samples import planned, tiny_network
from tkd_agent.engines.metaschedule import StudentModel, quick_builder
from tkd_agent.engines.metaschedule.evolution import evolution_of, make_context
from tkd_agent.engines.metaschedule.targets import parse_target, write_target
from tkd_agent.engines.metaschedule.traces import steps_of, workload_of
from tkd_agent.engines.protocol import Decision, SearchRequest, load_compiler
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import attach_measured, build_order, link_tuned, list_orders
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.search.spaces.cpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.cpu.tilings import Staging, Tilings
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError
from tkd_core.records.logs import read_logs

pytestmark = pytest.mark.engine
engine = load_compiler()
CPU = engine.describe_device("cpu", 1)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return store_networks(["tiny"], [tiny_network()], {}, tmp_path_factory.mktemp("tiny"))[0]


@pytest.fixture(scope="module")
def convolution(network):
    return planned(network, CPU)[1].tasks[0]


def outputs(module, task):
    """As stock TVM builds it."""
    rng = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(rng.random(argument.shape, "f4")) for argument in task.arguments]
    tvm.compile(module, parse_target(CPU.target))(*arrays)
    return arrays[-1].numpy()


def test_a_target_reads_as_it_is_written_and_a_wrong_one_is_named():
    text = "llvm -mattr=+neon,+dotprod -mtriple=aarch64-linux-gnu -num-cores=4"
    assert write_target(parse_target(text)) == text
    for wrong, words in (
        ("llvm -mcpu=quill", "quill"),
        ("llvm -speed=9", "does not know the target"),
        ("", "--target"),
    ):
        with pytest.raises(InputError, match=words):
            engine.describe_device(wrong, 1)


@pytest.mark.parametrize("staging", Staging)
def test_a_tiling_computes_what_its_task_does_with_the_loops_of_its_steps(convolution, staging):
    space, evolution = Tilings(convolution.computation, CPU), evolution_of(convolution, CPU)
    tiling = space.draw(np.random.default_rng(int(staging)))._replace(staging=staging)
    schedule = evolution.schedule(evolution.program(write_steps(space, tiling)))
    np.testing.assert_allclose(outputs(schedule.mod, convolution), outputs(evolution.module, convolution), rtol=1e-5)
    found = read_tiling(steps_of(schedule, workload_of(evolution.module)), convolution.computation)
    assert (found.factors, found.staging) == (tiling.factors, staging)


def test_evolution_starts_from_a_tiling_and_climbs_the_students_scores(convolution):
    student = str(SHIPPED_STUDENTS["cpu"])
    parent = engine.search(convolution, CPU, student, SearchRequest()).best[0].program
    evolution = evolution_of(convolution, CPU)
    decisions = [
        list(each)
        for each in evolution._trace(parent).decisions.values()
        if not isinstance(each, int) and hasattr(each, "__len__")
    ]
    assert sorted(tuple(map(int, each)) for each in decisions) == sorted(
        read_tiling(parent.steps, convolution.computation).factors
    )

    proposal = engine.search(
        replace(convolution, tiled=False), CPU, student, SearchRequest(parents=[parent], evolve=True)
    )
    assert all(candidate.program.trace for candidate in proposal.best)
    assert proposal.best[0].score > max(candidate.score for candidate in proposal.sampled)


def test_stock_tvm_applies_a_librarys_database_and_tkd_reads_it_back(network, convolution, tmp_path):
    artifacts = Artifacts.beside(network, CPU)
    for pick, program in enumerate(engine.sample(convolution, CPU, 2, 0)):  # a trace, and a tiling
        decision, folder = Decision({}, {convolution.key: program}, {convolution.key: 0.25}), tmp_path / str(pick)
        kernels = [build_order(artifacts, CPU, order, str(tmp_path)) for order in list_orders(artifacts, decision)]
        link_tuned(network, artifacts, CPU, decision, kernels, str(tmp_path / f"{pick}.so"))
        attach_measured(artifacts, CPU, decision, str(tmp_path / f"{pick}.so"))
        zipfile.ZipFile(tmp_path / f"{pick}.so").extractall(folder)
        database, module = (
            meta_schedule.database.JSONDatabase(work_dir=str(folder)),
            evolution_of(convolution, CPU).module,
        )
        applied = meta_schedule.tir_integration.compile_tir(database, module, parse_target(CPU.target)).mod
        assert "T.parallel" in applied.script()
        np.testing.assert_allclose(outputs(applied, convolution), outputs(module, convolution), rtol=1e-5)
        (record,) = read_logs([folder]).records
        assert (record.latency, record.computation) == (0.25, convolution.computation)


def test_the_student_guides_somebodys_own_search(tmp_path):
    a, b = te.placeholder((96, 80)), te.placeholder((80, 64))
    module, model = tvm.IRModule({"main": te.create_prim_func([a, b, topi.matmul(a, b)])}), StudentModel()
    strategy = meta_schedule.search_strategy.EvolutionarySearch(population_size=24, init_min_unmeasured=8, eps_greedy=0)
    context = make_context(module, parse_target(CPU.target), search_strategy=strategy, rand_state=1)
    database = meta_schedule.tune_tasks(
        tasks=[context], task_weights=[1], work_dir=str(tmp_path), max_trials_global=2, num_trials_per_iter=2,
        builder=quick_builder(max_workers=1), cost_model=model,
    )  # fmt: skip
    chosen = [record.as_measure_candidate() for record in database.get_all_tuning_records()]
    chance = make_context(module, parse_target(CPU.target), search_strategy="replay-trace", rand_state=2)
    chance.pre_tuning(16, 16)
    assert model.predict(context, chosen).min() > np.median(
        model.predict(context, chance.generate_measure_candidates())
    )
    assert [bool(record.latency) for record in read_logs([tmp_path / "database_tuning_record.json"]).records] == [
        True
    ] * 2


def test_a_computation_knows_its_element_types(network):
    half = planned(replace(network, dtype="float16"), CPU)[1].tasks[0]
    assert ("float16" in {operation.dtype for operation in half.computation}, half.tiled) == (True, False)


def test_a_pick_for_an_orin_is_checked_against_its_limits(network):
    orin = engine.describe_device("cuda -arch=sm_87", 1)
    task = planned(network, orin)[1].tasks[0]
    pick, *_ = engine.search(task, orin, str(SHIPPED_STUDENTS["gpu"]), SearchRequest(wanted=1)).best
    assert evolution_of(task, orin).is_valid(pick.program)
    assert not evolution_of(task, replace(orin, shared_bytes=4)).is_valid(pick.program)
