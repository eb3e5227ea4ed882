"""Who gets in, with real CURVE handshakes and the keys that `tkd keys` makes."""

import json
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest
import zmq
from msgspec.structs import replace

from hosting import JOB
from samples import wait_until
from tkd_core.client import Client
from tkd_core.errors import InputError, TkdError
from tkd_core.protocol import connection, frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.keys import new_pair, read_key
from tkd_host.cli import main
from tkd_host.serving import authentication, handlers, keyring, server
from tkd_host.storage import uploads


@pytest.fixture
def keys(site, tmp_path):
    made = {}
    for name, role in (("left", "board"), ("right", "board"), ("ann", "client"), ("bob", "client")):
        assert tkd_keys(site, "create", name, "--role", role, "--out", tmp_path / name) == 0
        made[name] = read_key(tmp_path / name)
    site.start()
    return made


def tkd_keys(site, *arguments):
    return main(["keys", *map(str, arguments), "--state", str(site.state)])


@contextmanager
def bare_socket(address, key=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if key:
            socket.curve_publickey, socket.curve_secretkey = bytes.fromhex(key.public), bytes.fromhex(key.secret)
            socket.curve_serverkey = bytes.fromhex(key.host)
        socket.connect(address)
        yield socket


def reply_to(socket, parts):
    socket.send_multipart(parts)
    assert socket.poll(20_000)
    return frames.decode_reply(socket.recv_multipart()).message


def test_a_key_gets_in_under_its_name_and_only_its_owner_can_read_it(site, keys, tmp_path):
    assert replace(site.connect(keys["left"]).ask(m.Ping(), m.Welcome), id=0) == m.Welcome("left", "board")
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "left", site.state / "keys.json")} == {0o600}
    assert main(["status", "--host", site.address, "--state", str(site.state)]) == 0


def test_an_unknown_key_no_key_and_another_hosts_key_are_refused(site, keys, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 2)
    public, secret = new_pair()
    for key, words in (
        (replace(keys["ann"], public=public, secret=secret), "does not allow the key"),
        (None, "nobody in without a key"),
        (replace(keys["ann"], host=public), "is not the one"),
    ):
        with pytest.raises(InputError, match=words):
            Client(site.address, key)
    Client(site.address, keys["ann"]).close()


def test_a_refusal_that_comes_before_the_first_request_is_still_told(site, keys):
    public, secret = new_pair()
    refused = site.connect(replace(keys["ann"], public=public, secret=secret))
    wait_until(lambda: not refused._socket.getsockopt(zmq.EVENTS) & zmq.POLLOUT, seconds=30)
    refused._socket.setsockopt(zmq.SNDTIMEO, 5000)  # so that a wait with no end fails
    with pytest.raises(InputError, match="does not allow the key"):
        refused.ask(m.Ping(), m.Welcome)


def test_revoking_takes_effect_on_an_open_connection(site, keys):
    left, right = site.board("left", keys["left"]), site.board("right", keys["right"])
    assert tkd_keys(site, "revoke", "left") == 0
    with pytest.raises(InputError, match="revoked"):
        left.hello()
    with pytest.raises(InputError, match="does not allow"):
        site.board("left", keys["left"])
    right.hello()


@pytest.mark.parametrize("content", [None, "{"])
def test_a_host_whose_keys_are_lost_lets_nobody_in(site, keys, content):
    left, path = site.board("left", keys["left"]), site.state / "keys.json"
    path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError):
        left.hello()


