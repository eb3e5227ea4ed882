"""GPU schedules, against Ansor's own sampler and TVM's own lowering."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from samples import convolution, gpu_logs, log_line, sample_gpu_programs
from tkd_agent.engines.ansor import StudentModel
from tkd_agent.engines.ansor.programs import read_state
from tkd_core.features import FEATURE_SETS, gpu_tiles
from tkd_core.features.gpu_batch import Batch
from tkd_core.hardware.device import device_from_target
from tkd_core.ir.ansor import parse_steps
from tkd_core.records.logs import decode_records, encode_records, parse_log, read_logs
from tkd_core.records.program import Program

GPU = device_from_target("gpu", "cuda")
extract = FEATURE_SETS["gpu-tiles"].extract


@pytest.fixture(scope="module", params=[("NCHW", 1), ("NCHW", 2), ("NHWC", 1), ("NHWC", 2)], ids=str)
def sampled(request):
    layout, stride = request.param
    task, programs, computation = sample_gpu_programs(convolution, layout, 24, 12, 32, 3, stride)
    schedules = [parse_steps(program.steps, computation) for program in programs]
    return SimpleNamespace(task=task, programs=programs, schedules=schedules)


def test_threads_and_shared_memory_are_those_of_the_lowered_program(sampled):
    for program, schedule in list(zip(sampled.programs, sampled.schedules))[:4]:
        lowered = tvm.lower(*sampled.task.compute_dag.apply_steps_from_state(read_state(program)))["main"]
        launch, shared = {}, []

        def visit(node, launch=launch, shared=shared):
            if isinstance(node, tvm.tir.AttrStmt) and node.attr_key == "thread_extent":
                launch[node.node.thread_tag] = int(node.value)
            elif isinstance(node, tvm.tir.Allocate) and node.buffer_var.type_annotation.storage_scope == "shared":
                shared.append(int(node.extents[0]) * tvm.DataType(node.dtype).lanes)

        tvm.tir.stmt_functor.post_order_visit(lowered.body, visit)
        (kernel,) = schedule.kernels
        assert (kernel.blocks, kernel.threads) == (launch["blockIdx.x"], launch["threadIdx.x"])
        assert sorted(Batch([kernel], GPU).fetched[0]) == sorted(shared)


def test_a_log_with_no_description_gives_the_features_of_the_live_task(sampled):
    records = parse_log([log_line(program, 1) for program in sampled.programs], "gpu").records
    logged, live = extract([record.schedule for record in records], GPU), extract(sampled.schedules, GPU)
    # A strided convolution may leave its input's last row unread, which a log cannot show.
    assert np.isclose(logged, live).all(axis=(1, 2)).mean() > 0.5
    assert np.isclose(logged, live).mean() > 0.99
    assert decode_records(encode_records(records[:1])) == records[:1]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_with_no_count_to_go_by_the_shapes_tell_the_layout(layout):
    _, (program,), computation = sample_gpu_programs(convolution, layout, 24, 12, 32, 3, 1, count=1)
    stale = json.loads(program.text)
    for step in stale[1][1]:
        if step[0] == "SP" and len(step[4]) == 1:
            step[3] = 9973
    (record,) = parse_log([log_line(Program(json.dumps(stale)), 1)], "gpu").records
    real = next(operation for operation in computation if operation.reduction)
    assert record.computation[0].reads == tuple(replace(read, packed=False) for read in real.reads)


def renumbered(kernel, order):
    """The same kernel with its axes in another order. Its buffers lie in memory as they did."""
    operation, place = kernel.operation, {old: new for new, old in enumerate(order)}
    extents, rank = [(operation.spatial + operation.reduction)[old] for old in order], len(operation.spatial)
    reads = tuple(
        replace(read, indices=tuple(tuple((place[axis], step) for axis, step in index) for index in read.indices))
        for read in operation.reads
    )
    operation = replace(operation, spatial=tuple(extents[:rank]), reduction=tuple(extents[rank:]), reads=reads[::-1])
    tiles = [(place[axis], level, extent) for axis, level, extent in kernel.tiles]
    return SimpleNamespace(kernels=[kernel._replace(operation=operation, tiles=tiles[::-1])])


def test_features_do_not_depend_on_the_order_of_operands_or_tiles(sampled):
    same = [renumbered(schedule.kernels[0], range(7)) for schedule in sampled.schedules]
    assert np.array_equal(extract(same, GPU), extract(sampled.schedules, GPU))


@given(st.permutations(range(4)), st.permutations(range(4, 7)))
@settings(max_examples=20)
def test_only_columns_about_contiguity_and_unrolling_feel_the_order_of_axes(sampled, spatial, reduction):
    """Another order is another layout of the output, and another nesting of the loops, which a GPU feels too."""
    kernels = [schedule.kernels[0] for schedule in sampled.schedules]
    before = Batch(kernels, GPU)
    after = Batch([renumbered(kernel, [*spatial, *reduction]).kernels[0] for kernel in kernels], GPU)
    for columns in (gpu_tiles.launch_columns, gpu_tiles.tile_columns, gpu_tiles.occupancy_columns):
        assert np.allclose(columns(before), columns(after))
    for counts in (lambda batch: batch.fetched, *(lambda batch, n=n: batch.loads[n] for n in before.loads)):
        assert np.array_equal(np.sort(counts(before)), np.sort(counts(after)))


def test_one_tiling_in_nchw_and_in_nhwc_holds_and_reads_as_much():
    _, programs, computation = sample_gpu_programs(convolution, "NCHW", 24, 12, 32, 3, 2)
    kernels = [parse_steps(program.steps, computation).kernels[0] for program in programs]
    (nhwc,) = [op for op in sample_gpu_programs(convolution, "NHWC", 24, 12, 32, 3, 2, count=1)[2] if op.reduction]
    moved = [renumbered(kernel, [0, 2, 3, 1, 5, 6, 4]).kernels[0]._replace(operation=nhwc) for kernel in kernels]
    before, after = Batch(kernels, GPU), Batch(moved, GPU)
    for columns in (gpu_tiles.launch_columns, gpu_tiles.tile_columns, gpu_tiles.occupancy_columns):
        assert np.allclose(columns(before), columns(after))
    assert not np.allclose(gpu_tiles.memory_columns(before), gpu_tiles.memory_columns(after))


def test_a_program_has_the_same_features_in_any_batch(sampled):
    alone = [extract([schedule], GPU)[0] for schedule in sampled.schedules[:8]]
    assert np.allclose(extract(sampled.schedules, GPU)[:8], alone, atol=1e-6)
    assert not np.allclose(extract(sampled.schedules[:8], replace(GPU, multiprocessors=2)), alone)


def test_the_shipped_student_fits_the_kind_of_task(sampled):
    scores = StudentModel().predict(sampled.task, list(map(read_state, sampled.programs)))
    assert (scores > 0).all()
    assert len(set(scores)) > len(scores) / 2


values = st.recursive(st.integers(-3, 300) | st.integers() | st.text(max_size=3) | st.none() | st.floats(), st.lists)


@given(st.data())
def test_damaged_steps_are_skipped_or_give_finite_features(sampled, data):
    program = json.loads(data.draw(st.sampled_from(sampled.programs)).text)
    step = data.draw(st.sampled_from(program[1][1]))
    step[data.draw(st.integers(0, len(step) - 1))] = data.draw(values)
    lines = [log_line(Program(json.dumps(program)), 1), log_line(sampled.programs[0], 1)]
    log = parse_log(data.draw(st.permutations(lines)), "gpu")
    assert len(log.records) + log.skipped_lines == 2
    for features in FEATURE_SETS.values():
        assert (abs(features.extract([record.schedule for record in log.records], GPU)) < 1e3).all()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("conv2d_128_128_58_58_128_3_3_2", (128, 128, 57, 57)),
        ("conv2d_128_128_28_28_128_3_3_1", (128, 128, 30, 30)),
        ("depthwise_128_336_42_42_5_5_2", (128, 336, 45, 45)),
    ],
)
@pytest.mark.parametrize("device", ["v100", "k80", "mi50"])
def test_the_public_logs_give_their_strides_away(device, name, image):
    log = read_logs([gpu_logs(f"{device}/{name}.json.gz")])
    assert log.skipped_lines == 0
    assert {record.computation[0].reads[0].shape for record in log.records} == {image}


def test_a_backup_does_not_change_what_a_logs_newer_records_compute(sampled, tmp_path):
    lines = [log_line(program, 0.001) for program in dict.fromkeys(sampled.programs)]
    for last in range(len(lines)):  # one program alone may imply another computation than all do
        older = lines[:last] + lines[last + 1 :]
        (tmp_path / "log.bak").unlink(missing_ok=True)
        (tmp_path / "log.json").write_text("".join([*older, lines[last]]))
        alone = read_logs([tmp_path]).records
        (tmp_path / "log.bak").write_text("".join(older))
        both = read_logs([tmp_path])
        assert (both.records[-1], both.skipped_lines) == (alone[-1], len(older))
