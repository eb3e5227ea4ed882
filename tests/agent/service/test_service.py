"""The real service and a real host. Only the tuning is played by the test, so none of this needs TVM."""

import os
import queue
import shutil
import signal
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager

import pytest

from hosting import JOB, RESULT, running
from sample_board import GPU_BRAKE
from samples import start, wait_until
from tkd_agent.service.service import Service
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import Interrupted, TkdError
from tkd_core.jobs.specs import Progress
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.system import files
from tkd_core.system.systemd import Notifier
from tkd_host.serving import handlers


class Agent:
    """`take` gives the next job's inputs and link. The job lasts until `done` is set."""

    def __init__(self, site, state, **options):
        self._jobs, self.done, self.spool = queue.Queue(), threading.Event(), state / "spool"
        self.service = Service(site.address, "board", state, **{"private": True, "perform": self._perform, **options})

    def _perform(self, inputs, link, folder):
        self._jobs.put((inputs, link))
        while not self.done.wait(0.02):
            if link.stop.is_set():
                raise Interrupted
        return m.JobResult(RESULT), b"library"

    def take(self):
        return self._jobs.get(timeout=60)

    @property
    def spooled(self):
        return len(list(self.spool.glob("*.spooled")))


@pytest.fixture
def agent(site, client, tmp_path):
    return Agent(site, tmp_path / "agent")


def test_it_works_on_with_its_last_student_while_the_host_is_away(site, client, agent, few_records):
    job = client.submit(JOB, [b"model"])
    with running(agent.service):
        _, link = agent.take()
        link.begin(few_records[0].device)
        student = link.student()
        site.stop()
        for record in few_records[:4]:
            link.report([record])
            assert link.student() == student
        agent.done.set()
        wait_until(lambda: agent.spooled == 5)
        site.start()
        received = []
        assert client.download(client.follow(job, report=received.extend)) == b"library"
        wait_until(lambda: not agent.spooled)
    assert received == few_records[:4]


def test_a_restarted_agent_goes_on_with_the_jobs_records_and_what_is_left_of_its_budget(
    site, client, agent, few_records, tmp_path
):
    client.submit(JOB, [b"model"])
    with running(agent.service):
        _, link = agent.take()
        site.stop()
        time.sleep(1)
        link.report(few_records[:3])
    site.start()
    again = Agent(site, tmp_path / "agent")
    with running(again.service):
        inputs, _ = again.take()
        models = [path.read_bytes() for path in inputs.models]
    assert (models, inputs.history) == ([b"model"], few_records[:3])
    assert inputs.spec.seconds <= JOB.seconds - 1


def test_a_bad_bundle_is_refused_and_the_last_one_kept(site, client, agent, few_records):
    good = SHIPPED_STUDENTS["cpu"].read_bytes()
    job = client.submit(JOB, [b"model"])
    with running(agent.service):
        _, link = agent.take()
        link.begin(few_records[0].device)
        assert link.student() == good
        site.stop()
        wait_until(lambda: link.host_is_away)
        middle = len(good) // 2
        for bad in (
            good[:middle],
            good[:middle] + b"\x7f" * 4000 + good[middle + 4000 :],
            SHIPPED_STUDENTS["gpu"].read_bytes(),
        ):
            link.deliver(m.Student(frames.split(bad)[0]), bad)
            assert link.student() == good
        site.start()
        wait_until(lambda: len(client.job(job).notices) == 3)
        causes = [notice.partition(":")[0] for notice in client.job(job).notices]
    assert causes == ["the board refuses a student, and keeps the last"] * 3


def test_a_batch_carries_the_boards_clocks_and_heat(site, client, agent, few_records, tx2):
    (tx2 / GPU_BRAKE).write_text("1")
    job = client.submit(JOB, [b"model"])
    with running(agent.service):
        agent.take()[1].report(few_records[:1])
        wait_until(lambda: client.job(job).records)
    with closing(sqlite3.connect(site.state / "host.sqlite")) as store:
        ((conditions,),) = store.execute("SELECT conditions FROM batches")
    assert conditions == '{"celsius":41.0,"clocks":{"17000000.gp10b":114750000,"cpu0":2035200000},"throttled":true}'


