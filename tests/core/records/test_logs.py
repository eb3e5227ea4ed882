import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.errors import InputError
from tkd_core.features import FEATURE_SETS
from tkd_core.records.logs import Outcome, decode_records, encode_records, make_record, parse_log, read_logs
from tkd_core.system.limits import LINE_CHARACTERS, NESTING


def with_result(record, costs, error=0):
    return json.dumps({**json.loads(record.line), "r": [costs, error, 1.0, 0]})


def test_a_log_keeps_the_device_and_the_computation(few_records):
    assert decode_records(encode_records(few_records)) == few_records
    assert all(record.computation for record in few_records)


@pytest.mark.parametrize(
    ("costs", "error", "latency"),
    [([0.9, 0.2, 0.3], 0, 0.3), ([1e10], 0, None), ([0.1], 4, None), ([0], 0, None), ([], 0, None), ([-1], 0, None)],
)
def test_latency_is_the_median_of_a_real_measurement(records, costs, error, latency):
    (record,) = parse_log([with_result(records[0], costs, error)], "board").records
    assert record.latency == latency


@pytest.mark.parametrize(
    ("costs", "error", "failed"), [([0.1], 0, False), ([0], 0, False), ([1e10], 0, True), ([0], 4, True)]
)
def test_an_unmeasured_program_has_not_failed(records, costs, error, failed):
    (record,) = parse_log([with_result(records[0], costs, error)], "board").records
    assert record.failed == failed


def test_a_failed_trial_is_a_record(records):
    record = make_record(records[0].device, None, records[0].program, [], Outcome.BUILD_TIMEOUT)
    assert record.latency is None
    assert json.loads(record.line)["r"][:2] == [[1e10], 6]


def with_line(line, at=5):
    return lambda log: b"\n".join([*log.split(b"\n")[:at], line, *log.split(b"\n")[at:]])


def glued(junk):
    """Before the last record, with no line's end."""
    return lambda log: (b"\n" + junk).join(log.rstrip().rsplit(b"\n", 1))


VARIANTS = {
    "plain": (bytes, 0),
    "gzip": (gzip.compress, 0),
    "gzip and NULs": (lambda log: gzip.compress(log) + bytes(5000), 0),
    "gzip with no trailer": (lambda log: gzip.compress(log)[:-8], 1),
    "CRLF": (lambda log: log.replace(b"\n", b"\r\n"), 0),
    "CR": (lambda log: log.replace(b"\n", b"\r"), 0),
    "byte-order mark": (lambda log: log.decode().encode("utf-8-sig"), 0),
    "UTF-16": (lambda log: log.decode().encode("utf-16"), 0),
    "UTF-16 with no mark": (lambda log: log.decode().encode("utf-16-be"), 0),
    "gzipped UTF-16": (lambda log: gzip.compress(log.decode().encode("utf-16")), 0),
    "comments and blank lines": (lambda log: log.replace(b"\n", b"\n\n  # caf\xe9\n"), 0),
    "trailing NULs": (lambda log: log + bytes(1 << 20), 0),
    "leading NULs": (lambda log: bytes(4096) + log, 0),
    "NULs before a record": (glued(bytes(LINE_CHARACTERS - 9)), 0),
    "a torn line": (with_line(b'{"i": [["[\\"abc'), 1),
    "a torn line that runs into the next": (glued(b'{"i": [["[\\"abc'), 1),
    "a torn line and NULs": (glued(b'{"i": [[' + bytes(99)), 1),
    "two records on a line": (lambda log: b"".join(log.rstrip().rsplit(b"\n", 1)), 0),
    "a repeated record": (lambda log: log + log.splitlines(True)[-1] * 2, 2),
    "a long line": (with_line(b"x" * (3 * LINE_CHARACTERS)), 1),
    "a deep line": (with_line(b"[1," * 5000), 1),
}


