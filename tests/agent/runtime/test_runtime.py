"""The C runtime, through its API, on kernels that are written by hand. It needs no TVM."""

import ctypes
import os
import platform
import re
import subprocess
from contextlib import closing

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from handmade import LONG, handmade_library
from samples import wait_until
from tkd_agent.runtime.binding import WRONG_PROCESSOR, Library, RuntimeFailure
from tkd_agent.runtime.toolchain import FLAGS, SOURCES
from tkd_core.jobs.native import attachments

X = np.arange(LONG, dtype="int32") * 3
Y = X[::-1] + np.arange(LONG)
CORES = os.sched_getaffinity(0)
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="a pool of one thread shares nothing")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its libraries share one build of the runtime."""
    return tmp_path_factory.mktemp("runtime")


def run(path, x=X, threads=0):
    with closing(Library(path, threads=threads)) as library:
        return library({"x": x})[0]


def workers():
    tasks = psutil.Process().threads()
    return [thread for task in tasks if (thread := psutil.Process(task.id)).name() == "tkd-worker"]


def test_buffers_may_have_any_alignment_and_an_output_may_be_its_input(folder):
    api, model = ctypes.CDLL(str(handmade_library(folder, name="aligned"))), ctypes.c_void_p()
    assert api.aligned_create(ctypes.byref(model), 0) == 0
    room = np.zeros(X.nbytes + 128, "uint8")
    for offset in (0, 1, 4, 16):
        buffer = room[-room.ctypes.data % 64 + offset :][: X.nbytes]
        buffer[:] = X.view("uint8")
        pointers = (ctypes.c_void_p * 1)(buffer.ctypes.data)
        assert api.aligned_run(model, pointers, pointers) == 0
        np.testing.assert_array_equal(buffer.view("int32"), Y)
    api.aligned_destroy(model)


def test_every_mistake_is_a_status_with_a_text_and_prints_nothing(folder, capfd):
    api, model = ctypes.CDLL(str(handmade_library(folder, name="misused"))), ctypes.c_void_p()
    api.misused_error.restype = ctypes.c_char_p
    assert api.misused_create(None, 0) == api.misused_create(ctypes.byref(model), -1) == 1
    assert api.misused_error(1) == b"threads is -1; give 0 or more"
    assert api.misused_run(None, None, None) == 1
    assert api.misused_create(ctypes.byref(model), 1000) == 0
    assert api.misused_run(model, (ctypes.c_void_p * 1)(X.ctypes.data), (ctypes.c_void_p * 1)()) == 1
    assert api.misused_error(1) == b"the buffer of output 'y' is null"
    assert all(api.misused_error(status) for status in range(-1, 9))
    api.misused_destroy(model)
    api.misused_destroy(None)
    assert capfd.readouterr() == ("", "")


def test_a_kernel_that_gets_no_memory_is_a_status(folder):
    greedy = "if (!__TVMBackendAllocWorkspace(1, 0, 1ull << 60, 0, 32)) return -1"
    with pytest.raises(RuntimeFailure, match="not enough memory"):
        run(handmade_library(folder, before=greedy))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it relies on an instruction that AMD dropped")
def test_a_processor_that_lacks_an_instruction_is_a_status(folder):
    np.testing.assert_array_equal(run(handmade_library(folder, instructions=("sse3", "unheard-of"))), Y)
    with pytest.raises(RuntimeFailure, match="lacks xop") as refusal:
        run(handmade_library(folder, instructions=("sse3", "xop")))
    assert refusal.value.status == WRONG_PROCESSOR


def test_a_library_needs_only_the_c_library_and_shows_only_its_own_names(folder):
    path = handmade_library(folder, name="det")
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", subprocess.check_output(["readelf", "-d", path], text=True))
    assert {name for name in needed if not name.startswith("ld-linux")} <= {"libc", "libm", "libdl", "libpthread"}
    shown = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).split()[2::3]
    functions = "inputs", "outputs", "create", "run", "destroy", "error", "profile"
    assert set(shown) == {f"det_{name}" for name in functions}


def test_a_tensors_name_stays_text_in_the_library_and_its_header(folder):
    names = '"); abort(); /* \\ ??/ \n entrée', "*/ #error tkd_run\n1"
    path = handmade_library(folder, names=names)
    with closing(Library(path)) as library:
        assert (library.inputs[0].name, library.outputs[0].name) == names
    for language in ("c", "c++"):
        command = "cc", "-x", language, "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-"
        subprocess.run(command, input=attachments(path)["model.h"], check=True)


def test_a_new_library_at_an_old_path_is_the_one_that_loads(folder):
    with closing(Library(handmade_library(folder, "1"))) as old:
        assert (old({"x": X})[0][0], run(handmade_library(folder, "2"))[0]) == (1, 2)


@needs_two_cores
def test_a_tiny_kernel_stays_on_one_thread_and_a_long_one_does_not(folder):
    slowly = "usleep(2000)"
    assert run(handmade_library(folder, "on_worker", slowly)).any()
    assert not run(handmade_library(folder, "on_worker", slowly, length=256), X[:256]).any()
    # The probe of the device's peak is such a kernel: it computes much on few bytes.
    assert run(handmade_library(folder, "on_worker", slowly, length=256, operations=10**6), X[:256]).any()


@needs_two_cores
def test_a_slow_core_does_less_of_the_work(folder):
    """An even split would give it half."""
    assert 0 < run(handmade_library(folder, "on_worker", "usleep(on_worker ? 40000 : 2000)")).mean() < 0.25


@needs_two_cores
def test_a_worker_that_stops_running_is_lent_the_callers_core_and_then_sent_away(folder):
    """Its piece ends only once it is on that core. The caller pins itself, or it might wander to the worker's."""
    stalling = """
        cpu_set_t lent, now; CPU_ZERO(&lent); CPU_ZERO(&now); CPU_SET(t.callers_core, &lent);
        for (int n = 0; on_worker && n < 5000 && !CPU_EQUAL(&lent, &now); n++) {
            usleep(1000); sched_getaffinity(0, sizeof now, &now);
        }
        if (!on_worker) { sched_setaffinity(0, sizeof lent, &lent); usleep(1000); }
        int moved = CPU_EQUAL(&lent, &now)
    """
    with closing(Library(handmade_library(folder, "moved - on_worker", " ".join(stalling.split())))) as library:
        try:
            assert not library({"x": X})[0].any()
        finally:
            os.sched_setaffinity(0, CORES)
        assert [len(worker.cpu_affinity()) for worker in workers()] == [len(CORES) - 1]


