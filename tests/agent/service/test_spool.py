import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples import ROOT
from tkd_agent.service.spool import Entry, Spool, read_entry
from tkd_core.errors import TkdError
from tkd_core.protocol import messages as m
from tkd_core.records.logs import decode_records

RELEASED = ROOT / "tests/released/spool-1"


def entry(number):
    return Entry(m.Batch(board="b", job="j", token=f"t{number}"), b"line\n%d" % number)


def drain(spool):
    found = []
    while spool.first():
        found.append(spool.first())
        spool.remove()
    return found


def test_entries_outlast_their_process_in_order_until_they_are_removed(tmp_path):
    spool = Spool(tmp_path)
    for number in range(12):
        spool.put(entry(number))
    spool.remove()
    (tmp_path / ".000000000013.spooled.99").write_text("half")
    spool = Spool(tmp_path)
    spool.put(entry(12))
    assert drain(spool) == list(map(entry, range(1, 13)))
    assert not list(tmp_path.iterdir())


def test_a_damaged_entry_is_kept_aside_and_holds_up_no_other(tmp_path):
    for number in range(2):  # the second must not take the first one's name
        spool = Spool(tmp_path)
        spool.put(entry(0))
        (path,) = tmp_path.glob("*.spooled")
        path.write_bytes(path.read_bytes()[:-1])
        spool.put(entry(1))
        assert drain(spool) == [entry(1)]
        assert len(list((tmp_path / "refused").iterdir())) == number + 1


def test_what_cannot_be_written_is_an_error_and_is_still_sent(tmp_path):
    spool = Spool(tmp_path / "spool")
    (tmp_path / "spool").rmdir()
    with pytest.raises(TkdError, match="cannot write"):
        spool.put(entry(0))
    assert drain(spool) == [entry(0)]


def test_a_released_spool_opens_whole(tmp_path):
    entries = drain(Spool(shutil.copytree(RELEASED, tmp_path / "spool")))
    assert [type(each.message) for each in entries] == [m.Started, m.Pool, m.Batch, m.Note, m.Want, m.Finish]
    assert [record.throttled for record in decode_records(entries[2].content)] == [False, True]
    assert (entries[2].message.conditions.celsius, entries[5].content) == (41.0, b"library")


@given(st.sampled_from(sorted(RELEASED.iterdir())), st.integers(0, 600), st.integers(0, 8), st.binary(max_size=8))
def test_damage_never_changes_an_entrys_content_unnoticed(tmp_path_factory, source, place, cut, noise):
    whole, path = source.read_bytes(), tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(whole[:place] + noise + whole[place + cut :])
    try:
        found = read_entry(path)
    except TkdError:
        return
    assert found.content == read_entry(source).content
