"""Logs and stores in which a busy machine's stall made records impossibly fast."""

import json
from dataclasses import replace

import pytest

import tkd_host
from samples import ROOT
from tkd_core.jobs.workspace import Workspace
from tkd_core.records.logs import Outcome, by_task, decode_records, encode_records, make_record, read_logs
from tkd_host.storage.store import Store


def as_released(record, latency, time):
    """A record as the releases that scaled timings with no limit wrote one."""
    line = json.dumps({**json.loads(record.line), "r": [[latency], 0, latency, time]})
    return replace(record, latency=latency, line=line)


@pytest.fixture(params=[4e-8, 9e-12])
def ratcheted(request, records):
    """A kernel of about 5 microseconds. Gives all its records, and the true ones."""
    task = min(by_task(records), key=lambda group: abs(min(record.latency for record in group) - 5e-6))
    before = [as_released(record, record.latency, 100) for record in task[:5]]
    # Slow programs, in the stall's own batch and after it, got times that are possible, and yet beat the true best.
    stalled = [as_released(task[5], 1e-6, 200), as_released(task[6], request.param, 201)]
    dragged = [as_released(task[7], 2e-6, 300)]
    since = [make_record(task[8].device, task[8].computation, task[8].program, [3e-6], Outcome.OK)]
    return before + stalled + dragged + since, before + since


def test_a_log_gives_only_its_true_records(ratcheted, tmp_path, caplog):
    written, true = ratcheted
    (tmp_path / "records.json").write_bytes(encode_records(written))
    assert read_logs([tmp_path]).records == decode_records(encode_records(written)) == true
    with Workspace.for_tuning(tmp_path) as resumed:
        assert resumed.history == true
    assert tkd_host.summarize(tmp_path).valid == len(true)
    assert "skipped 3 lines that are impossibly fast" in caplog.text


def test_a_store_gives_only_its_true_records(ratcheted, few_records, tmp_path):
    written, true = ratcheted
    device, task = true[0].device, true[0].task
    other = next(record for record in few_records if record.task != task)
    store = Store(tmp_path / "db")
    store.add([other, *written])
    assert store.newest(device, 100) == [other, *true]
    assert store.source_schedules(device, [task]) == [other, *true]
    assert store.source_schedules(device, []) == [other, true[-1]]


def test_no_record_of_the_shipped_logs_is_refused(records):
    assert len(records) == 4200
    assert not read_logs([ROOT / "data" / "cpu-tilings.json.gz"]).skipped
