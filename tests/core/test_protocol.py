import re
from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples import ROOT
from tkd_core.hardware.board import Board, Conditions
from tkd_core.hardware.device import Device
from tkd_core.jobs.specs import AdaptResult, Progress, TuneJob, TuneResult
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Letter, Refused

RESULT = TuneResult(1.0, 2.0, 3.0, "CPU", 0.0, 4, 5.0, 6, 6, "ansor", "llvm", 2, 3, {"x": ("float32", (1, 2))})
JOB, DEVICE = TuneJob(names=("a",), shapes={"x": (1, 2)}, trials=3), Device("a57", "cpu", "llvm")
BOARD, HEAT, FILE = Board(model="TX2", cores=4), Conditions(41.0, {"gpu": 9}), [frames.digest(b"chunk")]
OF_JOB = {"board": "b", "job": "j"}
OF_SESSION, FROM_BUILDER = {"board": "b", "session": "s", "needs": m.Needs(FILE[0], "x")}, {"builder": "d", "run": "r"}
REQUESTS = [
    Letter(m.Ping(id=7)),
    Letter(m.Have(FILE)),
    Letter(m.Put(FILE[0]), b"chunk"),
    Letter(m.Get(FILE[0])),
    Letter(m.Records("j", 5)),
    Letter(m.Submit("j", JOB, [FILE], device="b")),
    *(Letter(kind("j")) for kind in (m.Follow, m.Cancel, m.Release)),
    Letter(m.Status()),
    Letter(m.Hello(board="b", agent="a", description=BOARD, conditions=HEAT, work=m.Work("j", 1.5, Progress("x")))),
    Letter(m.Take(**OF_JOB, token="t")),
    Letter(m.Borrow(**OF_JOB, device=DEVICE, tasks=["task"])),
    Letter(m.Started(**OF_JOB, device=DEVICE)),
    Letter(m.Batch(**OF_JOB, token="t", conditions=HEAT), b"log"),
    Letter(m.Note(**OF_JOB, token="t", text="why")),
    Letter(m.Pool(**OF_JOB, file=FILE)),
    Letter(m.Want(**OF_JOB, token="t")),
    Letter(m.Finish(**OF_JOB, outcome=m.JobResult(RESULT), file=FILE)),
    Letter(m.Build(**OF_SESSION, token="t", call=FILE)),
    Letter(m.Collect(**OF_SESSION, done=["t"], slots=2)),
    Letter(m.Offer(**FROM_BUILDER, source=FILE[0], machines=["aarch64"], tvm="0.19", slots=2, leases={"l": "a step"})),
    Letter(m.Fetch(**FROM_BUILDER, slot=1)),
    Letter(m.Deliver(**FROM_BUILDER, lease="l", answer=FILE, files=[FILE])),
]
STATUS = m.JobStatus("j", None, JOB, "done", [], 1.0, 2, None, [], m.JobResult(adapted=AdaptResult(1, 2, 3, 4)), FILE)
REPLIES = [
    Letter(m.Ok()),
    Letter(m.Error("busy", "why")),
    Letter(m.Welcome("b", "board")),
    Letter(m.Missing(FILE)),
    Letter(m.Chunk(), b"\0chunk"),
    Letter(m.Page(3), b""),
    Letter(STATUS),
    Letter(
        m.HostStatus([m.BoardStatus("b", "k", True, BOARD, HEAT, "j", 0)], [STATUS], [m.DeviceStatus(DEVICE, 1, 0)])
    ),
    Letter(m.Orders("j", ["b"], student=m.Student(FILE))),
    Letter(m.Assignment(JOB, [FILE], [], 0.0)),
    Letter(m.SourceSchedules(FILE, ["task"])),
    Letter(m.Stored(0)),
    Letter(m.Builds([m.BuildStatus("t", "a step", FILE)], 2, "0.19")),
    Letter(m.Wanted(["l"])),
    Letter(m.Lease("l", "s", FILE)),
]


@pytest.mark.parametrize(
    ("letters", "kinds", "decode"),
    [(REQUESTS, m.Request, frames.decode_request), (REPLIES, m.Reply, frames.decode_reply)],
)
def test_every_message_survives_its_frames(letters, kinds, decode):
    assert {type(letter.message) for letter in letters} == set(get_args(kinds))
    for letter in letters:
        assert decode(frames.encode(*letter)) == letter


def test_the_protocol_page_names_every_message_field_and_code():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "protocol.md").read_text()))
    parts = m.Work, m.Student, m.JobResult, m.Failure, m.BoardStatus, m.DeviceStatus, Board, Conditions, TuneJob, Device
    parts += m.Needs, m.BuildStatus, m.BuilderStatus
    messages = [type(letter.message) for letter in REQUESTS + REPLIES]
    fields = {field for kind in (*messages, *parts) for field in kind.__struct_fields__}
    assert not {*fields, *(kind.__struct_config__.tag for kind in messages), *get_args(m.Code)} - named


@pytest.mark.parametrize(
    ("parts", "code", "cause"),
    [
        ([b"tkd/1", b"{}"], "malformed", "version 1"),
        ([b"GET /"], "malformed", "does not speak"),
        ([b"tkd/2", b'{"type": "batch", "board": "b", "job": "j", "token": "t"}'], "malformed", "2 frames, not 3"),
        ([b"tkd/2", b'{"type": "dance"}'], "malformed", "dance"),
        ([b"tkd/2", b'{"type": "get", "sha256": "../keys.json"}'], "malformed", "sha256"),
        ([b"tkd/2", b'{"type": "ping", "x": ' + b"[" * 200_000], "malformed", "malformed"),
        ([b"tkd/2", b" " * (frames.FRAME_BYTES + 1)], "too_large", "chunks"),
        (
            [b"tkd/2", b'{"type":"submit","job":"j","models":[],"spec":{"kind":"adapt","names":[],"ratio":7}}'],
            "invalid",
            "ratio",
        ),
    ],
    ids=range(8),
)
def test_a_bad_request_is_refused_by_name(parts, code, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        frames.decode_request(parts)
    assert refusal.value.code == code


def test_a_field_from_a_later_release_is_ignored():
    assert frames.decode_request([b"tkd/2", b'{"type": "ping", "id": 3, "new": 1}']).message == m.Ping(id=3)


@given(st.sampled_from(REQUESTS), st.integers(0, 400), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_request_is_refused_or_is_a_request(letter, place, cut, noise):
    version, text, *data = frames.encode(*letter)
    place %= len(text)
    damaged = [version, text[:place] + noise + text[place + cut :], *data]
    assert frames.request_id(damaged) >= 0
    with suppress(Refused):
        decoded = frames.decode_request(damaged)
        assert frames.decode_request(frames.encode(*decoded)) == decoded


@given(st.lists(st.binary(max_size=12), max_size=4))
def test_noise_is_refused(parts):
    with pytest.raises(Refused):
        frames.decode_request(parts)


@pytest.mark.parametrize("size", [0, 1, frames.FRAME_BYTES, 2 * frames.FRAME_BYTES + 1])
def test_a_file_is_its_chunks(size):
    file, chunks = frames.split(b"x" * size)
    assert b"".join(chunks[name] for name in file) == b"x" * size
    assert all(frames.digest(chunk) == name and len(chunk) <= frames.FRAME_BYTES for name, chunk in chunks.items())
