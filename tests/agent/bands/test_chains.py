"""Chains of small C kernels, in the real runtime. Each row of a result is the sum of some rows of each input."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkd_agent.bands.chains import find_chains
from tkd_agent.bands.footprint import footprint_of
from tkd_agent.graph.emit import write_library
from tkd_agent.graph.executable import CPU, Argument, Code, Executable, Label, Platform, Step
from tkd_agent.runtime import toolchain
from tkd_agent.runtime.binding import Library

ROWS, WIDTH, CACHE = 480, 1024, 1 << 20
KERNEL = """
#define ELEMENT uint32_t
#include "copy.h"
static int piece(int number, struct pieces *pieces, void *tensors) {
    FOR_ROWS(%(slices)d) for (int y = row * %(height)d; y < (int)(row + 1) * %(height)d; y++) {
        for (int x = 0; x < %(width)d; x++) {
            element sum = TENSOR(1)[y * %(width)d + x];
            for (int near = y - %(above)d; near <= y + %(below)d; near++) {
                if (near >= 0 && near < %(rows)d) sum += TENSOR(0)[near * %(width)d + x];
            }
            TENSOR(2)[y * %(width)d + x] = sum;
        }
    }
    return 0;
}
int %(name)s(void **tensors) { return __TVMBackendParallelLaunch(piece, tensors, 0); }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


def kernel(folder, height, above, below):
    name, slices = f"sum_{height}_{above}_{below}", ROWS // height
    if folder and not (folder / f"{name}.o").exists():
        sizes = {"slices": slices, "height": height, "above": above, "below": below, "rows": ROWS, "width": WIDTH}
        (folder / f"{name}.c").write_text(KERNEL % {**sizes, "name": name})
        toolchain.compile_object(folder / f"{name}.c", folder / f"{name}.o")
    firsts = height * np.arange(slices)

    def spans(before, after):
        return tuple(4 * WIDTH * np.clip(rows, 0, ROWS) for rows in (firsts - before, firsts + height + after))

    footprint = footprint_of(spans(0, 0), [spans(above, below), spans(0, 0)])
    return Code(f"{folder}/{name}.o", name, is_copy=True, footprint=footprint)


def network(folder, layers, outputs=(), operations=0):
    """Each layer reads the one before it, and adds an earlier one."""
    steps = [
        Step(kernel(folder, *sizes), [n, max(n - back, 0)], [n + 1], Label(operations=operations))
        for n, (*sizes, back) in enumerate(layers)
    ]
    results = [(str(tensor), tensor) for tensor in (len(layers), *outputs)]
    return Executable([Argument("uint32", (ROWS, WIDTH))] * (len(layers) + 1), {"x": 0}, results, steps, None)


def expected(x, layers):
    tensors = [x]
    for n, (_, above, below, back) in enumerate(layers):
        padded = np.pad(tensors[n], [(above, below), (0, 0)])
        tensors.append(tensors[max(n - back, 0)] + sum(padded[y : y + ROWS] for y in range(above + below + 1)))
    return tensors[-1]


layer = st.tuples(st.sampled_from([1, 2, 5]), st.sampled_from([0, 2]), st.sampled_from([0, 1]), st.integers(0, 2))


@settings(max_examples=12)
@given(st.lists(layer, min_size=2, max_size=5), st.integers(1, 3))
def test_a_chain_gives_what_its_kernels_give_one_after_another(folder, layers, cores):
    path, platform = folder / "chained.so", Platform(CPU, cores, cache_bytes=CACHE)
    assert write_library(network(folder, layers), platform, path)
    for threads in (1, 2):
        with closing(Library(path, threads=threads)) as library:
            for seed in range(3):  # what a run leaves in the windows is of no use to the next
                x = np.random.default_rng(seed).integers(1 << 20, size=(ROWS, WIDTH), dtype="uint32")
                np.testing.assert_array_equal(library({"x": x})[0], expected(x, layers))
            assert (library.profile({"x": x}, len(layers)) > 0).all()


def spans_of(executable, cache=CACHE):
    return [(chain.first, chain.end) for chain in find_chains(executable, 2, cache)]


def test_a_chain_ends_at_a_tensor_that_is_needed_whole():
    assert spans_of(network(None, [(1, 2, 1, 0)] * 4)) == [(0, 4)]
    assert spans_of(network(None, [(1, 2, 1, 0)] * 4, outputs=[2])) == [(0, 2), (2, 4)]


def test_there_is_no_chain_that_overflows_the_cache_or_computes_much_twice():
    assert spans_of(network(None, [(1, 2, 1, 0)] * 2), cache=16 << 10) == []
    assert spans_of(network(None, [(1, 2, 1, 0)] * 2, operations=10**11)) == []


def test_a_loop_that_does_not_write_from_the_front_to_the_back_has_no_footprint():
    firsts = 4096 * np.arange(8)
    assert footprint_of((firsts, firsts + 4096), []).slices == 8
    assert footprint_of((firsts[::-1], firsts[::-1] + 4096), []) is None
    pairs = firsts.reshape(4, 2)[:, ::-1].ravel()
    assert footprint_of((pairs, pairs + 4096), []).slices == 4
