"""A board's session, against a real host and a builder that the test plays."""

import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Union, get_args

import msgspec
import pytest

from samples import wait_until
from tkd_agent.engines.installed import tvm_version
from tkd_agent.graph.artifacts import source_digest
from tkd_agent.remote.session import Away, Session, TooOld
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection

BUILDER = {"builder": "desk", "run": "r"}


def offer(host):
    facts = {"source": source_digest(), "machines": [platform.machine()], "tvm": tvm_version() or "0.19"}
    host.ask(m.Offer(**BUILDER, **facts, slots=1), m.Wanted)


def lease(host):
    leases = []
    wait_until(lambda: offer(host) or leases.append(host.ask(m.Fetch(**BUILDER, slot=0), m.Lease)) or leases[-1].lease)
    return leases[-1]


@pytest.fixture
def session(site):
    return Session(partial(Connection, site.start().address, None), "pi", threading.Event())


def test_a_call_that_a_restart_of_the_host_lost_can_be_made_again(site, session):
    builder = site.connect(persist=True)
    assert (session.look(), "has no builder" in session.lack) == (False, True)
    offer(builder)

    def ask_until_answered():
        while True:
            with suppress(Away):
                return session.ask(b"call", {}, print)
            session.pause("")

    with ThreadPoolExecutor() as pool, session:
        wait_until(lambda: session.slots)
        lost = pool.submit(session.ask, b"call", {}, print)
        lease(builder)
        site.start()
        assert isinstance(lost.exception(60), Away)

        again, (file, chunks) = pool.submit(ask_until_answered), frames.split(b"answer")
        builder.ask_with_files(m.Deliver(**BUILDER, lease=lease(builder).lease, answer=file), m.Ok, chunks)
        assert again.result(60).answer == file


def test_a_host_that_predates_builders_is_told_apart_from_one_that_has_none(session, monkeypatch):
    released = tuple(kind for kind in get_args(m.Request) if kind not in get_args(m.Building))
    monkeypatch.setattr(frames, "_requests", msgspec.json.Decoder(Union[released]))
    with pytest.raises(TooOld):
        session.look()