@pytest.mark.parametrize(("spoil", "skipped"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_of_a_log_gives_the_same_records(tmp_path, few_records, spoil, skipped):
    (tmp_path / "my log [1]").write_bytes(spoil(encode_records(few_records)))
    for beside in ("model.so", "report.json", "board.report.json"):
        (tmp_path / beside).write_bytes(b"\x7fELF\n")
    log = read_logs([tmp_path])
    assert (log.records, log.skipped_lines) == (few_records, skipped)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            '{"input": ["llvm", "dense.x86", [], {}], "config": {}, "result": [[0.1], 0, 1, 1], "version": 0.2}',
            "AutoTVM",
        ),
        ('{"i": ["llvm", "topi_nn_dense", [], {}, [], {}], "r": [[0.1], 0, 1, 1], "v": 0.1}', "AutoTVM"),
        ('[0,[[[["Tensorize",["b0"],["wmma"],[]]],[]],[0.1],{},[]]]', "MetaSchedule"),
        ("[" * (NESTING + 1), "nested over"),
        ('["' + "[" * 999 + '"]', "not tuning records"),
    ],
    ids=range(5),
)
def test_a_skipped_line_has_its_cause(line, cause):
    (found,) = parse_log([line], "board").skipped
    assert cause in found


def test_a_file_with_no_end_of_line_is_refused():
    with pytest.raises(InputError, match="a line of over 64 MB"):
        read_logs(["/dev/zero"])


@given(st.data())
def test_damage_costs_only_the_lines_that_it_touches(tmp_path_factory, few_records, data):
    log = encode_records(few_records[:6])
    start = data.draw(st.integers(log.index(b'{"i"'), len(log)))
    end = start + data.draw(st.integers(0, 40))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(log[:start] + data.draw(st.binary(max_size=40)) + log[end:])
    assert sum(record in read_logs([path]).records for record in few_records[:6]) >= 4


def test_a_torn_line_costs_only_itself(tmp_path, few_records):
    (tmp_path / "log").write_bytes(encode_records(few_records)[:-20])
    log = read_logs([tmp_path / "log"])
    assert (log.records, log.skipped_lines) == (few_records[:-1], 1)


def test_a_newer_note_is_refused_by_name():
    with pytest.raises(InputError, match="version 99"):
        parse_log(['# tkd {"version": 99}'], "board")


values = st.recursive(st.integers(-3, 300) | st.integers() | st.text(max_size=3) | st.none() | st.floats(), st.lists)


@given(st.data())
def test_damaged_steps_are_skipped_or_give_finite_features(few_records, data):
    record = data.draw(st.sampled_from(few_records))
    line = json.loads(record.line)
    step = data.draw(st.sampled_from(line["i"][1][1]))
    step[data.draw(st.integers(0, len(step) - 1))] = data.draw(values)
    notes = encode_records([record]).decode().splitlines()[:-1] if data.draw(st.booleans()) else []
    log = parse_log([*notes, json.dumps(line)], "board")
    assert len(log.records) + log.skipped_lines == 1
    for features in FEATURE_SETS.values():
        assert (abs(features.extract([r.schedule for r in log.records], record.device)) < 1e3).all()


@given(st.data())
def test_damaged_notes_are_skipped_or_give_finite_features(few_records, data):
    record = data.draw(st.sampled_from(few_records))
    lines = encode_records([record]).decode().splitlines()
    which = data.draw(st.integers(0, 1))
    place = data.draw(st.sampled_from([n for n, letter in enumerate(lines[which]) if letter.isdigit() and n > 20]))
    damage = data.draw(st.sampled_from(["0", "-1", "99", "9" * 30, "[]", "1e99"]))
    lines[which] = lines[which][:place] + damage + lines[which][place + 1 :]
    for found in parse_log(lines, "board").records:
        assert (abs(FEATURE_SETS["tiles"].extract([found.schedule], found.device)) < 1e3).all()


@given(st.text())
def test_any_text_is_skipped(text):
    assert not parse_log([text], "board").records
