"""`tkd adapt --replay`, through the real agent, sockets and host."""

import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import tkd_host
from samples import ROOT, log_line, run
from tkd_agent.jobs.adapt import adapt_on
from tkd_agent.jobs.testbeds.replay import Replay
from tkd_agent.predictor import Predictor
from tkd_core.errors import InputError
from tkd_core.jobs.results import read_report
from tkd_core.jobs.specs import AdaptJob
from tkd_core.records.logs import read_logs
from tkd_host.data.logs import stream_records
from tkd_host.learning.distiller import SHIPPED_TEACHERS, Distiller
from tkd_host.learning.storage import digest, read_model


@pytest.fixture(scope="module")
def adapted(made_up_gpus, tmp_path_factory):
    """A teacher from one made-up device, and its student for the other. Neither has seen the last two tasks."""
    folder = tmp_path_factory.mktemp("replay")
    tkd_host.train([f"wide={log}" for log in sorted((made_up_gpus / "wide").iterdir())[:10]], folder / "teacher")
    logs = [f"slim={log}" for log in sorted((made_up_gpus / "slim").iterdir())]
    options = "--teacher", "teacher", "--ratio", 0.2, "--out", "student.onnx"
    done = run("tkd_host", "adapt", "--replay", *logs[:10], *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    student = digest(read_model(folder / "student.onnx"))
    return SimpleNamespace(folder=folder, logs=logs, options=options, done=done, student=student)


def test_a_few_labels_give_a_small_student_that_beats_its_teacher(adapted):
    folder, logs, done = adapted.folder, adapted.logs, adapted.done
    pool = len({(record.task, record.identity) for record in stream_records(logs[:10])})
    assert f"replayed {pool // 5} of {pool} programs" in done.stdout
    assert len(read_logs([folder / "student.records.json"]).records) == pool // 5

    teacher, student = (tkd_host.evaluate(folder / name, logs[10:]) for name in ("teacher", "student.onnx"))
    assert student.seen_tasks == 0
    assert student.tau > 0.2 > 0 > teacher.tau  # the two devices like opposite blocks
    info = Predictor(folder / "student.onnx").info
    assert (info.devices, info.architecture.members) == (("slim (replayed)", "wide"), 1)


def test_the_command_and_the_report_say_that_the_student_is_better(adapted):
    comparison = read_report(adapted.folder / "student.report.json").adapted.comparison
    assert comparison.after > 0.5 > comparison.before  # the teacher likes the opposite
    verdict = "new student is better than the one that the job started from"
    for text in (adapted.done.stdout, (adapted.folder / "student.report.html").read_text()):
        assert verdict in text and f"{comparison.after:.0%} of pairs in order against {comparison.before:.0%}" in text


def test_the_report_shows_the_filters_choices_and_each_rounds_accuracy(adapted, browser):
    browser.get((adapted.folder / "student.report.html").as_uri())
    assert "replayed from logs" in browser.find_element("class name", "headline").text
    rounds = [row.text.split() for row in browser.find_elements("css selector", "#rounds tbody tr")]
    assert sum(int(chosen) for _, chosen, _ in rounds) == len(
        read_logs([adapted.folder / "student.records.json"]).records
    )
    assert int(rounds[0][2].rstrip("%")) < int(rounds[2][2].rstrip("%"))  # the teacher likes the opposite
    assert sum(column.rect["height"] > 5 for column in browser.find_elements("css selector", "#filter .chosen")) > 3


def test_a_second_run_asks_for_no_more_labels_and_keeps_the_reports_rounds(adapted):
    folder, logs, options = adapted.folder, adapted.logs, adapted.options
    before, first = (folder / "student.records.json").read_bytes(), read_report(folder / "student.report.json").account
    assert run("tkd_host", "adapt", "--replay", *logs[:10], *options, "--seed", 1, cwd=folder).returncode == 0
    assert (folder / "student.records.json").read_bytes() == before
    second = read_report(folder / "student.report.json").account
    assert (len(second.rounds), second.rounds, second.predictions) == (3, first.rounds, first.predictions)
    assert second.earlier_trials > first.earlier_trials
    assert "an earlier run's" in second.notices[-1]


def test_the_student_owes_nothing_to_a_latency_that_was_not_asked_for(adapted, tmp_path, monkeypatch):
    """By the benchmark's path, which has no sockets, and which must give the command's own student too."""
    monkeypatch.setattr(sys, "path", [str(ROOT / "bench" / "transfer"), *sys.path])
    from cells import DEFAULT, replay

    folder, logs = adapted.folder, adapted.logs
    asked = {(record.task, record.identity) for record in read_logs([folder / "student.records.json"]).records}
    lines = [
        record.line if (record.task, record.identity) in asked else log_line(record.program, n).strip()
        for n, record in enumerate(stream_records(logs[:10]), 1)
    ]
    (tmp_path / "scrambled").write_text("\n".join(lines))
    scrambled, threads = list(stream_records(f"slim={tmp_path / 'scrambled'}")), torch.get_num_threads()
    torch.set_num_threads(1)  # as the host does: the order of a sum shows in the digest
    try:
        student = replay(scrambled, read_model(folder / "teacher"), DEFAULT, 0.2, seed=0)
    finally:
        torch.set_num_threads(threads)
    assert digest(student) == adapted.student


def test_labels_of_other_logs_cannot_get_in(adapted, made_up_gpus):
    with pytest.raises(InputError, match="holds measurements from other logs"):
        tkd_host.adapt([], adapted.folder / "student.onnx", replay=adapted.logs[:9])
    with pytest.raises(InputError, match="outside their folder"):
        tkd_host.adapt([], made_up_gpus / "slim" / "student.onnx", replay=made_up_gpus / "slim")


def test_random_weights_are_not_written_as_a_student(made_up_gpus, tmp_path):
    with pytest.raises(InputError, match="raise --ratio"):
        tkd_host.adapt([], tmp_path / "s.onnx", replay=made_up_gpus / "slim" / "00.json", transfer="scratch")
    assert not (tmp_path / "s.onnx").exists()


def test_a_pool_shows_no_result(made_up_gpus):
    replay = Replay(read_logs([made_up_gpus / "slim"]).records)
    pool = replay.pools()[0]
    assert all(program.latency is None and json.loads(program.line)["r"] == [[0], 0, 0, 0] for program in pool)
    measured = []
    replay.measure(pool[3:4], measured.append, math.inf)
    assert [(record.steps, record.latency > 0) for record in measured] == [(pool[3].steps, True)]


def test_the_default_teacher_fits_the_logs_and_a_cpu_teacher_is_refused(made_up_gpus, tmp_path):
    replay = "adapt", "--replay", *(made_up_gpus / "slim").glob("0[01].json"), "--out", tmp_path / "student.onnx"
    done = run("tkd_host", *replay, "--teacher", SHIPPED_TEACHERS["cpu"])
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "a CPU cost model cannot score GPU programs" in done.stderr

    done = run("tkd_host", *replay, "--ratio", 0.03)
    assert done.returncode == 0
    assert "has not learned from this device's measurements" in done.stderr
    assert "too few to tell" in done.stdout
    assert "v100" in Predictor(tmp_path / "student.onnx").info.devices


def test_moses_ends_a_task_once_two_students_agree_on_it(adapted, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "bench" / "transfer"), *sys.path])
    from cells import DirectLink

    teacher, records = read_model(adapted.folder / "teacher"), list(stream_records(adapted.logs[:4]))
    job, trials = AdaptJob(names=(), ratio=0.6, transfer="moses", replay=True), []
    for variation in (0, 10):
        monkeypatch.setattr("tkd_core.costmodel.sampling.SETTLED_VARIATION", variation)
        trials.append(adapt_on(Replay(records), job, [], DirectLink(Distiller(job, teacher, "gpu")))[0].trials)
    assert trials[0] > 100 and trials[1] == pytest.approx(trials[0] / 3, abs=4)