def test_a_full_disk_fails_the_job_by_name_and_the_service_lives(site, client, agent, monkeypatch):
    monkeypatch.setattr(files, "ROOM", 1 << 62)
    monkeypatch.setattr("tkd_host.serving.server.lack_of_room", lambda *_: None)  # the two share this disk
    with running(agent.service):
        assert "the agent's disk is full" in client.follow(client.submit(JOB, [b"model"])).outcome.failure.message
        monkeypatch.undo()
        agent.done.set()
        assert client.follow(client.submit(JOB, [b"model"])).state == "done"


@pytest.mark.parametrize("deleted", [".", "spool"])
def test_a_job_begins_once_more_after_the_agents_state_is_deleted(site, client, few_records, tmp_path, quick, deleted):
    agent, job = Agent(site, tmp_path / "agent", private=False), client.submit(JOB, [b"model"])
    with running(agent.service):
        agent.take()[1].report(few_records[:3])
        wait_until(lambda: not agent.spooled)
        identity = (tmp_path / "agent" / "agent.id").read_text()
        shutil.rmtree(tmp_path / "agent" / deleted)
        inputs, link = agent.take()
        link.report(few_records[3:5])
        agent.done.set()
        status = client.follow(job)
    assert (inputs.history, status.state, status.records) == (few_records[:3], "done", 5)
    assert (tmp_path / "agent" / "agent.id").read_text() == identity


@pytest.fixture
def quick(monkeypatch):
    for name in ("HELLO_SECONDS", "EAGER_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(f"tkd_agent.service.service.{name}", 0.02)


def lose_the_folder(inputs, link, folder):
    shutil.rmtree(folder)
    (folder / "plan").read_bytes()


def name_a_file_that_is_not_text(inputs, link, folder):
    raise TkdError(os.fsdecode(b"cannot read \xff"))


@pytest.mark.parametrize(
    ("perform", "words"), [(lose_the_folder, "was started 2 times"), (name_a_file_that_is_not_text, "cannot read ?")]
)
def test_no_job_is_begun_again_and_again(site, client, tmp_path, monkeypatch, quick, perform, words):
    monkeypatch.setattr(handlers, "MOST_STARTS", 2)
    job = client.submit(JOB, [b"model"])
    with running(Agent(site, tmp_path / "agent", perform=perform).service):
        wait_until(lambda: client.job(job).state == "failed", seconds=30)
    assert words in client.job(job).outcome.failure.message


@contextmanager
def systemd(address):
    """Its side of the notify socket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address.replace("@", "\0"))
        listener.settimeout(60)

        def heard_until(wanted):
            heard = []
            while wanted not in heard:
                heard.append(listener.recv(4096).decode())
            return heard

        yield listener, heard_until


@pytest.mark.parametrize(
    ("package", "option", "status"),
    [("tkd_agent", "host", "STATUS=idle"), ("tkd_host", "listen", "STATUS=0 boards, 0 jobs")],
)
def test_a_service_tells_systemd_that_it_is_ready_alive_and_stopping(site, tmp_path, package, option, status):
    if package == "tkd_host":
        pytest.importorskip("torch")
    address = site.start().address if package == "tkd_agent" else "tcp://127.0.0.1:*"
    (tmp_path / "conf").write_text(f"# a comment\n\n{option} = {address}\nstate = {tmp_path / 'state'}\n")
    name = f"@tkd-test-{os.getpid()}"
    with systemd(name) as (_, heard_until):
        environment = {**os.environ, "NOTIFY_SOCKET": name, "WATCHDOG_USEC": "400000"}
        with start(package, "serve", "--config", tmp_path / "conf", env=environment) as process:
            try:
                heard = heard_until("WATCHDOG=1") + heard_until("WATCHDOG=1")
                process.send_signal(signal.SIGTERM)
                heard_until("STOPPING=1")
                assert (heard[0], status in heard, process.wait(60)) == ("READY=1", True, 0)
            finally:
                process.kill()


def test_the_watchdog_is_fed_only_while_the_job_gets_on(site, client, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", f"@tkd-stall-{os.getpid()}")
    monkeypatch.setenv("WATCHDOG_USEC", "200000")
    agent = Agent(site, tmp_path / "agent", stall_minutes=0.01)
    with systemd(os.environ["NOTIFY_SOCKET"]) as (listener, heard_until), running(agent.service, Notifier()):
        client.submit(JOB, [b"model"])
        _, link = agent.take()
        heard_until("STATUS=the job has stalled")
        listener.settimeout(1)
        with pytest.raises(socket.timeout):
            heard_until("WATCHDOG=1")
        listener.settimeout(60)
        link.progress(Progress("tuning"))
        heard_until("WATCHDOG=1")
