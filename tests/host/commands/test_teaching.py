"""`tkd train`: the cache, checkpoints, several processes, and the logs that it refuses."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import tkd_host
from samples import CPU_RECORDS, log_line, start
from tkd_core.errors import InputError
from tkd_core.records.logs import encode_records, read_logs
from tkd_host.commands import teaching
from tkd_host.data.cache import featurize_logs
from tkd_host.data.examples import cached_examples, measured_examples
from tkd_host.data.logs import find_logs, stream_records
from tkd_host.learning.architectures import TEACHERS
from tkd_host.learning.distiller import SHIPPED_TEACHERS
from tkd_host.learning.storage import digest, read_model
from tkd_host.learning.transfer import new_model


@pytest.fixture
def two_logs(made_up_gpus):
    return sorted((made_up_gpus / "wide").iterdir())[:2]


def test_the_cache_gives_what_memory_does_even_of_a_task_in_two_files(tmp_path, few_records):
    (tmp_path / "logs").mkdir()
    for name, part in (("a", few_records[:30]), ("b", few_records[30:]), ("empty", [])):
        (tmp_path / "logs" / name).write_bytes(encode_records(part))
    info = new_model(TEACHERS["tiles"], "cpu", seed=0).info
    cached = cached_examples(featurize_logs(find_logs(tmp_path / "logs"), info, tmp_path / "cache"), info)
    for ours, theirs in zip(cached, measured_examples(few_records, info), strict=True):
        assert ours.group == theirs.group
        np.testing.assert_allclose(ours.labels, theirs.labels, rtol=1e-5)
        np.testing.assert_allclose(ours.all_features(), theirs.all_features(), rtol=1e-3, atol=1e-4)


def test_records_that_an_earlier_file_has_count_once(tmp_path, few_records):
    logs = tmp_path / "logs"
    logs.mkdir()
    for name, part in (("a", few_records[:30]), ("a.bak", few_records[:30]), ("b", few_records[20:])):
        (logs / name).write_bytes(encode_records(part))
    assert read_logs([logs]).records == list(stream_records(logs)) == few_records
    assert tkd_host.summarize(logs).skipped_lines == 40
    assert tkd_host.summarize([f"one={logs / 'a'}", f"other={logs / 'a.bak'}"]).records == 60
    assert len(tkd_host.score(SHIPPED_TEACHERS["cpu"], logs)) == len(few_records) + 40

    info, heard = new_model(TEACHERS["tiles"], "cpu", seed=0).info, []
    cached, _ = teaching.read_examples([logs], info, tmp_path / "cache", heard.append)
    copies = sum(bool(record.latency) for record in few_records[:30] + few_records[20:30])
    assert f"skipped {copies} lines that are repeats" in [progress.notice for progress in heard]
    for ours, theirs in zip(cached, measured_examples(few_records, info), strict=True):
        np.testing.assert_allclose(ours.labels, theirs.labels, rtol=1e-5)
        np.testing.assert_allclose(ours.all_features(), theirs.all_features(), rtol=1e-3, atol=1e-4)


def test_a_shard_is_made_again_only_if_it_is_damaged_or_its_log_has_changed(tmp_path, few_records):
    info, log = new_model(TEACHERS["tiles"], "cpu", seed=0).info, tmp_path / "log"
    log.write_bytes(encode_records(few_records[:30]))

    def shard():
        (found,) = featurize_logs(find_logs(log), info, tmp_path / "cache")
        return found.path, found.path.stat().st_mtime_ns, found.summary.programs

    first = shard()
    assert shard() == first
    whole = first[0].read_bytes()
    for damaged in (whole[:-3], whole[9:], b""):
        first[0].write_bytes(damaged)
        assert shard()[0].read_bytes() == whole
    log.write_bytes(encode_records(few_records[:40]))
    assert shard()[2] == 40


def test_tensets_layout_names_the_devices_and_leaves_the_rest_alone(tmp_path, made_up_gpus, two_logs):
    for device in ("k80", "t4"):
        (tmp_path / "measure_records" / device).mkdir(parents=True)
        shutil.copy(two_logs[0], tmp_path / "measure_records" / device / "([0c9a,1,7,7,512],cuda).json")
    for folder, name in (("to_measure_programs", "task.json"), ("network_info", "all_tasks.pkl")):
        (tmp_path / folder).mkdir()
        shutil.copy(two_logs[1], tmp_path / folder / name)
    for path in (tmp_path, tmp_path / "measure_records"):
        devices = [next(log.parts({})).records[0].device for log in find_logs(path)]
        assert [(device.name, device.multiprocessors) for device in devices] == [("k80", 13), ("t4", 40)]
    assert [log.name for log in find_logs(tmp_path / "measure_records" / "t4")] == ["t4"]
    shutil.copy(two_logs[1], tmp_path / "own.json")
    assert [log.name for log in find_logs(tmp_path)] == ["k80", "t4", None]


def test_sigterm_leaves_a_checkpoint(tmp_path, made_up_gpus):
    process = start("tkd_host", "train", made_up_gpus / "wide", "--out", tmp_path / "teacher")
    while not process.stderr.readline().startswith("training,"):
        assert process.poll() is None
    process.terminate()
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert len(list(tmp_path.glob(".teacher.training/*.safetensors"))) == 1


def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one(tmp_path, two_logs, monkeypatch):
    monkeypatch.setattr(teaching, "_REPORT_SECONDS", 0)
    tkd_host.train(two_logs, tmp_path / "unbroken")
    heard = []

    def interrupt(progress):
        heard.append(progress)
        if sum(each.phase == "training" for each in heard) == 60:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tkd_host.train(two_logs, tmp_path / "resumed", progress=interrupt)
    assert not (tmp_path / "resumed").exists()
    tkd_host.train(two_logs, tmp_path / "resumed", progress=heard.append)
    assert any("resuming from a checkpoint at 3" in (each.notice or "") for each in heard)
    assert digest(read_model(tmp_path / "resumed")) == digest(read_model(tmp_path / "unbroken"))
    assert sorted(os.listdir(tmp_path)) == ["resumed", "unbroken"]


def torchrun(*arguments, cwd):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        where = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1], "--nproc-per-node", 2
    command = [sys.executable, "-m", "torch.distributed.run", *where, *arguments]
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes_train_one_model_under_torchrun(tmp_path, two_logs):
    done = torchrun("-m", "tkd_host", "train", *two_logs, "--out", "teacher", cwd=tmp_path)
    assert done.stdout == "the teacher is teacher\n"
    assert "training on 2 x" in done.stderr
    assert os.listdir(tmp_path) == ["teacher"]
    assert tkd_host.evaluate(tmp_path / "teacher", two_logs).tau > 0.7


RESUME_TOGETHER = """
import sys
from pathlib import Path
from tkd_core.records.logs import read_logs
from tkd_host.learning.architectures import teacher_architecture
from tkd_host.learning import checkpoint
from tkd_host.data import examples
from tkd_host.learning import storage
from tkd_host.learning import processes
from tkd_host.learning import transfer

