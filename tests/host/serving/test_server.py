"""The host on a real socket, with the test playing its boards."""

import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace

from hosting import JOB, RESULT
from samples import wait_until
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError, TkdError
from tkd_core.hardware.board import Board, Conditions
from tkd_core.jobs.specs import AdaptJob, AdaptResult
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.records.logs import Outcome, make_record, read_logs
from tkd_core.system import files
from tkd_host.cli import main
from tkd_host.serving import fleet, handlers, server
from tkd_host.serving.server import Host
from tkd_host.storage.database import DatabaseFailed
from tkd_host.storage.store import Store


def test_a_large_model_and_its_library_travel_in_chunks(site, client, few_records, tmp_path):
    board, (model, library) = site.board("board"), (random.Random(n).randbytes(2_500_000) for n in range(2))
    job = client.submit(JOB, [model])
    assert board.hello().job == job
    (file,) = board.take(job).models
    assert (len(file), board.host.download(file)) == (3, model)
    board.batch(job, few_records)
    board.finish(job, library)

    assert client.collect(job, tmp_path / "out") == RESULT
    assert (tmp_path / "out" / "model.so").read_bytes() == library
    assert read_logs([tmp_path / "out"]).records == few_records
    client.release(job)
    with pytest.raises(InputError, match="was released"):
        client.collect(job, tmp_path / "out")


def test_a_chunk_must_have_its_hash_and_one_that_rots_is_asked_for_again(site):
    host, name = site.start().connect(), frames.digest(b"right")
    with pytest.raises(Refused, match="does not have the hash"):
        host.ask(m.Put(name), m.Ok, b"wrong")
    host.ask(m.Put(name), m.Ok, b"right")
    (site.state / "chunks" / name).write_bytes(b"rotten")
    with pytest.raises(Refused, match="has lost"):
        host.download([name])
    assert host.ask(m.Have([name]), m.Missing).chunks == [name]


def test_what_is_sent_twice_counts_once_and_a_restart_keeps_the_job_and_its_budget(site, client, few_records):
    board, job = site.board("board"), client.submit(JOB, [b"model"], job="mine")
    board.batch(job, few_records[:5], "first", seconds=21)
    site.start()
    board.batch(job, few_records[:5], "first", seconds=21)
    assert client.submit(JOB, [b"model"], job="mine") == job
    assert [(each.state, each.records) for each in client.status().jobs] == [("running", 5)]
    assert board.take(job).seconds == 21
    with pytest.raises(InputError, match="another job has the id"):
        client.submit(JOB, [b"another model"], job="mine")


def test_a_batch_brings_a_new_student_from_which_that_kind_of_board_then_starts(site, client, few_records):
    # A device on which the shipped student has it all backwards, so that a new one must win.
    device = replace(few_records[0].device, platform="MAXN")
    records = [make_record(device, r.computation, r.program, [1e-6 / r.latency], Outcome.OK) for r in few_records]
    board, job = site.board("board"), client.submit(AdaptJob(names=()), [])
    board.send(m.Started, job, device=device)
    wait_until(lambda: board.hello().student)
    assert board.host.download(board.hello().student.file) == SHIPPED_STUDENTS["cpu"].read_bytes()

    board.batch(job, records)
    board.send(m.Want, job, token="now")
    wait_until(lambda: board.hello().student.answers == "now")
    bundle = board.host.download(board.hello().student.file)
    assert Predictor(bundle).info.check.scores != Predictor().info.check.scores
    board.finish(job, bundle, m.JobResult(adapted=AdaptResult(1, 2, 3, 4)))
    assert [each.student for each in client.status().devices] == [1]

    for platform, first in (("MAXN", bundle), ("MAXQ", SHIPPED_STUDENTS["cpu"].read_bytes())):
        job = client.submit(JOB, [b"model"])
        board.send(m.Started, job, device=replace(device, platform=platform))
        assert board.host.download(board.hello().student.file) == first
        board.finish(job, b"library")


@pytest.mark.parametrize("technique", ["graph", "descent"])
def test_a_job_without_a_technique_settles_no_task_for_a_job_with_it(site, client, few_records, technique):
    board, device, tasks = site.board("board"), few_records[0].device, [few_records[0].task]

    def settled_for(*without):
        job = client.submit(replace(JOB, without=("updates", *without)), [b"model"])
        board.send(m.Started, job, device=device)
        settled = board.send(m.Borrow, job, m.SourceSchedules, device=device, tasks=tasks).settled
        board.batch(job, few_records[:2])
        board.finish(job, b"library", tasks=tasks)
        return settled

    assert [settled_for(technique), settled_for(technique), settled_for()] == [[], tasks, []]
    assert settled_for() == settled_for("pruning") == tasks


def test_a_second_job_waits_for_the_first(site, client):
    board, (first, second) = site.board("board"), (client.submit(JOB, [b"model"]) for _ in range(2))
    assert board.hello().job == first
    assert "waiting" in client.job(second).progress.phase
    board.finish(first, b"", m.JobResult(failure=m.Failure(1, "out of memory")))
    with pytest.raises(TkdError, match="out of memory"):
        client.download(client.follow(first))
    wait_until(lambda: board.hello().job == second)


