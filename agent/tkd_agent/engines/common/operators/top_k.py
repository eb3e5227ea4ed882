"""TopK with no need of TVM's runtime. On a CPU it calls TKD's, and on a GPU its size is fixed."""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator
from unittest.mock import patch

import numpy as np
from tvm import te, topi

from tkd_agent.engines.common.dialect import HAS_RELAY, tir


@contextmanager
def native_top_k() -> Iterator[None]:
    """Replaces TopK while a library's kernels are lowered. TVM could not run this one as it folds constants."""
    stock = topi.topk

    def top_k(
        data: Any, k: Any = 1, axis: Any = -1, ret_type: str = "both", is_ascend: Any = False, dtype: Any = "int64"
    ) -> Any:
        if not isinstance(k, (int, tir.IntImm)) or (str(ret_type), str(dtype)) != ("both", "int64"):  # as ONNX has it
            return stock(data, k, axis, ret_type, is_ascend, dtype)
        sizes, element = list(map(int, data.shape)), np.dtype(str(data.dtype))
        along = int(axis) % len(sizes)
        shape = [*sizes[:along], int(k) if int(k) >= 1 else sizes[along], *sizes[along + 1 :]]
        numbers = math.prod(sizes[:along]), sizes[along], math.prod(sizes[along + 1 :]), shape[along]
        kind = ord(element.kind), element.itemsize, int(bool(is_ascend))

        def call(inputs: Any, outputs: Any) -> Any:
            tensors = [buffer.data for buffer in (*inputs, *outputs)]
            return tir.call_extern("int32", "top_k", *tensors, *(tir.const(n, "int64") for n in numbers + kind))

        return te.extern([shape, shape], [data], call, dtype=[element.name, "int64"], name="topk_cpu", tag="topk_cpu")

    def on_gpu(data: Any, k: Any, *options: Any) -> Any:
        """Relay passes k as an expression, and TVM then leaves the result's size open."""
        return stock_on_gpu(data, int(k) if isinstance(k, tir.IntImm) else k, *options)

    with ExitStack() as patched:
        patched.enter_context(patch.object(topi, "topk", top_k))
        if HAS_RELAY:
            stock_on_gpu = topi.cuda.topk
            patched.enter_context(patch.object(topi.cuda, "topk", on_gpu))
        yield