@needs_two_cores
def test_workers_sleep_when_idle_keep_to_the_mask_and_never_pin_the_caller(folder):
    path = handmade_library(folder, "sched_getcpu()", "usleep(100)")
    with closing(Library(path)) as library:
        library({"x": X})
        (worker,) = workers()
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING, seconds=10)
        assert os.sched_getaffinity(0) == CORES
        try:
            for core in sorted(CORES)[:2]:
                os.sched_setaffinity(0, {core})
                assert set(library({"x": X})[0]) == {core}
            with closing(Library(path, threads=8)):
                assert workers() == [worker]
        finally:
            os.sched_setaffinity(0, CORES)
    assert not workers()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_runs_without_its_parents_workers(folder):
    with closing(Library(handmade_library(folder))) as library:
        library({"x": X})
        if (child := os.fork()) == 0:
            right = np.array_equal(library({"x": X})[0], Y)
            library.close()
            os._exit(0 if right else 1)
        assert psutil.Process(child).wait(60) == 0


@pytest.fixture(scope="module")
def top_k(folder):
    subprocess.run(["cc", *FLAGS, "-shared", SOURCES / "top_k.c", "-o", folder / "top_k.so"], check=True)
    return ctypes.CDLL(str(folder / "top_k.so")).top_k


@given(st.data(), st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u1"]), st.booleans())
def test_top_k_is_a_stable_sort(top_k, data, dtype, smallest):
    elements = arrays.from_dtype(np.dtype(dtype), allow_nan=False)
    x = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=3, max_dims=3, max_side=9), elements=elements))
    (outer, length, inner), k = x.shape, data.draw(st.integers(0, x.shape[1]))
    values, indices = np.empty((outer, k, inner), dtype), np.empty((outer, k, inner), "i8")
    numbers = outer, length, inner, k, ord(x.dtype.kind), x.itemsize, smallest
    top_k(*(ctypes.c_void_p(each.ctypes.data) for each in (x, values, indices)), *map(ctypes.c_int64, numbers))
    expected = np.argsort(x.astype(object) * (1 if smallest else -1), axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis=1))