def test_boards_of_one_kind_share_a_job_and_a_silent_leaders_place_is_taken(site, client, monkeypatch):
    first, second, other = site.board("first"), site.board("second"), site.board("other", power_mode="MAXQ")
    job = client.submit(JOB, [b"model"], device="first")
    searching = m.Work(job, searching=True)
    assert second.hello().team == ["first"]
    assert second.hello(work=searching).team == first.hello().team == ["first", "second"]
    assert other.hello().job is None
    assert client.job(client.submit(JOB, [b"model"], device="other", alone=True)).boards == ["other"]

    monkeypatch.setattr(fleet, "SILENCE_SECONDS", 1.0)
    wait_until(lambda: second.hello(work=searching).team == ["second"])
    assert "first has left the job" in client.job(job).notices[0]


def test_the_start_of_an_id_cancels_a_job_if_no_other_shares_it(site, client, capsys):
    for name in ("ab", "abc-1", "abc-2"):
        site.connect().ask(m.Submit(job=name, spec=JOB, models=[[]], patient=True), m.JobStatus)
    codes = [main(["cancel", start, "--host", site.address]) for start in ("abc", "x", "ab", "abc-1", "a")]
    assert (codes, "2 jobs have an id that begins" in capsys.readouterr().err) == ([2, 2, 0, 0, 0], True)
    assert main(["status", "--host", site.address]) == 0
    assert len(re.findall(r"(?m)^ab\S* +cancelled .* - +\d+ s", capsys.readouterr().out)) == 3


def test_a_cancelled_job_ends_once_its_board_has_passed_on_its_batches(site, client, few_records, capsys):
    board, job = site.board("board"), client.submit(JOB, [b"model"])
    board.hello(work=m.Work(job))
    assert main(["cancel", job, "--host", site.address]) == 0
    assert "is cancelling" in capsys.readouterr().out
    assert board.hello(spooled=1).job is None
    board.batch(job, few_records[:3])
    board.hello()
    assert (client.job(job).state, client.job(job).records) == ("cancelled", 3)


