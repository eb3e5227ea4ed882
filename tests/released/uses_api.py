"""A user's program that uses every name in docs/api.md. Add to it, but change nothing that it does.

python uses_api.py HOST KEY

It runs in a copy of 441f27f. The host's one board gives the library of that folder's finished job for any tuning job,
and its bundle for any adapting job, and never finishes a job of 99 trials.
"""

import importlib.util
import logging
import os
import platform
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import tkd_host
from tkd_agent.predictor import Predictor
from tkd_agent.running import load_library
from tkd_core.client import Client, HostStatus, InputError, Interrupted, JobStatus, Progress, TkdError

HOST, KEY = sys.argv[1:]
MODEL, TEACHER, BUNDLE, LOG = "finished.onnx", "teacher.safetensors", "bundle.onnx", "finished/records.json"
X = np.random.default_rng(0).normal(size=(1, 8, 8, 8)).astype("f4")
heard = []


def progress(news: Progress):
    heard.append((news.phase, news.trials, news.seconds_left, news.latency_ms, news.notice))


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
    return False


def commands_with_a_board():
    np.save("x.npy", X)
    result = tkd_host.tune(
        MODEL, "out", minutes=10, trials=6, shapes={"": X.shape}, inputs={"x": "x.npy"}, target="cpu", dtype="float16",
        threads=1, name="det", model=BUNDLE, host=HOST, key=KEY, device="board", alone=True, seed=1,
        without=["updates"], tolerance=0.01, progress=progress,
    )  # fmt: skip
    assert 0 < result.latency_ms < result.untuned_ms
    assert Path(tkd_host.report("out")).samefile("out/report.html")

    adapted = tkd_host.adapt(
        networks=[MODEL], out="board.onnx", teacher=TEACHER, replay=None, ratio=0.1, sampler="random",
        transfer="distill", minutes=10, shapes={"x": X.shape}, target="cpu", threads=1, host=HOST, key=KEY,
        device="board", seed=1, progress=progress,
    )  # fmt: skip
    assert (adapted.tasks, adapted.pool, adapted.trials, adapted.students, adapted.replayed) == (1, 2, 3, 4, False)
    assert adapted.comparison is None


def commands_on_logs():
    assert tkd_host.summarize([LOG]).records == 6
    tkd_host.train([LOG], "new.safetensors", arch="tiles", transfer=None, prune=0.1, cache="cache", seed=1)
    assert raises(InputError, lambda: tkd_host.train([LOG], "none.safetensors", features="loops"))
    assert raises(InputError, lambda: tkd_host.evaluate("tkd", [LOG], split="by_task", features="loops"))
    tkd_host.train([LOG], "student.safetensors", teacher=TEACHER, progress=progress)
    tkd_host.export("student.safetensors", "student.onnx")
    assert np.allclose(tkd_host.score("student.onnx", [LOG]), tkd_host.score("student.safetensors", [LOG]), atol=1e-3)
    figures = tkd_host.evaluate(TEACHER, [LOG], split=None, prune=0, cache=None, seed=1, progress=progress)
    assert figures.tasks > 0
    assert heard


def errors():
    assert (tkd_host.TkdError, tkd_host.InputError, tkd_host.Interrupted) == (TkdError, InputError, Interrupted)
    assert all(issubclass(kind, TkdError) for kind in (InputError, Interrupted))
    assert raises(InputError, tkd_host.tune, "absent.onnx", "nowhere")
    assert raises(InputError, lambda: tkd_host.tune(MODEL, "nowhere", outputs=["absent"], fix={"x": "x.npy"}))


def a_hosts_client():
    with Client(HOST, key=KEY, persist=False) as client:
        job = client.tune(
            MODEL, minutes=10, trials=6, shapes={"x": X.shape}, inputs={"x": "x.npy"}, model=BUNDLE, device="board",
            alone=True, target="cpu", dtype="float16", threads=1, name="det", seed=1, tolerance=0.01,
        )  # fmt: skip
        assert client.collect(job, "collected", progress=progress).latency_ms > 0
        client.release(job)
        assert raises(InputError, client.collect, job, "again")

        job = client.adapt(
            [MODEL], minutes=10, ratio=0.1, sampler="tkd", transfer="distill", shapes={"x": X.shape}, teacher=TEACHER,
            device="board", target="cpu", threads=1, seed=1,
        )  # fmt: skip
        assert client.collect(job, "collected.onnx").pool == 2

        assert raises(InputError, lambda: client.tune(MODEL, outputs=["absent"], fix={"x": "x.npy"}))
        job = client.tune(MODEL, trials=99)
        assert isinstance(client.job(job), JobStatus)
        assert client.cancel(job).state in ("cancelling", "cancelled")
        assert isinstance(client.status(), HostStatus)


def the_student_in_ansor():
    import tvm
    from tvm import auto_scheduler, te
    from tvm.contrib.graph_executor import GraphModule

    from tkd_agent.engines.ansor import StudentModel

    if platform.machine() == "x86_64":  # for which the library was built
        os.environ["TVM_NUM_THREADS"] = "1"
        (expected,) = onnxruntime.InferenceSession(MODEL).run(None, {"x": X})
        network = load_library("out")
        assert np.allclose(network({"x": X})[0], expected, atol=1e-3)
        assert raises(InputError, network, {"y": X})
        plain = GraphModule(tvm.runtime.load_module("out/model.so")["default"](tvm.cpu()))
        plain.run(x=X)
        assert np.allclose(plain.get_output(0).numpy(), expected, atol=1e-3)

    @auto_scheduler.register_workload
    def product():
        a, k = te.placeholder((32, 32)), te.reduce_axis((0, 32), "k")
        return [a, te.compute((32, 32), lambda i, j: te.sum(a[i, k] * a[k, j], axis=k))]

    task = auto_scheduler.SearchTask(func=product, args=(), target="llvm")
    sizes = {"evolutionary_search_population": 8, "sample_init_min_population": 4}
    for model in (StudentModel(), StudentModel(Predictor("board.onnx", threads=1))):
        programs = auto_scheduler.SketchPolicy(task, model, sizes, seed=1, verbose=0).sample_initial_population()
        assert min(model.predict(task, programs)) > 0


def the_student_in_metaschedule():
    from tvm.s_tir import meta_schedule

    from tkd_agent.engines.metaschedule import StudentModel, quick_builder

    for model in (StudentModel(), StudentModel(Predictor("board.onnx", threads=1))):
        assert isinstance(model, meta_schedule.CostModel)
    assert isinstance(quick_builder(max_workers=1), meta_schedule.builder.LocalBuilder)
    assert raises(InputError, load_library, "out")  # the other engine made it


logging.basicConfig(level=logging.WARNING)
commands_with_a_board()
commands_on_logs()
errors()
a_hosts_client()
assert Predictor(source=Path("board.onnx").read_bytes())
if importlib.util.find_spec("tvm.auto_scheduler"):
    the_student_in_ansor()
else:
    the_student_in_metaschedule()
