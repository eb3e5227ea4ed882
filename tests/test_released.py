"""What the last release wrote still opens, and a program that uses the whole documented API still runs."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest

import tkd_host
from hosting import Site, running
from samples import RELEASED, ROOT, wait_until
from tkd_agent.predictor import Predictor
from tkd_agent.service.service import Service
from tkd_agent.service.spool import read_entry
from tkd_core.client import Client
from tkd_core.errors import Interrupted
from tkd_core.jobs.results import read_result
from tkd_core.jobs.specs import AdaptJob, AdaptResult
from tkd_core.protocol.keys import read_key
from tkd_core.protocol.messages import JobResult
from tkd_core.records.logs import decode_records, read_logs
from tkd_host.cli import main

SCRIPT, PAGE = RELEASED.parent / "uses_api.py", (ROOT / "docs" / "api.md").read_text()
TVMS_OWN = {"tune_tir", "tune_relax", "cuda"}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The test runs in a copy of the files. Its hosts need no trainer, which would only cost seconds."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    monkeypatch.setattr("tkd_host.serving.training.Training.look_after", lambda _: None)
    return tmp_path / "released"


def give_released_results(inputs, link, folder):
    if isinstance(inputs.spec, AdaptJob):
        return JobResult(adapted=AdaptResult(1, 2, 3, 4)), (RELEASED / "bundle.onnx").read_bytes()
    if inputs.spec.trials == 99:
        link.stop.wait()
        raise Interrupted
    return JobResult(read_result(RELEASED / "finished")), (RELEASED / "finished" / "model.so").read_bytes()


@pytest.mark.engine
def test_a_program_that_uses_the_whole_api_runs(released, site):
    for name, role in (("board", "board"), ("ann", "client")):
        assert main(["keys", "create", name, "--role", role, "--out", f"{name}.key", "--state", str(site.state)]) == 0
    address, key = site.start().address, read_key("board.key")
    with running(Service(address, "board", released / "new", key, private=True, perform=give_released_results)):
        done = subprocess.run([sys.executable, SCRIPT, address, "ann.key"], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr


def names_in(code):
    """Returns every identifier, and every string, since some names are values."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        for field in ("id", "attr", "arg", "name", "module", "value"):
            if isinstance(text := getattr(node, field, None), str) and "\n" not in text:
                names.update(text.split("."))
    return names


def keywords_by_callee(code):
    found = {}
    for call in ast.walk(ast.parse(code)):
        if isinstance(call, ast.Call):
            found.setdefault(ast.unparse(call.func), set()).update(keyword.arg for keyword in call.keywords)
    return found


def unused_names(page, script):
    """Returns what the page names, in its text, its tables or its examples' imports, and the script does not use."""
    examples, text = re.findall(r"(?s)```python\n(.*?)```", page), re.sub(r"(?s)```.*?```", "", page)
    named = set()
    for span in re.findall(r"`([\w.]+)(\([^`]*\)|=\w+)?`", text):
        if not re.search(r"\.(npy|so|json|onnx|h)$", span[0]) and span[0] != "None":
            named.update(span[0].split("."), re.findall(r"(\w+)=", span[1]))
    for example in examples:
        for line in re.findall(r"(?m)^(?:from|import) tkd.*", example):
            named |= names_in(line)
    unused = named - names_in(script) - TVMS_OWN

    # A row's keywords must be given to that row's own function, and not just to some other.
    calls = keywords_by_callee(script)
    rows = [("tkd_host", *row) for row in re.findall(r"(?m)^\| `(\w+)\(.*?\|(.*?)\|.*\|$", text)]
    rows += [("client", *row) for row in re.findall(r"(?m)^\| `(tune|adapt)\(\w+\)` \|([^|]*?`)\.[^|]*\|$", text)]
    assert {owner for owner, *_ in rows} == {"tkd_host", "client"}, "the page's tables have changed their form"
    for owner, function, cell in rows:
        given = calls.get(f"{owner}.{function}", set())
        unused |= {f"{owner}.{function}({keyword})" for keyword in re.findall(r"`(\w+)`", cell) if keyword not in given}
    return unused


def test_that_program_uses_every_name_on_the_apis_page():
    assert not unused_names(PAGE, SCRIPT.read_text())
    grown = PAGE.replace("`arch`, ", "`arch`, `alone`, ") + "`Client.pause(job, at_once=True)` and `Sampler`"
    assert unused_names(grown, SCRIPT.read_text()) == {"tkd_host.train(alone)", "pause", "at_once", "Sampler"}


def test_a_released_host_state_gives_its_finished_job_and_the_folder_gets_its_report(released):
    with Site(released / "host") as site, Client(site.start().address) as client:
        jobs = client.status().jobs
        assert [job.state for job in jobs] == ["done", "done", "running"]
        assert client.collect(jobs[0].job, "again") == read_result(released / "finished")
    assert (released / "again" / "model.so").read_bytes() == (released / "finished" / "model.so").read_bytes()
    assert read_logs(["again"]).records == read_logs(["finished"]).records
    assert "finished.onnx" in tkd_host.report("finished").read_text()


def test_a_job_that_the_release_left_goes_on_from_its_host_its_spool_and_its_folder(released):
    (spooled,) = (released / "agent" / "spool").iterdir()
    earlier, batch = read_logs(["killed"]).records, decode_records(read_entry(spooled).content)
    clock = released / "killed" / ".tkd" / "clock.json"
    clock.write_text(json.dumps({**json.loads(clock.read_text()), "seconds": 1000}))
    options = {"model": "bundle.onnx", "target": "llvm -mcpu=x86-64", "threads": 1, "minutes": 30}

    with Site(released / "host") as site, Client(site.start().address) as client:
        job = client.status().jobs[-1].job
        # The job is for the kind of board that made these files.
        description = client.status().boards[0].description
        agent = Service(site.address, "board", released / "agent", private=True, perform=give_released_results)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tkd_agent.service.service.read_board", lambda: description)
            with running(agent):
                wait_until(lambda: client.job(job).state == "done", seconds=60)
                result = tkd_host.tune("killed.onnx", "killed", host=site.address, **options)
        assert len(client.status().jobs) == 3  # the command has found its job, and submitted none
    assert read_logs(["killed"]).records == earlier + batch
    assert result.seconds >= 1000


@pytest.mark.parametrize("model", ["teacher.safetensors", "bundle.onnx"])
def test_a_released_teacher_and_bundle_score_as_they_did(model):
    log, expected = RELEASED / "finished" / "records.json", json.loads((RELEASED / "scores.json").read_text())[model]
    assert tkd_host.score(RELEASED / model, log).tolist() == pytest.approx(expected, abs=1e-3)
    if model == "bundle.onnx":
        records = read_logs([log]).records
        scores = Predictor(RELEASED / model).score([record.schedule for record in records], records[0].device)
        assert scores.tolist() == pytest.approx(expected, abs=1e-3)
