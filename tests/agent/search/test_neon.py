import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from samples import product
from tkd_agent.jobs.preparing import emulates_half
from tkd_agent.search.spaces import space_of
from tkd_agent.search.spaces.cpu.neon import NeonTilings
from tkd_agent.search.spaces.cpu.tilings import Tilings
from tkd_core.hardware.device import Device, device_from_target

AVX2 = Device("cpu", "cpu", "llvm", cores=2, vector_bytes=32)
A72, A76 = (device_from_target(cpu, f"llvm -mcpu=cortex-{cpu} -mtriple=aarch64-linux-gnu") for cpu in ("a72", "a76"))
extents = st.integers(2, 400)


@given(st.tuples(extents, extents, extents), st.tuples(extents, extents, st.integers(1, 100)))
def test_a_products_tilings_have_a_register_for_each_row_and_whole_loads(theirs, ours):
    space = NeonTilings(product(ours[0], 4 * ours[1], 4 * ours[2]), A72)
    fitted, *_ = space.fit(Tilings(product(*theirs), AVX2).draw(np.random.default_rng(0)), AVX2.vector_bytes)
    for tiling in (each for kind in [[fitted], *space.neighbours(fitted).values()] for each in kind):
        rows, width = space.register_tile(tiling)
        assert tuple(map(math.prod, tiling.factors)) == space.extents
        assert (rows * width // 4 + rows + width // 4 <= 32, tiling.factors[-1][1] % 4) == (True, 0)
        assert space.register_tile(space.fit(tiling, A72.vector_bytes, 1)[0]) == (rows, width)


@pytest.mark.parametrize(("rows", "columns", "tile"), [(50, 256, (5, 16)), (49, 384, (7, 12)), (64, 512, (4, 16))])
def test_a_product_starts_from_the_tile_with_the_fewest_loads(rows, columns, tile):
    space = NeonTilings(product(rows, columns, 1024), A72)
    assert set(map(space.register_tile, space.plain())) == {tile}


@pytest.mark.parametrize(("device", "has_half"), [(A76, True), (A72, False), (AVX2, False)])
def test_half_precision_has_tilings_or_a_warning(device, has_half):
    half = tuple(replace(operation, dtype="float16") for operation in product(64, 512, 256))
    assert (space_of(half, device, True).tiled, emulates_half("float16", device)) == (has_half, not has_half)
    assert NeonTilings(half, device).lanes == 2 * NeonTilings(product(64, 512, 256), device).lanes
