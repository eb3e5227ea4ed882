import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fake_pool import DEVICE, extraction_of, product_task
from tkd_agent.compile.reuse import Earlier
from tkd_agent.engines.protocol import Algorithm, Decision
from tkd_core.errors import InputError
from tkd_core.jobs.decisions import SavedDecision
from tkd_core.records.logs import Outcome, encode_records, make_record
from tkd_core.records.program import Program

TASKS = [product_task(key, 8, 8, 8) for key in ("direct", "winograd", "other")]
RIVALS = [Algorithm("direct", {"direct": 1}, {}), Algorithm("winograd-2", {"winograd": 1}, {})]
NETWORK = extraction_of(TASKS, {"layer": RIVALS, "other": [Algorithm("direct", {"other": 1}, {})]})
ONE_THREAD = replace(DEVICE, cores=1, target=f"{DEVICE.target} -num-cores=1")


def program(task, unroll=16, device=DEVICE):
    return Program.of([task, device.target], [["PR", 2, 0, f"auto_unroll_max_step${unroll}"]])


def record(task, unroll=16, device=DEVICE, outcome=Outcome.OK):
    return make_record(device, TASKS[0].computation, program(task, unroll, device), [1e-3], outcome)


SAVED = SavedDecision(1, DEVICE, {"layer": "winograd-2", "other": "direct"}, {"winograd": program("winograd")}, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_decision_settles_the_layers_whose_tasks_it_has_under_any_file_name(tmp_path, encoding):
    (tmp_path / "kept.json").write_text(json.dumps(msgspec.to_builtins(SAVED), indent=8), encoding)
    decision, rest = Earlier([tmp_path / "kept.json"]).decided(NETWORK, DEVICE)
    assert decision == Decision({"layer": "winograd-2"}, SAVED.programs, chains=False)
    assert (list(rest.groups), [task.key for task in rest.tasks]) == (["other"], ["other"])
    assert Earlier([tmp_path / "kept.json"]).decided(NETWORK, ONE_THREAD)[0] == Decision({}, {})


def test_each_record_is_used_or_ignored_for_one_cause(tmp_path):
    abroad = replace(DEVICE, target="llvm -mcpu=abroad")
    records = [record("winograd"), record("winograd", 64), record("direct", outcome=Outcome.RUN_FAILED), record("gone")]
    records += [record("other", device=ONE_THREAD), record("other", device=abroad)]
    (tmp_path / "records.json").write_bytes(encode_records(records) + b"torn\n")
    (tmp_path / "decision.json").write_bytes(msgspec.json.encode(SAVED))
    earlier = Earlier([tmp_path])
    used, ignored = earlier.usage(NETWORK, DEVICE, earlier.decided(NETWORK, DEVICE)[0])
    assert (used, set(ignored.values()), len(ignored)) == (1, {1}, 6)
    for words in ("lost", "failed", "this model lacks", "--threads 1, and not 2", "-mcpu=abroad", "not tuning records"):
        assert any(words in cause for cause in ignored), words
    assert (earlier.device_like(ONE_THREAD, None), earlier.device_like(DEVICE, 1)) == (DEVICE, ONE_THREAD)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot read"), (b"", "holds no records"), (b'{"version": 2, "algorithms": {}}', "upgrade TKD")],
)
def test_a_path_with_nothing_to_use_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=words):
        Earlier([tmp_path / "file"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 600), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_decision_is_refused_or_is_a_decision(tmp_path, place, cut, noise):
    text = msgspec.json.encode(SAVED)
    (tmp_path / "decision.json").write_bytes(text[:place] + noise + text[place + cut :])
    with suppress(InputError):
        decision, rest = Earlier([tmp_path]).decided(NETWORK, DEVICE)
        assert sorted([*decision.algorithms, *rest.groups]) == ["layer", "other"]