us, checkpoint.SECONDS, starts = processes.ProcessGroup.from_environment(), 0, []
start = transfer.new_model(teacher_architecture("tiles", "gpu"), "gpu", 0)
tasks = examples.measured_examples(read_logs(sys.argv[1:]).records, start.info)
with us.assembled():
    for end in (0.1, 0.2):  # as on two machines, only the leader finds the checkpoint
        saved, seen = checkpoint.Checkpoint(Path(f"checkpoint-{us.rank}"), us), []
        model = transfer.from_scratch(start, tasks, 0).run(lambda done: seen.append(done) or done < end, saved, us)
        starts.append(round(seen[0], 1))
Path(f"end-{us.rank}").write_text(f"{starts} {storage.digest(model)}")
"""


def test_the_processes_keep_the_same_weights_and_resume_from_the_leaders_checkpoint(tmp_path, two_logs):
    (tmp_path / "script.py").write_text(RESUME_TOGETHER)
    torchrun("script.py", *two_logs, cwd=tmp_path)
    assert (tmp_path / "end-0").read_text().startswith("[0.0, 0.1]")
    assert (tmp_path / "end-0").read_text() == (tmp_path / "end-1").read_text()
    assert not (tmp_path / "checkpoint-1").exists()


@pytest.mark.parametrize(
    ("costs", "cause"),
    [
        ([1e10] * 3, "bad.json: found no valid measurement, only failures"),
        ([0] * 3, "bad.json: found only costs of 0"),
        ([0.5, 1e10, 0], "bad.json: no task has two programs"),
        ([0.5] * 3, "bad.json: no task has two programs of different latency"),
    ],
)
def test_logs_that_rank_nothing_are_refused_by_name(tmp_path, two_logs, costs, cause):
    programs = [record.program for record in read_logs(two_logs).records]
    (tmp_path / "bad.json").write_text("".join(map(log_line, programs, costs)))
    with pytest.raises(InputError, match=cause):
        tkd_host.train(tmp_path / "bad.json", tmp_path / "teacher")
    assert os.listdir(tmp_path) == ["bad.json"]


def test_cpus_and_gpus_do_not_mix(tmp_path, two_logs):
    with pytest.raises(InputError, match="a CPU cost model cannot score GPU programs"):
        tkd_host.train(two_logs, tmp_path / "student", teacher=SHIPPED_TEACHERS["cpu"])
    with pytest.raises(InputError, match=r"mix CPU and GPU records, as .*cpu-records"):
        tkd_host.train([*two_logs, CPU_RECORDS], tmp_path / "teacher")
    assert os.listdir(tmp_path) == []


def test_eval_knows_a_task_under_another_key(tmp_path, made_up_gpus, two_logs):
    tkd_host.train(two_logs, tmp_path / "teacher")
    lines = [json.loads(line) for line in two_logs[0].read_text().splitlines()]
    for line in lines:
        line["i"][0][0] = "the same convolution"
    (tmp_path / "renamed").write_text("\n".join(map(json.dumps, lines)))
    figures = tkd_host.evaluate(tmp_path / "teacher", [tmp_path / "renamed", made_up_gpus / "wide" / "05.json"])
    assert (figures.seen_tasks, figures.tasks) == (1, 2)
