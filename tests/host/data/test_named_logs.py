"""What the commands make of the logs that a user names."""

import json

import pytest

import tkd_host
from tkd_agent.jobs.testbeds.replay import Replay
from tkd_core.records.logs import by_task, encode_records
from tkd_host import cli
from tkd_host.data.cache import featurize_logs
from tkd_host.data.examples import cached_examples
from tkd_host.data.logs import find_logs, stream_records
from tkd_host.learning.distiller import SHIPPED_TEACHERS
from tkd_host.learning.storage import read_model


@pytest.fixture
def two_runs(tmp_path, few_records):
    """Stock Ansor's logs of one task on one board. Their owner gave the second run other `hardware_params`."""
    task = by_task(few_records)[0]
    (tmp_path / "logs").mkdir()
    for name, cores, records in (("a", 4, task[:12]), ("b", 6, task[12:])):
        lines = [json.loads(record.line) for record in records]
        for line in lines:
            line["i"][0][2][0] = cores
        (tmp_path / "logs" / name).write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "logs"


@pytest.mark.parametrize(
    ("paths", "devices"), [(["{}"], 1), (["board={}/a", "board={}/b"], 1), (["{}/a", "{}/b"], 2)], ids=str
)
def test_one_path_or_one_name_is_one_device(two_runs, tmp_path, paths, devices):
    paths = [path.format(two_runs) for path in paths]
    assert len(Replay(list(stream_records(paths, one_source=True))).pools()) == 1
    assert tkd_host.evaluate(SHIPPED_TEACHERS["cpu"], paths).tasks == devices

    info = read_model(SHIPPED_TEACHERS["cpu"]).info
    examples = cached_examples(featurize_logs(find_logs(paths), info, tmp_path / "cache"), info)
    assert [task.group.device.cores for task in examples] == [4, 6][:devices]


def test_logs_that_describe_their_own_devices_stay_apart_in_one_folder(two_runs, few_records):
    (two_runs / "own").write_bytes(encode_records(few_records))
    assert {record.device.name for record in stream_records(two_runs)} == {str(two_runs), few_records[0].device.name}


def test_records_says_how_many_programs_were_never_measured(tmp_path, few_records, capsys):
    results = [[[0.1], 0, 1, 0], [[1e10], 4, 1, 0], [[0], 0, 0, 0], [[0], 0, 0, 0]]
    lines = [json.dumps({**json.loads(record.line), "r": result}) for record, result in zip(few_records, results)]
    (tmp_path / "log").write_text("\n".join(lines))
    assert cli.main(["records", str(tmp_path / "log"), "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert (counts["valid"], counts["failed"], counts["unmeasured"]) == (1, 3, 2)