def test_a_job_that_kills_its_agent_is_not_given_out_for_ever(site, client):
    board, job = site.board("board"), client.submit(JOB, [b"model"])
    for start in range(2 * handlers.MOST_STARTS):
        board.take(job, token=str(start // 2))  # each is sent twice, and counts once
    with pytest.raises(Refused):
        board.take(job)
    assert "memory limit" in client.job(job).outcome.failure.message


def test_a_broken_board_fails_no_job_that_another_can_do(site, client):
    good, broken, full = site.board("good"), site.board("broken"), m.JobResult(failure=m.Failure(1, "the disk is full"))
    first, second = (client.submit(JOB, [b"model"]) for _ in range(2))
    assert (good.hello().job, broken.hello().job) == (first, second)
    for _ in range(2):
        broken.finish(second, b"", full)
    assert client.job(second).notices == ["the job goes on without the board broken: the disk is full"]
    good.finish(first, b"library")
    wait_until(lambda: good.hello().job == second)
    assert broken.hello().job is None
    good.finish(second, b"", full)
    assert client.job(second).state == "failed"


def test_a_board_whose_first_hello_was_not_committed_is_stored_at_its_next(site, client, monkeypatch):
    def fail(*_):
        raise DatabaseFailed("the disk failed")

    with monkeypatch.context() as patch:
        patch.setattr(fleet.Fleet, "searchers", fail)
        job = client.submit(JOB, [b"model"])
        hello = m.Hello(board="board", agent="a", description=Board(model="m", cores=2), work=m.Work(job))
        with pytest.raises(Refused, match="the disk failed"):
            site.connect().ask(hello, m.Orders)
    board = site.board("board")
    wait_until(lambda: board.hello().job == job)
    site.start()
    assert board.hello().job == job


def test_a_job_for_a_board_that_has_never_connected_says_so(client):
    assert "'typo', which has never" in client.job(client.submit(JOB, [b"model"], device="typo")).progress.phase


def test_an_address_that_cannot_be_used_gets_its_own_remedy(site, tmp_path):
    with pytest.raises(InputError, match="choose another port"):
        Host(site.start().address.replace("127.0.0.1", "localhost"), tmp_path / "second")
    with pytest.raises(InputError, match="ports end at 65535"):
        Host("127.0.0.1:83120", tmp_path / "second")


def test_a_full_disk_stops_the_work_by_name_until_there_is_room(site, client, few_records, monkeypatch):
    board, job = site.board("board"), client.submit(JOB, [b"model"])
    with monkeypatch.context() as patch:
        patch.setattr(files, "ROOM", 1 << 62)
        wait_until(lambda: board.hello().job is None)
        with pytest.raises(Refused, match="the host's disk is full") as refusal:
            board.batch(job, few_records, "token")
        assert refusal.value.code == "unavailable"
        with pytest.raises(TkdError, match="make room"):
            client.follow(job, patient=False)
    wait_until(lambda: board.hello().job == job)
    board.batch(job, few_records, "token")
    assert client.job(job).records == len(few_records)


def test_a_host_whose_chunks_are_deleted_carries_on_from_the_shipped_student(site, client, few_records, monkeypatch):
    device, board, job = few_records[0].device, site.board("board"), client.submit(JOB, [b"model"])
    store = Store(site.state / "host.sqlite")
    store.promote(device, frames.split(b"a student")[0], adapted=True)
    board.finish(job, b"library")
    shutil.rmtree(site.state / "chunks")
    monkeypatch.setattr(server, "_SWEEP_SECONDS", 0)
    with pytest.raises(TkdError, match=r"has lost a part of a file from \S+chunks; submit the job again"):
        client.download(client.follow(job))

    job = client.submit(JOB, [b"model"])
    board.send(m.Started, job, device=device)
    assert board.host.download(board.hello().student.file) == SHIPPED_STUDENTS["cpu"].read_bytes()
    assert store.students(device).adapted == []
    board.finish(job, b"library")
    assert client.download(client.follow(job)) == b"library"


def spoil_page(path, name):
    with closing(sqlite3.connect(path)) as database:
        ((page, size),) = database.execute(
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?", [name]
        )
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


def spoil_text(path, name):
    path.write_bytes(path.read_bytes().replace(name.encode(), b"?" * len(name)))


@pytest.mark.parametrize(("spoil", "name"), [(spoil_page, "jobs"), (spoil_text, '"submitted"')])
def test_a_store_that_is_damaged_within_gets_a_remedy_that_works(site, client, spoil, name):
    client.submit(JOB, [b"model"])
    site.stop()
    spoil(site.state / "host.sqlite", name)
    with pytest.raises(TkdError, match=r"is damaged .* or move host.sqlite\* away"):
        site.start()
    for path in site.state.glob("host.sqlite*"):
        path.unlink()
    site.start()
    assert client.status().jobs == []


def test_damage_that_only_a_batch_meets_stops_the_work_by_name(site, client, few_records):
    board, job = site.board("board"), client.submit(JOB, [b"model"])
    site.stop()
    spoil_page(site.state / "host.sqlite", "batches")
    site.start()
    with pytest.raises(Refused, match="is damaged") as refusal:
        board.batch(job, few_records)
    assert refusal.value.code == "unavailable"  # so the board keeps the batch
    wait_until(lambda: "restore that file" in (client.status().trouble or ""), seconds=30)


def test_a_host_whose_state_is_deleted_says_so_and_takes_no_batch(site, client, few_records):
    board, job = site.board("board"), client.submit(JOB, [b"model"])
    shutil.rmtree(site.state)
    wait_until(lambda: client.status().trouble, seconds=30)
    with pytest.raises(Refused, match="was deleted; start the host again"):
        board.batch(job, few_records)


def test_status_shows_boards_jobs_heat_and_students(site, client, few_records, capsys):
    board, job = site.board("board", model="TX2\x1b[2J"), client.submit(JOB, [b"model"])
    board.hello(conditions=Conditions(91.2, throttled=True))
    board.batch(job, few_records[:7])
    assert main(["status", "--host", site.address]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "board working 91 C, throttled 0 TX2?[2J, 2 cores" in words
    assert f"{job} running tune model board 7" in words
    assert "7 shipped" in words
    assert main(["status", "--json", "--host", site.address]) == 0
    assert json.loads(capsys.readouterr().out)["boards"][0]["conditions"]["celsius"] == 91.2


@pytest.mark.parametrize(
    ("names", "wanted", "remedy"),
    [([], None, "tkd-agent serve"), (["a", "b"], None, "--device and one of a, b"), (["a"], "b", "choose from a")],
)
def test_a_commands_job_needs_one_kind_of_board(site, client, names, wanted, remedy):
    for name in names:
        site.board(name, model=name)
    with pytest.raises(InputError, match=remedy):
        client.download(client.follow(client.submit(JOB, [b"model"], device=wanted, patient=False)))


def test_a_client_that_nobody_closes_is_collected(site):
    forgetful = "import gc, sys; from tkd_core.client import Client; Client(sys.argv[1]).status(); gc.collect()"
    subprocess.run([sys.executable, "-c", forgetful, site.start().address], check=True, timeout=60)


def test_two_agents_cannot_have_one_name(site):
    board = site.start().board("board")
    with pytest.raises(Refused, match="another agent is connected"):
        board.host.ask(m.Hello(board="board", agent="another", description=board.description), m.Orders)


@pytest.mark.parametrize("address", ["tcp://*:7470", "0.0.0.0:7470", "tcp://127.0.0.1.example:7470"])
def test_a_host_without_keys_listens_on_this_machine_only(tmp_path, address):
    with pytest.raises(InputError, match="will not listen"):
        Host(address, tmp_path)
