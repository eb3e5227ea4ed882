"""A host and its boards as real processes, with keys."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnxruntime
import psutil
import pytest

from rig import Rig
from samples import ROOT, is_gone, run, wait_until
from tkd_agent.predictor import Predictor
from tkd_agent.running import run_library
from tkd_core.jobs.specs import TuneJob
from tkd_core.records.logs import read_logs
from torment import torment


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as opened:
        yield opened
    print((tmp_path / "log").read_text())


def assert_right(folder, model):
    x = np.random.default_rng(5).normal(size=(1, 8, 12, 12)).astype("f4")
    np.save(folder / "x.npy", x)
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_allclose(run_library(folder, {"x": folder / "x.npy"})[1][0], expected, atol=1e-3)


def test_kills_and_cuts_lose_no_measurement_and_double_none(tmp_path):
    tally = torment(tmp_path, kills=10, seed=1)
    assert min(tally.host_kills, tally.agent_kills, tally.cuts, tally.left_in_spool) > 0
    assert (tally.lost, tally.twice, tally.job) == (0, 0, "running")


def test_two_agents_share_a_job_and_it_comes_out_right_when_its_leader_is_killed(rig, tiny, tmp_path):
    quick = "from tkd_host import cli; from tkd_host.serving import fleet; fleet.SILENCE_SECONDS = 8; cli.main()"
    rig.start("host", "-c", quick, "serve", "--listen", rig.address, "--state", rig.state)
    for name in ("left", "right"):
        rig.start_agent(name)
    with rig.client() as client:
        wait_until(lambda: len(client.status().boards) == 2)
        spec = TuneJob(names=("tiny",), trials=70, without=("budget", "updates"))
        job = client.submit(spec, [tiny.read_bytes()], device="left")
        with closing(sqlite3.connect(rig.state / "host.sqlite")) as store:
            wait_until(lambda: len(store.execute("SELECT DISTINCT board FROM batches").fetchall()) == 2)
        family, before = psutil.Process(rig.processes["left"].pid).children(), client.job(job)
        rig.kill("left")
        assert (before.boards, before.records < 70) == (["left", "right"], True)
        result = client.collect(job, tmp_path / "out")
        notices = " ".join(client.job(job).notices)
    assert "left has left the job" in notices
    assert result.tasks_tuned == 2 or "is slower" in notices  # either way, the tuned library passed its check
    assert result.trials == len(read_logs([tmp_path / "out"]).records) >= 70
    assert all(map(is_gone, family))
    assert_right(tmp_path / "out", tiny)


def test_both_examples_get_their_libraries(rig, tiny, tmp_path):
    def example(name, *arguments):
        command = [sys.executable, ROOT / "examples" / name, *map(str, arguments), "--key", rig.key("client")]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=400)

    rig.start_host()
    rig.start_agent("board")
    rig.client().close()
    assert "tkd_" not in (ROOT / "examples" / "plain_client.py").read_text()
    (tmp_path / "plain").mkdir()
    done = example("plain_client.py", rig.address, tiny, "plain/model.so", "--trials", 0)
    assert done.returncode == 0, done.stderr
    (tmp_path / "plain" / "result.json").write_text(done.stdout)
    assert_right(tmp_path / "plain", tiny)

    done = example("tune_models.py", tiny, "--host", rig.address, "--out", "all", "--trials", 2, "--ratio", 0.016)
    assert (done.returncode, done.stdout) == (0, "all/tiny/model.so\n"), done.stderr
    assert Predictor(tmp_path / "all" / "student.onnx").info.kind == "cpu"
    assert json.loads((tmp_path / "all" / "tiny" / "result.json").read_text())["trials"] == 2


def findings(output):
    return {line[9:21].strip(): (line[:9].strip(), line[21:]) for line in output.splitlines()}


def test_the_doctor_passes_a_sound_board_after_tuning_a_network(rig):
    rig.start_host()
    rig.client().close()
    done = run("tkd_agent", "doctor", "--full", *rig.agent_options("board")[1:])
    assert done.returncode == 0, done.stdout + done.stderr
    assert {findings(done.stdout)[subject][0] for subject in ("TVM", "key", "host", "kernel", "network")} == {"ok"}


def test_the_doctor_says_how_to_mend_a_tx2(rig, tx2):
    rig.start_host()
    rig.client().close()
    for node in (tx2 / "dev").iterdir():
        node.unlink()
    options = "--host", rig.address, "--key", rig.key("client"), "--state", rig.folder / "state"
    done = run("tkd_agent", "doctor", *options, env={**os.environ, "PATH": "/nowhere"})
    found = findings(done.stdout)
    assert (done.returncode, found["clocks"][0]) == (1, "warning")
    assert "jetson_clocks" in found["clocks"][1]
    assert "NVRTC" in found["CUDA"][1]
    remedies = {
        "GPU access": "driver",
        "host": "--role board",
        "compiler": "install gcc",
        "kernel": "install gcc",
    }
    assert {subject for subject, (verdict, _) in found.items() if verdict == "FAILED"} - {"CUDA"} == set(remedies)
    assert all(remedy in found[subject][1] for subject, remedy in remedies.items())