def test_a_board_reports_only_as_itself_and_for_its_own_jobs(site, keys, few_records):
    left, right = site.board("left", keys["left"]), site.board("right", keys["right"])
    with Client(site.address, keys["ann"]) as ann:
        job = ann.submit(JOB, [b"model"], device="right", alone=True)
        left.batch(job, few_records[:1])
        left.finish(job, b"a library of its own")
        for request, reply in ((m.Take(board="left", job=job, token="t"), m.Assignment), (m.Records(job), m.Page)):
            with pytest.raises(InputError):
                left.host.ask(request, reply)
        left.name = "right"
        for pose in (left.hello, lambda: left.batch(job, few_records[:2]), lambda: left.finish(job, b"library")):
            with pytest.raises(InputError, match="'left' may not report as 'right'"):
                pose()
        assert (ann.job(job).state, ann.job(job).records, right.hello().job) == ("running", 0, job)


def test_roles_do_not_mix_and_a_client_has_only_its_own_jobs(site, keys):
    with pytest.raises(InputError, match="a client's key may not send `hello`"):
        site.board("ann", keys["ann"])
    left, ann, bob = (site.enter_context(Client(site.address, keys[name])) for name in ("left", "ann", "bob"))
    with pytest.raises(InputError, match="a board's key may not send `submit`"):
        left.submit(JOB, [b"model"])
    job = ann.submit(JOB, [b"model"])
    for attempt in (bob.job, bob.cancel, bob.release):
        with pytest.raises(InputError, match="use the key that submitted it"):
            attempt(job)
    board = site.board("left", keys["left"])
    wait_until(lambda: board.hello().job == job)
    board.finish(job, b"library")
    assert [bool(client.status().jobs[0].outcome.tuned) for client in (ann, bob)] == [True, False]


def renew(site, name, role, path):
    assert (tkd_keys(site, "revoke", name), tkd_keys(site, "create", name, "--role", role, "--out", path)) == (0, 0)
    return read_key(path)


@pytest.mark.parametrize("released", [False, True], ids=["today's jobs", "jobs that know only their owner's name"])
def test_a_revoked_keys_jobs_leave_the_queue_and_are_not_its_namesakes(site, keys, tmp_path, monkeypatch, released):
    monkeypatch.setattr(handlers, "OPEN_JOBS", 2)
    ann, bob = (site.enter_context(Client(site.address, keys[name])) for name in ("ann", "bob"))
    anns, bobs = ann.submit(JOB, [b"model"]), bob.submit(JOB, [b"model"])
    if released:
        site.stop()
        with closing(sqlite3.connect(site.state / "host.sqlite")) as store, store:
            store.execute("UPDATE jobs SET job = json_remove(job, '$.owner_key')")
        site.start()
    namesake = site.enter_context(Client(site.address, renew(site, "ann", "client", tmp_path / "new")))
    with pytest.raises(InputError, match="use the key that submitted it"):
        namesake.job(anns)
    wait_until(lambda: bob.status().jobs[0].state == "cancelled", seconds=30)
    assert [bob.job(job).state for job in (bobs, bob.submit(JOB, [b"model"]))] == ["queued"] * 2


def test_a_boards_namesake_cannot_read_the_jobs_that_it_finished(site, keys, tmp_path):
    left, ann = site.board("left", keys["left"]), site.enter_context(Client(site.address, keys["ann"]))
    left.finish(job := ann.submit(JOB, [b"model"]), b"library")
    with pytest.raises(InputError, match="is not of this key"):
        site.connect(renew(site, "left", "board", tmp_path / "new")).records(job)


def test_keys_that_cannot_be_read_for_a_while_cancel_no_job(site, keys):
    ann, path = site.enter_context(Client(site.address, keys["ann"])), site.state / "keys.json"
    job, content = ann.submit(JOB, [b"model"]), path.read_bytes()
    path.write_text("{")
    time.sleep(0.3)  # the host looks after its jobs every 0.1 s
    path.write_bytes(content)
    assert ann.job(job).state == "queued"


