import json
import re
import resource
import shutil
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from handmade import handmade_library
from hosting import RESULT
from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.jobs.profile import Profile, Round
from tkd_core.jobs.results import read_report
from tkd_core.jobs.specs import AdaptResult, TuneJob
from tkd_core.jobs.workspace import Workspace
from tkd_core.records.logs import encode_records, read_logs

JOB = TuneJob(names=("model",))


@pytest.mark.parametrize(("cut", "kept"), [(0, 5), (1, 5), (30, 4)])
def test_a_torn_log_is_repaired_before_it_grows(tmp_path, records, cut, kept):
    content = encode_records(records[:5])
    (tmp_path / "records.json").write_bytes(content[: len(content) - cut])
    with Workspace.for_tuning(tmp_path) as workspace:
        assert workspace.history == records[:kept]
        workspace.add(records[5:7])
    log = read_logs([tmp_path])
    assert (log.records, log.skipped_lines) == (records[:kept] + records[5:7], 0)


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (tmp_path / "records.json").write_text('{"albums": []}')
    with pytest.raises(InputError, match="not a plain tuning log"), Workspace.for_tuning(tmp_path):
        pass
    assert (tmp_path / "records.json").read_text() == '{"albums": []}'


def test_one_run_at_a_time(tmp_path):
    with Workspace.for_tuning(tmp_path), pytest.raises(InputError, match="another run"), Workspace.for_tuning(tmp_path):
        pass


@pytest.mark.parametrize(
    ("model", "options", "counted"),
    [
        (b"the same", {}, True),
        (b"the same", {"names": ("moved",), "name": "renamed"}, True),
        (b"another", {}, False),
        (b"the same", {"dtype": "float16"}, False),
        (b"the same", {"without": ("graph",)}, False),
        (b"the same", {"trials": 5}, False),
        (b"the same", {"seed": 1}, False),
    ],
)
def test_an_interrupted_runs_time_counts_for_the_same_job(tmp_path, model, options, counted):
    with pytest.raises(Interrupted), Workspace.for_tuning(tmp_path) as workspace:
        workspace.resume(JOB, [b"the same"])
        raise Interrupted
    clock = tmp_path / ".tkd" / "clock.json"
    clock.write_text(json.dumps({**json.loads(clock.read_text()), "seconds": 5000}))
    with Workspace.for_tuning(tmp_path) as workspace:
        workspace.resume(replace(JOB, **options), [model])
        assert (workspace.seconds >= 5000) == counted
    assert not clock.exists()


def test_refused_input_leaves_no_folder(tmp_path):
    with pytest.raises(InputError), Workspace.for_tuning(tmp_path / "out"):
        raise InputError("no")
    assert not list(tmp_path.iterdir())


def test_a_native_library_from_an_older_host_is_described_and_spares_a_users_header(tmp_path):
    library = handmade_library(tmp_path).read_bytes()
    for name, header, file in (("new", None, "libmodel.so"), ("new", None, "libmodel.so"), ("src", "mine", "model.so")):
        with Workspace.for_tuning(tmp_path / name) as workspace:
            if header:
                (tmp_path / name / "model.h").write_text(header)
            result = workspace.ship(RESULT, library, None)
        assert (result.library, result.library_bytes) == (file, len(library))
        assert (tmp_path / name / file).read_bytes() == library
        assert (header or "tkd_run") in (tmp_path / name / "model.h").read_text()


def adapt(folder, records, rounds=()):
    with Workspace.for_adapting(folder / "student.onnx") as workspace:
        workspace.add(records)
        workspace.ship_student(AdaptResult(1, 50, 5, 1), b"student", Profile(rounds=list(rounds)))
    return read_report(folder / "student.report.json").account


def test_a_report_keeps_earlier_rounds_only_of_the_same_records(tmp_path, records):
    rounds = [Round([5] * 10, [0] * 9 + [5])]
    adapt(tmp_path, records[:5], rounds)
    assert adapt(tmp_path, []).rounds == adapt(tmp_path, []).rounds == rounds

    (tmp_path / "student.records.json").unlink()
    with pytest.raises(Interrupted), Workspace.for_adapting(tmp_path / "student.onnx") as workspace:
        workspace.add(records[5:10])
        raise Interrupted
    assert adapt(tmp_path, []) == Profile()
    assert adapt(tmp_path, []) == Profile()  # nor does it speak of rounds that it has not kept


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def no_room_for(size):
    """The kernel refuses any larger file, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def ship(folder, library, result=RESULT):
    with Workspace.for_tuning(folder) as workspace:
        workspace.ship(result, library, None)


@pytest.mark.parametrize("library", [bytes(2000), b"small"], ids=["for the library", "for the report"])
def test_a_rerun_that_finds_no_room_leaves_the_earlier_result_whole(tmp_path, library):
    ship(tmp_path / "out", handmade_library(tmp_path).read_bytes())
    adapt(tmp_path / "out", [])
    before = contents(tmp_path / "out")
    with pytest.raises(TkdError, match="cannot write"), no_room_for(1000):
        ship(tmp_path / "out", library)
    student = Workspace.for_adapting(tmp_path / "out" / "student.onnx")
    with pytest.raises(TkdError, match="cannot write"), no_room_for(1000), student:
        student.ship_student(AdaptResult(1, 50, 5, 1), library, None)
    assert contents(tmp_path / "out") == before


def test_a_file_that_cannot_be_put_in_place_brings_the_others_back(tmp_path):
    ship(tmp_path, b"first")
    with Workspace.for_tuning(tmp_path) as workspace:
        (tmp_path / "report.html").unlink()
        (tmp_path / "report.html").mkdir()
        before = contents(tmp_path)
        with pytest.raises(TkdError, match=r"cannot write \S+/report.html"):
            workspace.ship(RESULT, b"second", None)
    assert contents(tmp_path) == before


def test_replacing_a_library_for_other_shapes_is_said(tmp_path, caplog):
    for batch in (1, 1, 8):
        ship(tmp_path, b"library", replace(RESULT, inputs={"x": ("float32", (batch, 3))}))
    (note,) = caplog.messages
    assert note.endswith("took 'x' as float32 [1, 3], and is replaced by one that takes 'x' as float32 [8, 3]")
    assert [path.name for path in tmp_path.glob(".*")] == [".tkd"]


@pytest.mark.parametrize("deleted", ["out", "out/.tkd"])
def test_whatever_fails_in_a_deleted_folder_the_deletion_is_named(tmp_path, deleted):
    words = f"{tmp_path / deleted} was deleted"
    with pytest.raises(TkdError, match=re.escape(words)), Workspace.for_tuning(tmp_path / "out") as workspace:
        workspace.resume(JOB, [b"model"])
        shutil.rmtree(tmp_path / deleted)
        (workspace.state / "work" / "plan").read_bytes()
    assert not (tmp_path / deleted).exists()


def test_a_log_that_is_deleted_during_a_run_is_written_again(tmp_path, records):
    with Workspace.for_tuning(tmp_path) as workspace:
        workspace.add(records[:3])
        workspace.log.unlink()
        workspace.add(records[3:5])
    assert read_logs([tmp_path]).records == records[:5]
