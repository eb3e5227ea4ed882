"""The shipped CPU models come from the logs in data, which hold no task of a benchmark network and no near twin."""

import math
import sys
from collections import Counter

import numpy as np
import pytest

from samples import ROOT, gpu_logs, run
from tkd_agent.predictor import Predictor
from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import read_logs
from tkd_host.learning.distiller import SHIPPED_TEACHERS
from tkd_host.learning.storage import digest, read_model

# Kernel, stride, channels in and out.
RESNET_18 = {(7, 2, 3, 64), *((3, 1, c, c) for c in (64, 128, 256, 512)), (1, 1, 512, 1000)}
RESNET_18 |= {(kernel, 2, c, 2 * c) for kernel in (1, 3) for c in (64, 128, 256)}
# Kernel, channels in, expanded and out.
MOBILENET_BLOCKS = [
    # V2
    (3, 32, 32, 16), (3, 16, 96, 24), (3, 24, 144, 24), (3, 24, 144, 32), (3, 32, 192, 32), (3, 32, 192, 64),
    (3, 64, 384, 64), (3, 64, 384, 96), (3, 96, 576, 96), (3, 96, 576, 160), (3, 160, 960, 160), (3, 160, 960, 320),
    # V3 large
    (3, 16, 16, 16), (3, 16, 64, 24), (3, 24, 72, 24), (5, 24, 72, 40), (5, 40, 120, 40), (3, 40, 240, 80),
    (3, 80, 200, 80), (3, 80, 184, 80), (3, 80, 480, 112), (3, 112, 672, 112), (5, 112, 672, 160), (5, 160, 960, 160),
    # V3 small
    (3, 16, 72, 24), (3, 24, 88, 24), (5, 24, 96, 40), (5, 40, 240, 40), (5, 40, 120, 48), (5, 48, 144, 48),
    (5, 48, 288, 96), (5, 96, 576, 96),
]  # fmt: skip
SQUEEZES = [(72, 24), (120, 32), (480, 120), (672, 168), (960, 240), (16, 8), (96, 24), (240, 64), (144, 40)]
SQUEEZES += [(288, 72), (576, 144)]
HEADS = [(320, 1280), (1280, 1000), (960, 1280), (576, 1024), (1024, 1000)]
MINILM = [(384, 384), (384, 1536), (1536, 384)]
PAIRS = [pair for _, a, b, c in MOBILENET_BLOCKS for pair in ((a, b), (b, c))]
PAIRS += [*SQUEEZES, *(pair[::-1] for pair in SQUEEZES), *HEADS, *MINILM]
BENCHMARK = {*RESNET_18, (3, 2, 3, 32), (3, 2, 3, 16), *((1, 1, *pair) for pair in PAIRS)}
BENCHMARK |= {(kernel, stride, 1, wide) for kernel, _, wide, _ in MOBILENET_BLOCKS for stride in (1, 2)}  # depthwise


def signature(computation):
    """Of the heaviest reduction, in the terms of BENCHMARK."""
    main = max((step for step in computation if step.reduction), key=lambda s: math.prod(s.spatial + s.reduction))
    if main.dtype == "int32":  # whose last reduction counts words, unless it is depthwise
        *window, words = main.reduction if len(main.reduction) != 2 else (*main.reduction, 0)
        stride = max(by for terms in main.reads[0].indices for _, by in terms)
        return window[-1] if window else 1, stride, {0: 1, 1: 3}.get(words, 4 * words), main.spatial[-1]
    if len(main.reduction) == 1:  # Winograd's products, or a matrix product
        return (
            3 if {16, 36} & {*main.spatial[:2]} and len(main.spatial) == 3 else 1,
            1,
            main.reduction[0],
            main.spatial[-1],
        )
    if main.reduction[1:] == (3, 3) and main.reduction[0] > 7:  # channels first
        return 3, 1, main.reduction[0], main.spatial[1]
    stride = dict(main.reads[0].indices[1]).get(1, 1)
    return main.reduction[0], stride, main.reduction[2] if len(main.reduction) == 3 else 1, main.spatial[-1]


@pytest.fixture(scope="module")
def measured():
    return read_logs(sorted((ROOT / "data").glob("cpu-*.json.gz"))).records


def test_the_schedule_database_is_the_best_of_the_measured_tilings():
    kinds = "tilings", "tilings-avx512", "tilings-int8", "pools-avx512"
    tilings = read_logs([ROOT / "data" / f"cpu-{kind}.json.gz" for kind in kinds]).records
    assert read_logs([SHIPPED_SCHEDULES["cpu"]]).records == ScheduleDatabase(tilings[0].device, tilings).records


def test_no_integer_record_is_taken_for_impossibly_fast(measured):
    trials = Counter(record.task for record in measured if record.computation[-1].dtype == "uint8")
    assert min(trials.values()) >= 28


def test_no_benchmark_task_or_twin_was_measured(measured):
    computations = {record.computation for record in measured}
    # A pool reads one buffer, and is no twin of a depthwise convolution.
    products = [c for c in computations if any(step.reduction and len(step.reads) == 2 for step in c)]
    signatures = set(map(signature, products))
    assert {(5, 2, 3, 48), (3, 1, 96, 96), (5, 2, 1, 336), (1, 1, 2048, 1000)} <= signatures
    assert not signatures & BENCHMARK


@pytest.mark.parametrize("path", [SHIPPED_TEACHERS["cpu"], SHIPPED_STUDENTS["cpu"]])
def test_a_shipped_model_is_small_and_knows_only_the_measured_records(measured, path):
    assert path.stat().st_size < 2 << 20
    assert set(read_model(path).info.tasks) == {record.task for record in measured}


@pytest.mark.parametrize("kind", SHIPPED_STUDENTS)
def test_the_student_is_the_teachers(kind):
    assert read_model(SHIPPED_STUDENTS[kind]).info.parent == digest(read_model(SHIPPED_TEACHERS[kind]))


def test_the_gpu_student_and_schedules_have_no_twin_of_a_benchmark_task():
    """A log's task is named for its batch, channels, image, filters and stride."""
    names = {record.task for record in read_logs([SHIPPED_SCHEDULES["gpu"]]).records}
    tasks = [list(map(int, name.split("_")[1:])) for name in names]
    signatures = {(t[5], t[7], t[1], t[4]) if len(t) == 8 else (t[4], t[6], 1, t[1]) for t in tasks if len(t) > 3}
    assert {(3, 2, 3, 96), (5, 1, 1, 336)} <= signatures
    assert not signatures & BENCHMARK
    assert not [key for key in Predictor(SHIPPED_STUDENTS["gpu"]).info.tasks if "128, 64, 56, 56, 64, 3, 3" in key]


def test_the_gpu_student_knows_three_devices_and_eval_says_that_it_knows_their_tasks():
    assert Predictor(SHIPPED_STUDENTS["gpu"]).info.devices == ("k80", "mi50", "v100")
    done = run("tkd_host", "eval", SHIPPED_STUDENTS["gpu"], *sorted(gpu_logs("k80").iterdir())[:3])
    assert "trained on 3 of these 3 tasks" in done.stderr


def test_the_gpu_student_ranks_tuned_resnet_18_schedules_above_random_ones(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "bench"), *sys.path])
    from layouts import shares_beaten

    log = gpu_logs("layouts/v0.5_comments_resnet18_cuda.json")
    shares = list(shares_beaten(Predictor(SHIPPED_STUDENTS["gpu"]), str(log)).values())
    assert len(shares) == 21
    assert np.median(shares) > 0.75
