from types import SimpleNamespace

import numpy as np
import pytest

from tkd_core.features import FEATURE_SETS
from tkd_core.features.primitives import KINDS
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Operation, Read
from tkd_core.ir.schedule import R1, R2, S0, S2, S3, S4

CPU = Device("cpu", "cpu", "llvm", cores=2, vector_bytes=32)


def matmul(rows=(2, 1, 4), columns=(1, 2, 16), described=True):
    """C[64, 128] += A[64, 256] * B[256, 128], tiled as Ansor tiles for a CPU."""
    reads = Read(0, (64, 256), (((0, 1.0),), ((2, 1.0),))), Read(1, (256, 128), (((2, 1.0),), ((1, 1.0),)))
    computation = Operation((64, 256)), Operation((256, 128)), Operation((64, 128), (256,), reads, cost=2)
    steps = [
        ["SP", 2, 0, 64, list(rows), 1],
        ["SP", 2, 4, 128, list(columns), 1],
        ["SP", 2, 8, 256, [32], 1],
        ["RE", 2, [0, 4, 1, 5, 8, 2, 6, 9, 3, 7]],
        ["FU", 2, [0, 1]],
        ["AN", 2, 0, 3],
        ["PR", 2, 0, "auto_unroll_max_step$16"],
        ["AN", 2, 8, 2],
    ]
    return parse_steps(steps, computation if described else None)


@pytest.mark.parametrize("described", [True, False])
def test_steps_become_a_tiling(described):
    (nest,) = matmul(described=described).nests
    rows, columns = [(0, S0, 8), (0, S2, 2), (0, S4, 4)], [(1, S0, 4), (1, S3, 2), (1, S4, 16)]
    assert sorted(nest.tiles) == [*rows, *columns, (2, R1, 8), (2, R2, 32)]
    assert (nest.parallel, nest.vector, nest.unroll_limit, nest.unrolled) == (32, 16, 16, 4)
    assert nest.rolled == (2, R2, 32)


@pytest.mark.parametrize("name", ["steps", "steps-hardware"])
def test_steps_keep_every_factor_of_a_gpus_split(name):
    split = SimpleNamespace(steps=[["SP", 3, 5, 168, [4, 3, 2, 7], 1]])
    ((row, *_),) = FEATURE_SETS[name].extract([split], Device("gpu", "gpu", "cuda"))
    assert np.allclose(4 ** row[len(KINDS) :][:8], [3, 5, 168, 4, 3, 2, 7, 1])


def test_cpu_tiles_see_which_operand_the_cores_share_and_tiles_do_not():
    def features(name, order):
        schedule = matmul(rows=(1, 1, 4), columns=(1, 1, 16))
        (nest,) = schedule.nests
        turned = SimpleNamespace(nests=[nest._replace(tiles=nest.tiles[:-2] + nest.tiles[-2:][::order])])
        return FEATURE_SETS[name].extract([turned], CPU)

    assert np.array_equal(features("tiles", 1), features("tiles", -1))
    assert not np.allclose(features("cpu-tiles", 1), features("cpu-tiles", -1))


def test_older_models_still_get_the_cropped_steps():
    (features,) = FEATURE_SETS["primitives"].extract([matmul()], CPU)
    assert features.shape == (25, 22)
    assert [KINDS[row.argmax()] for row in features[:4, : len(KINDS)]] == ["SP", "SP", "SP", "RE"]
    assert np.allclose(2 ** (4 * features[0, len(KINDS) :]) - 1, [2, 0, 64, 2, 1, 4, 1, 0], atol=1e-3)
    assert not features[8:].any()
    assert FEATURE_SETS["primitives"].extract([], Device("gpu", "gpu", "cuda")).shape == (0, 40, 20)


def test_tiles_see_the_schedule_and_the_device():
    extract = FEATURE_SETS["tiles"].extract
    narrow = Device("cpu", "cpu", "llvm", cores=2, vector_bytes=16)
    assert not np.allclose(extract([matmul()], CPU), extract([matmul(columns=(1, 16, 2))], CPU))
    assert not np.allclose(extract([matmul()], CPU), extract([matmul()], narrow))


def test_tiles_do_not_depend_on_the_order_of_axes():
    schedule = matmul(described=False)
    (nest,) = schedule.nests
    renamed = nest._replace(tiles=[(2 - axis, level, extent) for axis, level, extent in nest.tiles])
    first, second = FEATURE_SETS["tiles"].extract([schedule, SimpleNamespace(nests=[renamed])], CPU)
    assert np.allclose(first, second)


@pytest.mark.parametrize("name", FEATURE_SETS)
def test_a_program_has_the_same_features_in_any_batch(few_records, name):
    schedules, device = [record.schedule for record in few_records[::7]], few_records[0].device
    alone = [FEATURE_SETS[name].extract([schedule], device)[0] for schedule in schedules]
    assert np.allclose(FEATURE_SETS[name].extract(schedules, device), alone, atol=1e-6)
