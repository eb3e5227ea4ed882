"""Libraries whose kernels are written here in C, so that a test can watch the runtime from inside one."""

import os
import shlex
import subprocess

import numpy as np

from tkd_agent.graph.emit import write_library
from tkd_agent.graph.executable import Argument, Code, Executable, Label, Platform, Step

# As TVM writes it: `piece` does the elements of one part of a parallel loop.
KERNEL = """
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>
struct pieces { void *barrier; int count; };
struct tensors { const int *x, *weights; int *y; long caller; int callers_core; };
extern int (*__TVMBackendParallelLaunch)(int (*)(int, struct pieces *, void *), void *, int);
extern void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
extern int (*__TVMBackendFreeWorkspace)(int, int, void *);

static int piece(int number, struct pieces *pieces, void *data) {
    struct tensors t = *(struct tensors *)data;
    int step = (LENGTH + pieces->count - 1) / pieces->count, on_worker = syscall(SYS_gettid) != t.caller;
    int *scratch = __TVMBackendAllocWorkspace(1, 0, 4096, 0, 32);
    if (((uintptr_t)scratch | (uintptr_t)t.x | (uintptr_t)t.weights | (uintptr_t)t.y) % 64) return -1;
    BEFORE;
    for (int n = number * step; n < (number + 1) * step && n < LENGTH; n++) {
        scratch[0] = ELEMENT;
        t.y[n] = scratch[0];
    }
    return __TVMBackendFreeWorkspace(1, 0, scratch);
}

int kernel(void ***given) {
    struct tensors t = {*given[0], *given[1], *given[2], syscall(SYS_gettid), sched_getcpu()};
    return __TVMBackendParallelLaunch(piece, &t, 0);
}
"""
LONG = 1 << 14  # elements that are worth a second thread


def handmade_library(
    folder, element="t.x[LENGTH - 1 - n] + t.weights[n]", before="", length=LONG, calls=1, name="model",
    names=("x", "y"), instructions=(), operations=0,
):  # fmt: skip
    """A chain of `calls` of one kernel on int32, whose weights count from 0. `before` runs at each piece's start."""
    macros = f"-DLENGTH={length}", f"-DELEMENT={element}", f"-DBEFORE={before}"
    command = *shlex.split(os.environ.get("CC", "cc")), "-fPIC", "-c", "-xc", "-", *macros, "-o", folder / "kernel.o"
    subprocess.run(command, input=KERNEL.encode(), check=True)
    tensors = [Argument("int32", (length,), constant=number == 0) for number in range(calls + 2)]
    steps = [
        Step(Code(str(folder / "kernel.o"), "kernel"), [n + 1, 0], [n + 2], Label(operations=operations))
        for n in range(calls)
    ]
    executable = Executable(
        tensors, {names[0]: 1}, [(names[1], calls + 1)], steps, lambda _: np.arange(length, dtype="int32")
    )
    draft = folder / "draft.so"
    write_library(executable, Platform("cpu", 2, instructions=instructions), draft, name)
    return draft.replace(folder / f"lib{name}.so")