def test_one_keys_uploads_are_bounded_until_the_host_has_deleted_them(site, keys, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_BYTES", 2 * uploads.SMALLEST_CHARGE)
    ann, bob = (site.enter_context(Client(site.address, keys[name])) for name in ("ann", "bob"))
    left, jobs = site.board("left", keys["left"]), [ann.submit(JOB, [model]) for model in (b"a", b"b", b"a")]
    site.start()
    with pytest.raises(TkdError, match="this key's uploads take"):
        ann.submit(JOB, [b"c"])
    bob.submit(JOB, [b"d"])
    for job in jobs:  # a board's results do not count against it
        wait_until(lambda: left.hello().job == job)  # noqa: B023
        left.finish(job, job.encode())

    monkeypatch.setattr(server, "_UPLOAD_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(server, "_SWEEP_SECONDS", 0)
        wait_until(lambda: not (site.state / "chunks" / frames.digest(b"b")).exists(), seconds=30)
    ann.submit(JOB, [b"c"])


def test_a_key_that_was_made_elsewhere_gets_in_once_it_is_allowed(site, keys, tmp_path, capsys):
    assert (
        tkd_keys(site, "create", "far", "--role", "board", "--out", tmp_path / "far", "--host-key", keys["ann"].host)
        == 0
    )
    advice, key = capsys.readouterr().out.partition("run: tkd keys ")[2].split(), read_key(tmp_path / "far")
    with pytest.raises(InputError, match="does not allow"):
        site.board("far", key)
    assert tkd_keys(site, *advice) == 0
    site.board("far", key)
    assert tkd_keys(site, "list") == 0
    listed = capsys.readouterr().out
    assert key.public in listed
    assert keyring.read_keyring(site.state).secret not in listed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("create left --role board --out new", "has a key already"),
        ("create new --role board --out left", "may be a key that is in use"),
        ("create ../new --role board --out new", "cannot name a key"),
        ("allow new 1234 --role board", "64 hexadecimal digits"),
        ("revoke nobody", "no key is named"),
    ],
)
def test_a_bad_keys_command_changes_nothing(site, keys, tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    before = (site.state / "keys.json").read_bytes()
    assert tkd_keys(site, *arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert ((site.state / "keys.json").read_bytes(), (tmp_path / "new").exists()) == (before, False)


def test_a_damaged_or_newer_key_file_is_named(keys, tmp_path):
    fields = json.loads((tmp_path / "left").read_text())
    for change, words in (
        ({"secret": keys["ann"].secret}, "do not match"),
        ({"version": 9}, "version 9"),
        ({"host": ""}, "copy it"),
    ):
        (tmp_path / "bad").write_text(json.dumps({**fields, **change}))
        with pytest.raises(TkdError, match=words):
            read_key(tmp_path / "bad")


def test_garbled_and_oversized_messages_are_refused_and_the_host_carries_on(site, keys):
    with bare_socket(site.address, keys["left"]) as socket:
        assert reply_to(socket, [b"tkd/2", b"{"]).code == reply_to(socket, [b""]).code == "malformed"
        error = reply_to(socket, frames.encode(m.Put("0" * 64, id=5), bytes(frames.FRAME_BYTES + 1)))
        assert (error.code, error.id) == ("too_large", 5)
        assert (
            reply_to(socket, frames.encode(m.Batch(board="left", job="j", token="t"), b"\xff no log")).code == "invalid"
        )
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.send_multipart([b"tkd/2", bytes(authentication.LARGEST_FRAME + 1)])
            assert monitor.poll(20_000)
    site.board("left", keys["left"])


def test_a_flood_is_told_to_wait_and_costs_others_nothing(site, keys, monkeypatch):
    monkeypatch.setattr(authentication, "BURST", 5)
    monkeypatch.setattr(authentication, "RATE", 0.001)
    replies = []
    for _ in range(2):  # a new connection gets no new allowance
        with bare_socket(site.address, keys["ann"]) as socket:
            replies += [reply_to(socket, frames.encode(m.Ping())) for _ in range(4)]
    assert [getattr(reply, "code", "in") for reply in replies] == ["in"] * 5 + ["busy"] * 3
    site.board("left", keys["left"])
