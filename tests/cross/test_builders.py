"""Boards whose kernels are built by the host's builders, all as real processes with keys."""

import json
import subprocess

import pytest

from arm import emulated_python, newest_glibc
from rig import Rig
from samples import ENGINE, run, start, wait_until
from tkd_core.records.logs import read_logs


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as opened:
        opened.start_host()
        yield opened
    print((tmp_path / "log").read_text())


def tuning(rig, model, trials):
    options = "--host", rig.address, "--key", rig.key("client"), "--without", "updates", "--threads", 1
    return start("tkd_host", "tune", model, "--out", rig.folder / "out", "--trials", trials, *options)


def finished(rig, command, trials):
    """The job's own check has compared its library with ONNX Runtime."""
    _, said = command.communicate(timeout=400)
    assert command.returncode == 0, said
    result, records = json.loads((rig.folder / "out/result.json").read_text()), read_logs([rig.folder / "out"]).records
    assert (result["trials"], result["engine"], result["max_abs_error"] < 1e-3) == (trials, ENGINE, True)
    assert ([record.failed for record in records], "did not compile" in said) == ([False] * trials, False)
    return result, said


def wait_for_a_build(client, name):
    def is_building():
        status = client.status()
        return status.jobs[0].records and any(each.name == name and each.busy for each in status.builders)

    wait_until(is_building, pause=0.01)


def test_an_arm_board_with_no_tvm_waits_for_builders_and_outlasts_the_kill_of_one(rig, tiny):
    python = emulated_python("light")
    assert subprocess.run([python, "-c", "import tvm"], capture_output=True).stderr.endswith(b"named 'tvm'\n")
    rig.start_agent("pi", python=python)
    with rig.client() as client:
        wait_until(lambda: client.status().boards)
        command = tuning(rig, tiny, 20)
        wait_until(lambda: any("the host has no builder" in str(job.progress) for job in client.status().jobs))
        rig.start_builder("doomed")
        wait_for_a_build(client, "doomed")
        rig.kill("doomed")
        rig.start_builder("spare")
        result, _ = finished(rig, command, 20)
    assert "-mcpu=cortex-a57" in result["target"]
    assert newest_glibc(rig.folder / "out/libmodel.so") >= (2, 17)  # which only a library for Arm can show


def test_a_board_with_its_own_tvm_goes_on_alone_when_the_builder_stops(rig, tiny):
    def doctor():
        done = run("tkd_agent", "doctor", "--host", rig.address, "--key", rig.key("pc"), "--state", rig.folder / "d")
        assert done.returncode == 0, done.stdout
        return done.stdout

    rig.start_builder("desk")
    rig.start_agent("pc")
    with rig.client() as client:
        wait_until(lambda: client.status().boards and client.status().builders)
        assert "ok       builders    1 slots" in doctor()
        command = tuning(rig, tiny, 20)
        wait_until(lambda: client.status().jobs)
        wait_for_a_build(client, "desk")
        rig.processes["desk"].terminate()
        assert (rig.processes["desk"].wait(), client.status().builders) == (0, [])
        finished(rig, command, 20)
