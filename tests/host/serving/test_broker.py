import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.keys import KEYS_VERSION, Key, new_pair
from tkd_host.serving import keyring
from tkd_host.serving.broker import LEASE_SECONDS, SESSION_SECONDS, Broker

SOURCE, CALL, ANSWER = "0" * 64, [frames.digest(b"call")], [frames.digest(b"answer")]
NEEDS = m.Needs(SOURCE, "aarch64")


def offer(name, slots=1, leases=(), **facts):
    facts = {"source": SOURCE, "machines": ["aarch64"], "tvm": "0.19", **facts}
    return m.Offer(builder=name, run="r", slots=slots, leases=dict.fromkeys(leases, "a step"), **facts)


def build(token, board="pi"):
    return m.Build(board=board, session=board, needs=NEEDS, token=token, call=CALL)


def collect(board="pi", **fields):
    return m.Collect(board=board, session=board, **{"needs": NEEDS, **fields})


def fetch(name, slot=0):
    return m.Fetch(builder=name, run="r", slot=slot)


def deliver(name, lease):
    return m.Deliver(builder=name, run="r", lease=lease, answer=ANSWER)


class Timed(Broker):
    def __init__(self):
        self.now = 0.0
        super().__init__(lambda: self.now)

    def wait(self, seconds):
        self.now += seconds
        self.look_round()


def test_a_request_that_comes_twice_does_no_more_than_once():
    broker = Timed()
    broker.hear(offer("a", 2))
    for _ in range(2):
        broker.queue(build("one"))
    lease = broker.lease(fetch("a"))
    assert (broker.lease(fetch("a")), broker.lease(fetch("a", 1))) == (lease, m.Lease())
    assert broker.hear(offer("a", 2, [lease.lease, "stale"])).leases == [lease.lease]
    assert [broker.deliver(deliver(name, lease.lease)) for name in "baa"] == [False, True, False]
    assert (
        broker.collect(collect()).builds == broker.collect(collect()).builds == [m.BuildStatus("one", "a step", ANSWER)]
    )
    assert broker.collect(collect(done=["one"])).builds == []


def test_a_silent_builders_work_goes_to_another_until_it_has_silenced_three():
    broker = Timed()
    broker.queue(build("one"))
    for name in "abc":
        assert broker.collect(collect()).builds[0].failure is None
        broker.hear(offer(name))
        assert broker.lease(fetch(name)).call == CALL
        broker.wait(LEASE_SECONDS + 1)
    assert "3 builders fell silent" in broker.collect(collect()).builds[0].failure
    broker.wait(SESSION_SECONDS + 1)
    assert broker.collect(collect()).builds == []


def test_boards_take_turns():
    broker = Timed()
    broker.hear(offer("a", 4))
    for board, token in (("pi", "1"), ("pi", "2"), ("pi", "3"), ("nano", "1"), ("nano", "2")):
        broker.queue(build(token, board))
    order = [broker.wait(1) or broker.lease(fetch("a", slot)).session for slot in range(4)]
    assert order == ["pi", "nano", "pi", "nano"]


@pytest.mark.parametrize(
    ("facts", "words"),
    [({"source": "1" * 64}, "another version"), ({"machines": ["x86_64"]}, "aarch64"), ({"tvm": "0.27"}, "TVM 0.19")],
)
def test_a_builder_that_does_not_suit_gets_nothing_and_the_board_hears_why(facts, words):
    broker, needs = Timed(), m.Needs(SOURCE, "aarch64", "0.19")
    broker.hear(offer("a", **facts))
    broker.queue(m.Build(board="pi", session="pi", needs=needs, token="one", call=CALL))
    news = broker.collect(collect(needs=needs))
    assert (broker.lease(fetch("a")), news.slots, words in news.lack) == (m.Lease(), 0, True)


@given(st.lists(st.tuples(st.sampled_from(["queue", "fetch", "deliver", "leave", "wait"]), st.integers(0, 3))))
def test_no_build_is_lost_whatever_the_builders_do(moves):
    broker, queued, leases = Timed(), set(), {}
    for move, number in moves:
        name = f"builder-{number}"
        if move == "queue":
            broker.queue(build(str(number)))
            queued.add(str(number))
        elif move == "fetch":
            broker.hear(offer(name))
            leases[name] = broker.lease(fetch(name)).lease
        elif move == "deliver" and leases.get(name):
            broker.deliver(deliver(name, leases[name]))
        elif move == "leave":
            broker.hear(offer(name, 0))
        broker.collect(collect())
        broker.wait(4 * (move == "wait"))
    broker.wait(LEASE_SECONDS + 1)
    broker.hear(offer("last"))
    while lease := broker.lease(fetch("last")).lease:
        broker.deliver(deliver("last", lease))
    assert {each.token for each in broker.collect(collect()).builds if each.answer or each.failure} == queued


def test_on_the_wire_each_role_keeps_to_its_requests_and_a_fetch_waits_for_work(site):
    keys = {}
    with keyring.editing(site.state) as ring:
        for name, role in (("pi", "board"), ("desk", "builder")):
            public, secret = new_pair()
            ring.allow(name, role, public)
            keys[name] = Key(KEYS_VERSION, name, public, secret, ring.public)
    board, builder = (site.start().connect(keys["pi"]), site.connect(keys["desk"]))
    for connection, request in ((board, offer("pi")), (builder, build("one", "desk")), (builder, offer("other"))):
        with pytest.raises(Refused) as refusal:
            connection.ask(request, m.Ok)
        assert refusal.value.code == "forbidden"

    builder.ask(offer("desk"), m.Wanted)
    began = time.monotonic()
    assert (builder.ask(fetch("desk"), m.Lease).lease, time.monotonic() - began > 0.5) == (None, True)
    board.ask_with_files(build("one"), m.Ok, frames.split(b"call")[1])
    lease = builder.ask(fetch("desk"), m.Lease)
    assert builder.download(lease.call) == b"call"
    builder.ask_with_files(deliver("desk", lease.lease), m.Ok, frames.split(b"answer")[1])
    assert board.download(board.ask(collect(), m.Builds).builds[0].answer) == b"answer"
