from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core import protocol as p
from tkd_core.device import Device
from tkd_core.errors import InputError
from tkd_core.jobs import AdaptJob, AdaptResult, Progress, TuneJob, TuneResult

RESULT = TuneResult(1.0, 2.0, 3.0, "CPU", 0.0, 4, 5.0, 6, 6, "ansor", "llvm", 2, 3, {"x": ("float32", (1, 2))})
LETTERS = [
    p.Letter(p.Hello("board")),
    p.Letter(p.Ping()),
    p.Letter(p.Submit("j", TuneJob(names=("a",), shapes={"x": (1, 2)}, trials=3)), [b"", b"", b"\x00model"]),
    p.Letter(p.Assign("j", AdaptJob(names=(), ratio=0.5)), [b""]),
    p.Letter(p.Cancel("j")),
    p.Letter(p.Started("j", Device("a57", "cpu", "llvm"))),
    p.Letter(p.Report("j", Progress("tuning", 8, 1.5, 2.5))),
    p.Letter(p.Pool("j"), [b"log"]),
    p.Letter(p.Borrow("j", ["task"])),
    p.Letter(p.Lend("j", ["task"]), [b"log"]),
    p.Letter(p.Batch("j"), [b"log"]),
    p.Letter(p.Want("j", 1)),
    p.Letter(p.Student("j", 1), [b"bundle"]),
    p.Letter(p.Tuned("j", RESULT), [b"library"]),
    p.Letter(p.Adapted("j", AdaptResult(1, 2, 3, 4)), [b"bundle"]),
    p.Letter(p.Failed(None, 2, "why")),
]


def test_every_message_survives_its_frames():
    assert {type(letter.message) for letter in LETTERS} == set(get_args(p.Message))
    for letter in LETTERS:
        assert p.decode(p.encode(letter)) == (letter.message, list(letter.files))


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"tkd/2", b"{}"], "version 2"),
        ([b"GET /"], "does not speak"),
        ([b"tkd/1", b'{"type": "batch", "job": "j"}'], "0 files, not 1"),
        ([b"tkd/1", b'{"type": "dance"}'], "malformed"),
        ([b"tkd/1", b'{"type": "assign", "job": "j", "spec": {"kind": "adapt", "names": [], "ratio": 7}}'], "ratio"),
    ],
)
def test_a_bad_message_is_refused_by_name(frames, cause):
    with pytest.raises(InputError, match=cause):
        p.decode(frames)


@given(st.sampled_from(LETTERS), st.integers(0, 400), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_message_is_refused_or_is_a_message(letter, place, cut, noise):
    version, header, *files = p.encode(letter)
    place %= len(header)
    with suppress(InputError):
        decoded = p.decode([version, header[:place] + noise + header[place + cut :], *files])
        assert p.decode(p.encode(decoded)) == decoded


@given(st.lists(st.binary(max_size=12), max_size=4))
def test_noise_is_refused(frames):
    with pytest.raises(InputError):
        p.decode(frames)
