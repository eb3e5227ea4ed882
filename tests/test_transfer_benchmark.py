"""A transfer benchmark resumes only from the results of its own records."""

import argparse
import sys

import pytest

from samples import ROOT


@pytest.fixture
def begin(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "bench" / "transfer"), *sys.path])
    monkeypatch.setattr(sys, "argv", ["benchmark", str(tmp_path), "--out", str(tmp_path / "out")])
    from runner import Runner

    (tmp_path / "k80").mkdir()
    (tmp_path / "k80" / "task.json.gz").write_text("a log")
    (tmp_path / "folds.json").write_text("[]")
    Runner(argparse.ArgumentParser())
    return lambda: Runner(argparse.ArgumentParser())


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "k80" / "task.json.gz").write_text("another log"),
        lambda folder: (folder / "k80" / "task.json.gz").rename(folder / "k80" / "other.json.gz"),
        lambda folder: (folder / "out" / "records.sha256").unlink(),
    ],
    ids=["edited", "renamed", "unknown"],
)
def test_the_results_of_other_records_are_refused(begin, change, tmp_path, capsys):
    (tmp_path / "out" / "results.jsonl").touch()
    begin()
    change(tmp_path)
    with pytest.raises(SystemExit):
        begin()
    assert "other or unknown records" in capsys.readouterr().err


def test_a_start_that_left_no_result_does_not_bind_the_folder(begin, tmp_path):
    first = (tmp_path / "out" / "records.sha256").read_text()
    (tmp_path / "folds.json").write_text("[[]]")
    begin()
    assert (tmp_path / "out" / "records.sha256").read_text() != first
