"""The GPU's tilings, with no TVM: whatever the shape and the device, what is proposed fits, and reads back."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tkd_agent.engines.protocol import SearchRequest, Task
from tkd_agent.search.cost_model import student_at
from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_agent.search.guide import search_round
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.gpu.fitting import kernel_class
from tkd_agent.search.spaces.gpu.steps import written_tiling
from tkd_agent.search.spaces.gpu.tilings import BLOCKS, THREADS
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.features.gpu_tiles import demands
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Operation, Read
from tkd_core.records.logs import make_record, read_logs
from tkd_core.records.program import Program

TX2, H100 = (Device(name, "gpu", "cuda", warp=32, max_threads=1024, **known_limits(name)) for name in ("tx2", "h100"))
MALI = Device("mali", "gpu", "opencl", warp=4, max_threads=64, shared_bytes=2 << 10, multiprocessors=2)
SHIPPED = read_logs([SHIPPED_SCHEDULES["gpu"]]).records


class Writer:
    def program(self, steps):
        return Program.of(["task", "cuda"], steps)


def convolution(size, inputs, outputs, window, stride, dtype="float32"):
    """In NHWC. With no `inputs`, it is depthwise."""
    extents = (1, size, size, outputs, window, window, *filter(None, [inputs]))

    def read(source, *indices):
        terms = tuple(tuple((axis, float(step)) for axis, step in index if extents[axis] > 1) for index in indices)
        return Read(source, tuple(1 + sum(int(by) * (extents[axis] - 1) for axis, by in each) for each in terms), terms)

    channel = [(6, 1)] if inputs else []
    image = read(0, [], [(1, stride), (4, 1)], [(2, stride), (5, 1)], channel or [(3, 1)])
    filters = read(1, [(4, 1)], [(5, 1)], channel, [(3, 1)])
    main = Operation(extents[:4], extents[4:], (image, filters), 3, dtype=dtype)
    return Operation(image.shape, dtype=dtype), Operation(filters.shape, dtype=dtype), main


def proposed(computation, device, student=None, records=(), **request):
    task, space = Task("task", "", computation, (), True, 1, ""), space_of(computation, device, True)
    sources = ScheduleDatabase(device, records, SHIPPED).sources(task)
    guide = student and student_at(student, task, device)
    proposal = search_round(space, Writer(), guide, SearchRequest(sources=sources, **request))
    return space, [candidate.program for candidate in proposal.best + proposal.sampled]


@settings(max_examples=25)
@given(
    st.sampled_from([1, 7, 13, 56, 97]),
    st.sampled_from([0, 1, 3, 64, 1009]),
    st.sampled_from([1, 10, 96, 255, 1031]),
    st.sampled_from([(1, 1), (1, 2), (3, 1), (7, 2), (16, 16)]),
    st.sampled_from(["float32", "float16"]),
    st.sampled_from([TX2, H100, MALI]),
)
def test_every_proposal_keeps_to_the_devices_limits_and_reads_back(size, inputs, outputs, window, dtype, device):
    computation = convolution(size, inputs, outputs, *window, dtype)
    space, first = proposed(computation, device)
    _, later = proposed(computation, device, parents=first[:1], measured=first[:1], descend=True)
    assert first
    assert first[0] not in later
    for program in first + later:
        tiling, schedule = written_tiling(space.tilings, program.steps), parse_steps(program.steps, computation)
        ((threads, _, shared),) = demands(schedule, device)  # as the student's features count them, in float32
        assert threads == space.tilings.level(tiling, THREADS) <= device.max_threads
        assert schedule.kernels[0].blocks == space.tilings.level(tiling, BLOCKS)
        if all(space.tilings.is_staged(tiling, read) for read in space.tilings.main.reads):
            assert shared * np.dtype(dtype).itemsize / 4 <= device.shared_bytes
        assert math.prod(space.tilings.thread_tile(tiling)) * threads < device.block_registers


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_first_pick_for_a_tx2_fills_it_and_reuses_what_it_loads(dtype):
    space, programs = proposed(convolution(20, 96, 160, 3, 1, dtype), TX2, str(SHIPPED_STUDENTS["gpu"]), descend=True)
    tilings, first = space.tilings, space.read(programs[0])
    assert (tilings.reuse(first) >= 2, tilings.level(first, BLOCKS) >= 2) == (True, True)
    assert {tilings.pairs(space.read(program)) for program in programs} == {dtype == "float16"}
    assert {space.read(program).staged for program in programs} == {True, False}


def test_a_devices_own_records_come_before_the_shipped_schedules():
    tuned, wanted = convolution(20, 96, 160, 3, 1), convolution(24, 64, 128, 3, 1)
    _, (program, *_) = proposed(tuned, TX2)
    record = make_record(TX2, tuned, Program.of(["earlier", "cuda"], program.steps), [1e-3], 0)
    task = Task("task", "", wanted, (), True, 1, "")
    sources = ScheduleDatabase(TX2, [record], SHIPPED).sources(task)
    assert (sources[0].program, len(sources)) == (record.program, 16)
    depthwise = ScheduleDatabase(TX2, [record], SHIPPED).sources(
        replace(task, computation=convolution(24, 0, 64, 3, 1))
    )
    assert {kernel_class(source.computation) for source in depthwise} == {"depthwise"}
