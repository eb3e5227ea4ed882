import dataclasses
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from tkd_core.errors import InputError
from tkd_host.store import Store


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


def test_a_newer_schema_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="version 99"):
        Store(tmp_path / "db")


def test_another_file_is_refused(tmp_path):
    (tmp_path / "db").write_text("not a database, but long enough to have a header of one" * 9)
    with pytest.raises(InputError, match="cannot open"):
        Store(tmp_path / "db")
