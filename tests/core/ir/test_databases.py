"""MetaSchedule's databases, with no TVM. bench/transfer/metaschedule_samples.py wrote the samples."""

import base64
import copy
import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from samples import gpu_logs
from tkd_core.features import FEATURE_SETS
from tkd_core.features.gpu_tiles import demands, likely_to_launch
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.metaschedule.workloads import describe
from tkd_core.records.logs import by_task, decode_records, encode_records, parse_log, read_logs

SAMPLES = Path(__file__).with_name("databases")
RECORDS, WORKLOADS = "database_tuning_record.json.gz", "database_workload.json.gz"
VALUES = None, -1, 0, 3, 1 << 70, 0.5, "", "b0", "l3", "v9", [], [1], {}


def lines(kind, name=RECORDS):
    return gzip.decompress((SAMPLES / kind / name).read_bytes()).decode().splitlines()


def decisions(line):
    return [decided for _, decided in json.loads(line)[1][0][1] if isinstance(decided, list)]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_record_has_its_tasks_loops_and_its_traces_tiles(kind):
    log = read_logs([SAMPLES / kind])
    assert (len(log.records), log.skipped_lines, {record.device.kind for record in log.records}) == (4, 0, {kind})
    for record, line in zip(log.records, lines(kind)):
        (nest,) = (nest for nest in record.schedule.nests if nest.tiled)
        assert (nest.operation.spatial, nest.operation.reduction) == ((1, 18, 18, 80), (3, 3, 48))
        tiles = [(axis, extent) for axis, factors in enumerate(decisions(line)) for extent in factors if extent > 1]
        assert sorted((axis, extent) for axis, _, extent in nest.tiles) == sorted(tiles)
        if kind == "gpu":
            assert record.schedule.kernels[0].threads == np.prod([factors[2] for factors in decisions(line)[:4]])
    assert decode_records(encode_records(log.records)) == log.records


def test_a_backup_that_has_no_workloads_does_not_take_the_place_of_the_records(tmp_path):
    shutil.copytree(SAMPLES / "cpu", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / RECORDS, tmp_path / "backup.json.gz")
    described = [record.line for record in read_logs([tmp_path]).records if record.computation]
    assert described == [record.line for record in read_logs([SAMPLES / "cpu"]).records]


def test_a_pipeline_of_fetches_counts_against_shared_memory():
    records = read_logs([SAMPLES / "gpu"]).records
    piped = next(r for r in records if "software_pipeline_stage" in r.line)
    plain = parse_steps([step for step in piped.steps if "software_pipeline" not in str(step)], piped.computation)
    ((_, _, once),), ((_, _, copied),) = (demands(schedule, piped.device) for schedule in (plain, piped.schedule))
    assert copied in (3 * once, 4 * once)
    tight = replace(piped.device, shared_bytes=2 * once, block_registers=1 << 30)
    assert likely_to_launch([plain, piped.schedule], tight).tolist() == [True, False]


def test_records_without_their_workloads_are_read_undescribed(tmp_path):
    shutil.copy(SAMPLES / "cpu" / RECORDS, tmp_path)
    assert [(bool(r.latency), r.computation) for r in read_logs([tmp_path]).records] == [(True, None)] * 4


def test_one_workloads_records_from_two_processors_stay_apart():
    ours = json.loads(lines("cpu")[0])
    theirs = json.loads(lines("cpu")[1])
    theirs[1][2]["mcpu"] = "cortex-a57"
    assert len(by_task(parse_log(map(json.dumps, [ours, theirs]), "both").records)) == 2


def test_a_jobs_database_is_not_counted_beside_its_log(tmp_path):
    shutil.copytree(SAMPLES / "cpu", tmp_path / "database")
    (tmp_path / "records.json").touch()
    assert [len(read_logs([folder]).records) for folder in (tmp_path, tmp_path / "database")] == [0, 4]


def damage(rng, value):
    """Puts another value in one place."""
    while True:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not isinstance(value[place], (dict, list)) or not value[place] or rng.random() < 0.1:
            value[place] = copy.copy(rng.choice(VALUES))
            return
        value = value[place]


@given(st.sampled_from(["cpu", "gpu"]), st.integers(0, 1 << 30))
def test_a_damaged_record_is_skipped_or_gives_finite_features(kind, seed):
    rng = random.Random(seed)
    parsed = json.loads(rng.choice(lines(kind)))
    damage(rng, rng.choice([parsed, *parsed[1][0]]))
    log = parse_log([json.dumps(parsed)], "damaged")
    assert len(log.records) + log.skipped_lines == 1
    for record in log.records:
        features = FEATURE_SETS["gpu-tiles" if record.device.kind == "gpu" else "tiles"]
        assert np.isfinite(features.extract([record.schedule], record.device)).all()


@given(st.integers(0, 1 << 30))
def test_a_damaged_workload_is_described_or_left_out(seed):
    graph = json.loads(base64.b64decode(json.loads(lines("cpu", WORKLOADS)[0])[1])[8:])
    for turn in range(3):
        damage(random.Random(seed + turn), graph["nodes"])
    workload = describe("key", json.dumps(graph))
    assert workload is None or all(0 <= place < len(workload.computation) for place in workload.blocks.values())


def test_older_databases_are_read_whole():
    records = read_logs([gpu_logs("metaschedule-a100")]).records
    assert (len(records), sum(bool(record.latency) for record in records)) == (20089, 15450)
    assert all(record.computation for record in records)
    for name in ("ms_all_failed_riscv", "ms_best_only_metal"):
        assert len(read_logs([gpu_logs(f"layouts/{name}.json")]).records) == 5
