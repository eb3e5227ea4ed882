"""The shipped student, alone and inside somebody's own Ansor script."""

import numpy as np
import onnx
import pytest
from tvm import auto_scheduler, te

from tkd_agent.engines.ansor import StudentModel
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device


@auto_scheduler.register_workload
def matmul(size):
    a, b, k = te.placeholder((size, size)), te.placeholder((size, size)), te.reduce_axis((0, size), "k")
    return [a, b, te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))]


def test_sketch_policy_takes_the_student_and_climbs_its_scores():
    task = auto_scheduler.SearchTask(func=matmul, args=(240,), target="llvm -mcpu=core-avx2")
    model = StudentModel()
    parameters = {"evolutionary_search_population": 64, "sample_init_min_population": 32}
    policy = auto_scheduler.SketchPolicy(task, model, parameters, seed=1, verbose=0)
    first = policy.sample_initial_population()
    before, after = model.predict(task, first), model.predict(task, policy.evolutionary_search(first, 8))
    assert (before > 0).all()
    assert after.min() > np.median(before)
    assert model.predict(task, [first[3]]) == pytest.approx(before[3], rel=1e-3)  # Ansor compares across calls


def test_a_bundle_whose_weights_changed_is_refused():
    bundle = onnx.load(SHIPPED_STUDENTS["cpu"])
    weight = next(weight for weight in bundle.graph.initializer if weight.name == "head.weight")
    weight.raw_data = bytes(len(weight.raw_data))
    with pytest.raises(InputError, match="check scores"):
        Predictor(bundle.SerializeToString())


def test_a_cpu_student_refuses_gpu_programs(records):
    with pytest.raises(InputError, match="cannot score GPU"):
        Predictor().score([records[0].schedule], Device("tx2", "gpu", "cuda"))
