"""Copying kernels are compiled from NumPy's own moves, and run in the real runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkd_agent.copies.pattern import OFFSET_BITS, bands_of
from tkd_agent.copies.source import compile_copy
from tkd_agent.graph.emit import write_library
from tkd_agent.graph.executable import Argument, Executable, Platform, Step
from tkd_agent.runtime.binding import Library

SHAPE = 2, 24, 20, 12
MOVES = {
    "channels joined": lambda a, b: np.concatenate([a[..., 3:6], b, a[..., 7:]], 3),
    "images joined": lambda a, b: np.concatenate([a, b[:1], a[1:]]),
    "channels first": lambda a, b: a.transpose(0, 3, 1, 2),
    "upsampled": lambda a, b: np.concatenate([a[:, :12, :10].repeat(2, 1).repeat(2, 2), b], 3),
    "mirrored": lambda a, b: a[:, ::-1, ::2, ::-1],
    "one element": lambda a, b: b[1:, :1, 5:6, 7:8],
}


def origins(move):
    numbers = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    return move(numbers, (1 << OFFSET_BITS) + numbers)


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in MOVES), ("channels first", "uint8")])
def test_a_copy_gives_what_numpy_does_from_inputs_at_any_address(tmp_path, name, dtype):
    rng, size = np.random.default_rng(0), np.prod(SHAPE) * np.dtype(dtype).itemsize
    a, b = (rng.integers(0, 64, size + 1, np.uint8)[1:].view(dtype).reshape(SHAPE) for _ in range(2))
    expected = MOVES[name](a, b)
    code = compile_copy([bands_of(origins(MOVES[name]))], 2, a.itemsize, "moved", str(tmp_path / "moved"))
    tensors = [Argument(dtype, SHAPE)] * 2 + [Argument(dtype, expected.shape)]
    executable = Executable(tensors, {"a": 0, "b": 1}, [("y", 2)], [Step(code, [0, 1], [2])], None)
    write_library(executable, Platform("cpu", 2), tmp_path / "libmodel.so")
    assert np.array_equal(Library(tmp_path / "libmodel.so")({"a": a, "b": b})[0], expected)


def replayed(bands, size):
    def offset(digits, row):
        places = np.unravel_index(row, [digit.extent for digit in digits], "F") if digits else []
        return sum(place * digit.stride for place, digit in zip(places, digits))

    result = np.full(size, -1)
    for band in bands:
        for row, run in ((row, run) for row in range(band.height) for run in band.runs):
            first, start = band.offset + offset(band.rows, row) + run.column, run.offset + offset(run.rows, row)
            result[first : first + run.length] = (run.input << OFFSET_BITS) + start + run.stride * np.arange(run.length)
    return result


@settings(max_examples=200)
@given(
    st.permutations(range(4)), st.integers(0, 3), st.lists(st.integers(0, 1), min_size=1, max_size=4), st.integers(0, 3)
)
def test_the_bands_of_any_move_make_all_of_it_or_there_are_none(axes, taken_along, taken, joined_along):
    a = np.arange(2 * 3 * 2 * 4).reshape(2, 3, 2, 4)
    moved = np.concatenate([a, a + (1 << OFFSET_BITS)], joined_along).take(taken, taken_along).transpose(axes)
    bands = bands_of(moved)
    assert bands is None or np.array_equal(replayed(bands, moved.size), moved.ravel())


def test_a_shuffle_with_no_pattern_is_left_to_tvm():
    assert bands_of(np.random.default_rng(0).permutation(4000).reshape(40, 100)) is None
