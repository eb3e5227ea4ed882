"""A native library in this process, through its C API."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
import threading
import uuid
import weakref
from pathlib import Path
from typing import Any, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from tkd_core.jobs.native import DEFAULT_NAME, prefix_of

WRONG_PROCESSOR, NO_DEVICE, DEVICE_FAILED = 3, 4, 5  # as in model.h


class RuntimeFailure(Exception):
    """The runtime returned a status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Tensor(NamedTuple):
    """An input or an output, as the library describes it."""

    name: str
    dtype: np.dtype
    shape: Tuple[int, ...]


class Limits(NamedTuple):
    """A GPU, as its driver describes it. A limit that the driver does not know is 0."""

    name: str
    architecture: int  # CUDA's, such as 62
    multiprocessors: int
    warp: int
    max_threads: int
    shared_bytes: int
    block_registers: int
    resident_threads: int
    resident_shared_bytes: int
    resident_registers: int
    has_half: int

    @property
    def model(self) -> str:
        """This is its name as one word, for a target."""
        return re.sub("[^a-z0-9]+", "-", self.name.lower()).strip("-") or "unnamed"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("dtype", ctypes.c_char_p), ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("bytes", ctypes.c_size_t),
    )  # fmt: skip


class _Limits(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 128), ("numbers", ctypes.c_int64 * (len(Limits._fields) - 1)))


def _open(path: Path) -> ctypes.CDLL:
    """Under a new name, since the loader would give an earlier file of the same name that is still loaded."""
    with tempfile.TemporaryDirectory() as folder:
        alias = os.path.join(folder, f"{uuid.uuid4().hex}.so")
        os.symlink(path.resolve(), alias)
        try:
            return ctypes.CDLL(alias)
        except OSError as error:
            raise OSError(str(error).replace(alias, str(path))) from None


def _close(library: ctypes.CDLL, destroy: Any, instance: ctypes.c_void_p) -> None:
    destroy(instance)
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


class Library:
    """One instance of a library's network. Calls from several threads take turns."""

    def __init__(self, path: Path, name: str = DEFAULT_NAME, threads: int = 0) -> None:
        self._library, self._prefix, self._instance = _open(path), prefix_of(name), ctypes.c_void_p()
        self._finalizer = weakref.finalize(self, _close, self._library, self._function("destroy"), self._instance)
        self._finalizer.atexit = False  # a daemon thread may still be inside it
        self.inputs, self.outputs = self._tensors("inputs"), self._tensors("outputs")
        self._given, self._results = (ctypes.c_void_p * len(self.inputs))(), (ctypes.c_void_p * len(self.outputs))()
        self._run, self._lock = self._function("run"), threading.Lock()
        self._require(self._function("create")(ctypes.byref(self._instance), threads))

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> List[np.ndarray]:
        inputs = {name: np.asarray(array, order="C") for name, array in inputs.items()}
        if not self.takes(inputs):
            raise ValueError(f"the library's inputs are {self.inputs}")
        return self.run(inputs)

    def takes(self, inputs: Any) -> bool:
        """They are the model's inputs and no others, each an array of its own type and shape, in C order."""
        if not isinstance(inputs, dict) or len(inputs) != len(self.inputs):
            return False
        for name, dtype, shape in self.inputs:
            array = inputs.get(name)
            if not isinstance(array, np.ndarray) or array.dtype != dtype or array.shape != shape:
                return False
            if not array.flags.c_contiguous:
                return False
        return True

    def run(self, inputs: Mapping[str, np.ndarray]) -> List[np.ndarray]:
        """Runs the network on inputs that it `takes`, and returns its outputs."""
        outputs = [np.empty(shape, dtype) for _, dtype, shape in self.outputs]
        with self._lock:
            self._given[:] = [inputs[tensor.name].ctypes.data for tensor in self.inputs]
            self._results[:] = [array.ctypes.data for array in outputs]
            self._require(self._run(self._instance, self._given, self._results))
        return outputs

    def profile(self, inputs: Mapping[str, np.ndarray], calls: int) -> np.ndarray:
        """Runs the network once, and returns the seconds of the copy in, of each of its `calls`, and the copy out."""
        outputs, marks = [np.empty(shape, dtype) for _, dtype, shape in self.outputs], np.zeros(calls + 3)
        with self._lock:
            self._given[:] = [inputs[tensor.name].ctypes.data for tensor in self.inputs]
            self._results[:] = [array.ctypes.data for array in outputs]
            place = ctypes.c_void_p(marks.ctypes.data)
            self._require(self._function("profile")(self._instance, self._given, self._results, place, calls))
        return np.diff(marks)

    def close(self) -> None:
        self._finalizer()

    def _function(self, name: str, result: Any = ctypes.c_int) -> Any:
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = result
        return function

    def _tensors(self, role: str) -> List[Tensor]:
        count = ctypes.c_int()
        first = self._function(role, ctypes.POINTER(_Tensor))(ctypes.byref(count))
        return [
            Tensor(each.name.decode(), np.dtype(each.dtype.decode()), tuple(each.shape[: each.rank]))
            for each in first[: count.value]
        ]

    def _require(self, status: int) -> None:
        if status:
            raise RuntimeFailure(status, self._function("error", ctypes.c_char_p)(status).decode(errors="replace"))


class LoadedTrial(Library):
    """A library of one kernel, which has the runtime's stopwatch too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._time, self._seconds = self._function("time"), ctypes.c_double()

    def time(self, addresses: Optional[List[Any]], repeats: int = 1) -> float:
        """Returns the seconds of a call, by the device's clock. With no `addresses`, it uses the last tensors again."""
        if addresses is not None:
            self._given[:] = addresses
        given = None if addresses is None else self._given
        self._require(self._time(self._instance, given, repeats, ctypes.byref(self._seconds)))
        return self._seconds.value / repeats

    def rest(self) -> None:
        """Sends its threads to sleep at once, so that they take no core from the next kernel that is timed."""
        self._function("rest")(self._instance)

    def limits(self) -> Limits:
        found = _Limits()
        self._require(self._function("describe")(ctypes.byref(found)))
        return Limits(found.name.decode(errors="replace").strip(), *found.numbers)
