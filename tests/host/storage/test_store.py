import dataclasses
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from samples import RELEASED
from tkd_core.errors import InputError
from tkd_core.records.logs import Outcome, by_task, make_record
from tkd_host.storage.store import Store

FIRST_RELEASE = """
CREATE TABLE devices (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE);
CREATE TABLE tasks (key TEXT PRIMARY KEY, computation TEXT NOT NULL);
CREATE TABLE records (
    id INTEGER PRIMARY KEY, device INTEGER NOT NULL REFERENCES devices, task TEXT NOT NULL, line TEXT NOT NULL,
    digest BLOB NOT NULL, UNIQUE (device, digest)
);
PRAGMA user_version = 1;
"""
SECOND_RELEASE = """
ALTER TABLE records ADD COLUMN latency REAL;
CREATE INDEX fastest ON records (device, task, latency);
CREATE TABLE budgets (
    device INTEGER NOT NULL REFERENCES devices, task TEXT NOT NULL, seconds REAL NOT NULL, trials REAL NOT NULL,
    PRIMARY KEY (device, task)
);
PRAGMA user_version = 2;
"""


def test_records_are_kept_once_for_each_device(tmp_path, few_records):
    device = few_records[0].device
    other = dataclasses.replace(few_records[0], device=replace(device, name="'; DROP TABLE records; --"))
    Store(tmp_path / "db").add(few_records[:30])
    store = Store(tmp_path / "db")
    store.add([*few_records, other])
    assert store.newest(device, 1000) == few_records
    assert store.newest(device, 3) == few_records[-3:]
    assert store.newest(other.device, 1000) == [other]


def test_a_device_that_an_earlier_release_described_keeps_its_records(tmp_path, few_records):
    Store(tmp_path / "db").add(few_records[:30])
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute(
            "UPDATE devices SET description = json_remove(description, '$.multiprocessors', '$.resident_threads', "
            "'$.resident_shared_bytes', '$.resident_registers', '$.block_registers')"
        )
    store = Store(tmp_path / "db")
    store.add(few_records)
    assert store.newest(few_records[0].device, 1000) == few_records


def test_a_store_of_the_first_release_opens_whole_and_gives_a_warm_start(tmp_path, few_records):
    device = few_records[0].device
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.executescript(FIRST_RELEASE)
        database.execute("INSERT INTO devices VALUES (1, ?)", [msgspec.json.encode(device).decode()])
        for number, record in enumerate(few_records):
            described = msgspec.json.encode(record.computation).decode()
            database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", [record.task, described])
            database.execute("INSERT INTO records VALUES (?1, 1, ?2, ?3, ?1)", [number, record.task, record.line])
    store, (own, *others) = Store(tmp_path / "db"), by_task(few_records)
    store.add(few_records[:5])  # as a resumed job does
    assert store.newest(device, 1000) == few_records
    fastest = [min(group, key=lambda record: record.latency) for group in others]
    assert store.source_schedules(device, [own[0].task, "unknown"]) == fastest + own
    assert store.source_schedules(replace(device, cores=99), [own[0].task]) == []


def test_a_store_of_the_second_release_keeps_its_records_and_its_board_takes_it_over(tmp_path, few_records):
    device = few_records[0].device
    described = {name: value for name, value in msgspec.to_builtins(device).items() if name != "platform"}
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.executescript(FIRST_RELEASE + SECOND_RELEASE)
        database.execute("INSERT INTO devices VALUES (1, ?)", [msgspec.json.encode(described).decode()])
        database.execute("INSERT INTO budgets VALUES (1, 'tuned', 60, 20)")
        for number, r in enumerate(few_records):
            database.execute("INSERT INTO records VALUES (?1, 1, ?2, ?3, ?1, ?4)", [number, r.task, r.line, r.latency])
    store, first, second = Store(tmp_path / "db"), replace(device, platform="MAXN"), replace(device, platform="MAXQ")
    assert not store.settled(first, ["tuned"], 60, None)  # nothing says which techniques its job had
    new = make_record(first, None, few_records[0].program, [1.0], Outcome.OK)
    store.add([new, dataclasses.replace(new, device=second)])
    assert [record.line for record in store.newest(first, 1000)] == [record.line for record in (*few_records, new)]
    assert [(each.device, each.records) for each in store.devices()] == [(first, len(few_records) + 1), (second, 1)]


def test_a_released_store_forgets_only_the_budget_of_its_job_without_graph(tmp_path):
    store = Store(shutil.copy(RELEASED / "host" / "host.sqlite", tmp_path))
    ((device, records),) = [(each.device, each.records) for each in store.devices()]
    whole, without_graph = ({record.task for record in store.of_job(number, 0)} for number in (1, 2))
    assert (len(store.newest(device, 1000)), len(without_graph)) == (records, 1)
    assert store.settled(device, [*whole, *without_graph], None, 1) == sorted(whole)


def test_a_throttled_record_is_kept_and_is_neither_a_source_nor_learned_from(tmp_path, few_records):
    group = by_task(few_records)[0]
    fastest, second, *_ = sorted(group, key=lambda record: record.latency)
    store = Store(tmp_path / "db")
    store.add([record.as_throttled() if record is fastest else record for record in group])
    stored = store.newest(fastest.device, 1000)
    assert len(stored) == len(group)
    assert store.source_schedules(fastest.device, []) == [second]
    assert by_task(stored) == [[record for record in group if record is not fastest]]


@pytest.mark.parametrize(
    ("seconds", "trials", "settled"), [(270, None, True), (1200, None, False), (None, 40, True), (None, 1 << 70, False)]
)
def test_a_task_is_settled_unless_the_budget_is_larger(tmp_path, few_records, seconds, trials, settled):
    store, device = Store(tmp_path / "db"), few_records[0].device
    store.add(few_records)
    store.note_budget(device, ["tuned", "other"], 262, 40)
    store.note_budget(device, ["tuned"], 20, 3)
    assert store.settled(device, ["tuned", "new"], seconds, trials) == ["tuned"] * settled
    assert not store.settled(device, ["tuned"], seconds, trials)  # all of the budget for one task is more


def test_a_newer_schema_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="version 99"):
        Store(tmp_path / "db")


def test_another_file_is_refused(tmp_path):
    (tmp_path / "db").write_text("not a database, but long enough to have a header of one" * 9)
    with pytest.raises(InputError, match="cannot open"):
        Store(tmp_path / "db")
