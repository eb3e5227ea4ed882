"""The host on a real socket, with the test playing agent and client."""

import threading
from contextlib import closing

import pytest
import zmq

from tkd_agent.predictor import Predictor
from tkd_core import protocol as p
from tkd_core.bundle import SHIPPED_STUDENTS
from tkd_core.client import run_job
from tkd_core.errors import InputError
from tkd_core.jobs import AdaptJob, TuneJob
from tkd_core.records import Outcome, encode_records, make_record
from tkd_host.server import Host

JOB = TuneJob(names=("model",))


@pytest.fixture
def host(tmp_path):
    server, stop = Host("tcp://127.0.0.1:*", tmp_path, agent_wait=0.3), threading.Event()
    thread = threading.Thread(target=server.run, args=[stop])
    thread.start()
    yield server.address
    stop.set()
    thread.join()


@pytest.fixture
def connect(host):
    sockets = []

    def opened(name=None):
        sockets.append(p.Socket(host))
        if name:
            sockets[-1].send(p.Letter(p.Hello(name)))
            expect(sockets[-1], p.Ping)
        return sockets[-1]

    yield opened
    for socket in sockets:
        socket.close()


def expect(socket, kind):
    deadline = socket.clock + 25
    while socket.clock < deadline:
        letter = socket.receive()
        if letter and isinstance(letter.message, kind):
            return letter
    pytest.fail(f"no {kind.__name__} came")


def test_a_batch_reaches_the_client_and_brings_a_new_student(connect, few_records):
    agent, client = connect("board"), connect()
    client.send(p.Letter(p.Submit("j", AdaptJob(names=())), [b"", b""]))
    # A device on which the shipped student has it all backwards, so that a new one must win.
    few_records = [make_record(r.device, r.computation, r.program, [1e-6 / r.latency], Outcome.OK) for r in few_records]
    expect(agent, p.Assign)
    agent.send(p.Letter(p.Started("j", few_records[0].device)))
    assert expect(agent, p.Student).files == [SHIPPED_STUDENTS["cpu"].read_bytes()]

    agent.send(p.Letter(p.Batch("j"), [encode_records(few_records)]))
    agent.send(p.Letter(p.Want("j", 1)))
    assert expect(client, p.Batch).files == [encode_records(few_records)]
    student, (bundle,) = expect(agent, p.Student)
    assert student.answers == 1
    assert Predictor(bundle).info.check.scores != Predictor().info.check.scores


def test_a_second_job_waits_for_the_first(connect):
    agent, first, second = connect("board"), connect(), connect()
    first.send(p.Letter(p.Submit("one", JOB), [b"", b"", b"model"]))
    assert expect(agent, p.Assign).message.job == "one"
    second.send(p.Letter(p.Submit("two", JOB), [b"", b"", b"model"]))
    assert "waiting" in expect(second, p.Report).message.progress.phase
    agent.send(p.Letter(p.Failed("one", 1, "out of memory")))
    assert expect(first, p.Failed).message.message == "out of memory"
    assert expect(agent, p.Assign).message.job == "two"


def test_a_job_ends_when_its_agent_falls_silent(host, connect, monkeypatch):
    monkeypatch.setattr(p, "SILENCE_SECONDS", 3.0)
    connect("board")
    with pytest.raises(Exception, match="the agent fell silent"):
        run_job(host, JOB, [b"model"])


def test_a_job_that_the_host_does_not_know_is_cancelled(connect):
    agent = connect()
    agent.send(p.Letter(p.Hello("board", job="from before a restart")))
    assert expect(agent, p.Cancel).message.job == "from before a restart"


@pytest.mark.parametrize(
    ("names", "wanted", "remedy"),
    [([], None, "tkd-agent serve"), (["a", "b"], None, "--device and one of a, b"), (["a"], "b", "choose from a")],
)
def test_a_job_needs_one_agent(host, connect, names, wanted, remedy):
    for name in names:
        connect(name)
    with pytest.raises(InputError, match=remedy):
        run_job(host, JOB, [b"model"], agent=wanted)


def test_the_host_answers_a_garbled_message_and_carries_on(host, connect):
    with zmq.Context() as context, closing(context.socket(zmq.DEALER)) as socket:
        socket.connect(host)
        socket.send_multipart([b"tkd/1", b"{"])
        assert socket.poll(20_000)
        assert "malformed" in p.decode(socket.recv_multipart()).message.message
    connect("still served")


@pytest.mark.parametrize("address", ["tcp://*:7470", "0.0.0.0:7470", "tcp://127.0.0.1.example:7470"])
def test_the_host_listens_on_this_machine_only(tmp_path, address):
    with pytest.raises(InputError, match="will not listen"):
        Host(address, tmp_path)
