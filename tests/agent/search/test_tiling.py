import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from samples import product
from tkd_agent.search.database import SHIPPED_SCHEDULES
from tkd_agent.search.spaces.cpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.cpu.tilings import Staging, Tiling, Tilings, kernel_class
from tkd_agent.search.spaces.descent import Descent
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.schedule import S4
from tkd_core.records.logs import read_logs

AVX2 = Device("cpu", "cpu", "llvm", cores=2, vector_bytes=32)
NEON = Device("cpu", "cpu", "llvm", cores=4, vector_bytes=16, registers=32)
SOURCES = read_logs([SHIPPED_SCHEDULES["cpu"]]).records
extents = st.integers(2, 400)


def covers(space, tiling):
    return tuple(map(math.prod, tiling.factors)) == space.extents


@given(st.tuples(extents, extents, extents), st.tuples(extents, extents, extents), st.sampled_from([AVX2, NEON]))
def test_a_source_schedule_fits_any_shape_and_so_do_its_neighbours(theirs, ours, device):
    source, space = Tilings(product(*theirs), AVX2).draw(np.random.default_rng(0)), Tilings(product(*ours), device)
    fitted, *_ = space.fit(source, AVX2.vector_bytes)
    assert all(covers(space, tiling) for kind in [[fitted], *space.neighbours(fitted).values()] for tiling in kind)


def test_a_fitted_source_schedule_keeps_its_loop_order_and_its_width_in_vectors():
    source = Tiling(((1, 16, 1, 6), (40, 1, 1, 16), (1, 512)), Staging.INLINE, 16)
    (fitted,) = Tilings(product(30, 256, 77), NEON).fit(source, AVX2.vector_bytes, count=1)
    assert fitted.factors == ((1, 5, 1, 6), (32, 1, 1, 8), (1, 77))


@pytest.mark.parametrize("columns, vectors", [(120, {8}), (72, {8}), (36, {4}), (96, {16, 32})])
def test_columns_that_no_full_vector_divides_get_narrower_whole_ones(columns, vectors):
    space = Tilings(product(28, columns, 25), replace(AVX2, vector_bytes=64, registers=32))
    assert set(map(space.vector, space.plain())) == vectors
    assert space.fill == min(vectors) / 16


@given(st.sampled_from(SOURCES), st.integers(0, 1000))
def test_steps_say_what_the_tiling_does(record, seed):
    space = Tilings(record.computation, record.device)
    tiling = space.draw(np.random.default_rng(seed))
    steps = write_steps(space, tiling)
    assert read_tiling(steps, record.computation) == tiling
    (main,) = (nest for nest in parse_steps(steps, record.computation).nests if nest.tiled)
    assert main.vector == space.vector(tiling)
    assert math.prod(extent for _, level, extent in main.tiles if level == S4) == math.prod(space.register_tile(tiling))
    assert main.parallel / math.ceil(main.parallel / 2) / 2 == space.parallel(tiling)[1]


def test_tilings_with_the_same_loops_are_duplicates():
    space = Tilings(product(96, 64, 32), AVX2)
    one, same, other = (
        Tiling((rows, columns, (1, 32)), Staging.INLINE, 16)
        for rows, columns in [
            ((16, 1, 1, 6), (1, 4, 1, 16)),
            ((2, 8, 1, 6), (1, 4, 1, 16)),
            ((1, 16, 1, 6), (4, 1, 1, 16)),
        ]
    )
    assert space.canonical_key(one) == space.canonical_key(same) != space.canonical_key(other)
    assert space.survives_pruning(one)
    assert not space.survives_pruning(one._replace(unroll=512))


def test_the_walk_climbs_and_offers_nothing_that_was_measured():
    space = Tilings(product(96, 64, 32), AVX2)
    start = Tiling(((96, 1, 1, 1), (1, 8, 1, 8), (1, 32)), Staging.INLINE, 16)

    def scorer(tilings):
        return np.array([-(space.register_tile(t) != (6, 16)) - (t.factors[2] != (4, 8)) for t in tilings], float)

    best = Descent(space, scorer, [], True, np.random.default_rng(0)).walk([start])[0]
    assert scorer([best]) == 0
    again = Descent(space, scorer, [best], True, np.random.default_rng(0))
    offered = list(map(space.canonical_key, again.in_turn([again.walk([start]), *again.around(best)])))
    assert len(set(offered)) == len(offered) > 8
    assert space.canonical_key(best) not in offered


@pytest.mark.parametrize("packed", [True, False])
def test_a_product_has_tilings_only_if_its_vectors_are_contiguous(packed):
    data, weights, result = product(8, 8, 8)
    transposed = replace(result.reads[1], indices=result.reads[1].indices[::-1], packed=packed)
    assert bool(kernel_class((data, weights, replace(result, reads=(result.reads[0], transposed))))) == packed
