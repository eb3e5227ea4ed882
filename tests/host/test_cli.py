import json
import shlex

import numpy as np
import onnx
import pytest
from onnx import helper

import tkd_host
from samples import CPU_RECORDS, onnx_model, run, tiny_network
from tkd_agent.cli import _parser as agent_parser
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import encode_records
from tkd_host.cli import _parser as host_parser
from tkd_host.cli import main


@pytest.fixture
def tkd(capsys):
    def call(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize("arch", ["tiles", "tkd", "tlp --features tiles"])
def test_train_export_score_and_eval(tkd, tmp_path, few_records, arch):
    log, teacher, bundle, sample = tmp_path / "log", tmp_path / "teacher", tmp_path / "t.onnx", few_records[:48]
    log.write_bytes(encode_records(sample) + b"torn")
    summary = {"records": 48, "valid": 48, "failed": 0, "skipped_lines": 1, "tasks": 2, "unmeasured": 0}
    assert json.loads(tkd("records", log, "--json")) == summary

    tkd("train", f"board={log}", "--out", teacher, "--arch", *arch.split())
    tkd("export", teacher, "--out", bundle)
    predictor = Predictor(bundle)
    assert predictor.info.architecture.features == ("steps" if arch == "tkd" else "cpu-tiles")
    assert predictor.info.devices == ("board",)
    expected = predictor.score([record.schedule for record in sample], sample[0].device)
    for file in (teacher, bundle):
        assert np.allclose(list(map(float, tkd("score", file, log).split())), expected, atol=1e-3)
    figures = json.loads(tkd("eval", bundle, log, "--json"))
    assert figures["tau"] > 0.3
    assert figures["seen_tasks"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train LOG --out new --arch tkd --features loops", "choose tiles or steps"),
        ("train LOG --out new --features steps", "reads only tiles; choose another one"),
        ("train LOG --out new --features tiles --teacher STUDENT", "give --features or --teacher"),
        ("eval STUDENT LOG --features tiles", "for the training of --split"),
        ("eval STUDENT LOG --features tiles --split by_task", "has its own features"),
    ],
)
def test_features_that_cannot_be_had_are_refused(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    files = {"LOG": str(CPU_RECORDS), "STUDENT": str(SHIPPED_STUDENTS["cpu"])}
    assert main([files.get(word, word) for word in arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture
def inputs(tmp_path, tiny):
    (tmp_path / "text.onnx").write_text("hello")
    (tmp_path / "dynamic.onnx").write_bytes(tiny_network(batch="batch"))
    # ONNX Runtime has this operator, and TVM does not.
    (tmp_path / "det.onnx").write_bytes(onnx_model([helper.make_node("Det", ["x"], ["y"])], {"x": (3, 5, 5)}))
    custom = helper.make_node("Frobnicate", ["x"], ["y"], domain="example")
    (tmp_path / "custom.onnx").write_bytes(onnx_model([custom], {"x": (4,)}, domains=["example"]))
    bundle = onnx.load(SHIPPED_STUDENTS["cpu"])
    bundle.metadata_props[0].value = bundle.metadata_props[0].value.replace(
        '"feature_version":1', '"feature_version":9'
    )
    onnx.save(bundle, tmp_path / "other.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tune text.onnx --out out", "not an ONNX model; export"),
        ("tune absent.onnx --out out", "cannot read absent.onnx"),
        ("tune dynamic.onnx --out out", "'batch' of input 'x' has no size; add --shape x=<batch>,8,12,12"),
        (
            "tune dynamic.onnx --out out --shape x=1,9,12,12",
            "does not fit input 'x', which takes <batch>,8,12,12; give --shape x=<batch>,8,12,12",
        ),
        ("report tiny.onnx", "has no report; give the --out"),
        ("tune tiny.onnx --out out --shape y=1", "not an input"),
        ("tune tiny.onnx --out out --shape x=0", "such as x=1,3,224,224"),
        ("tune det.onnx --out out", "the Det operator 'y' of det.onnx has over 4 rows;"),
        ("tune custom.onnx --out out", "Frobnicate"),
        ("tune tiny.onnx --out tiny.onnx/out", "choose a folder that you can write"),
        ("tune tiny.onnx --out out --model other.onnx", "needs the features cpu-tiles version 9"),
        ("tune tiny.onnx --out out --minutes nan", "--minutes"),
        ("tune tiny.onnx --out out --threads 9999", "may use only"),
        ("tune tiny.onnx --out out --device board", "add --host"),
        ("tune tiny.onnx --out out --host ipc://nobody", "no host answers"),
        ("tune dynamic.onnx --out out --shape x=9999999999,8,12,12", "smaller --shape"),
        ("tune tiny.onnx --out out --target 'llvm -mcpu=bogus'", "does not know the processor 'bogus'"),
        ("tune tiny.onnx --out out --target 'llvm -mtriple=riscv64-linux-gnu'", "run the agent on the board"),
        ("adapt tiny.onnx --out student.onnx --minutes 0.001", "nothing was measured"),
        ("adapt tiny.onnx --out tiny.onnx", "overwrite"),
        ("train board=text.onnx --out ./text.onnx", "overwrite"),
        ("export other.onnx --out other.onnx", "overwrite"),
        ("adapt --out student.onnx --sampler best", "choose from tkd, random"),
        ("adapt tiny.onnx --out student.onnx --replay text.onnx", "leave out the models"),
        ("adapt --out student.onnx --replay text.onnx", "text.onnx: found 1 line (not tuning records)"),
        (f"adapt --out student.onnx --replay a={CPU_RECORDS} b={CPU_RECORDS}", "logs of 2 devices"),
        ("run out", "use `tkd-agent run`"),
        ("train --prune 0.5 text.onnx --out teacher", "with --prune-share"),
        ("eval tiles text.onnx --prune=1.0", "with --prune-share"),
        ("tune tiny.onnx --out out --prune 0.5", "unrecognized arguments"),
        ("train text.onnx --out teacher", "not tuning records"),
        (f"score tiny.onnx {CPU_RECORDS}", "not a TKD cost model"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(inputs, arguments, words):
    before = set(inputs.iterdir())
    done = run("tkd_host", *shlex.split(arguments), cwd=inputs)
    *progress, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert words in last
    assert all(line.startswith(("importing", "reading", "sampling")) for line in progress)
    assert set(inputs.iterdir()) == before


def commands(parser):
    for action in parser._actions:
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            yield command
            yield from commands(command)


@pytest.mark.parametrize("make_parser", [host_parser, agent_parser])
def test_every_commands_help_has_an_example_that_it_accepts(make_parser):
    found = list(commands(make_parser()))
    assert len(found) >= 4
    for command in found:
        example = command.format_help().splitlines()[-1]
        assert example.startswith(f"  {command.prog} ")
        make_parser().parse_args(shlex.split(example)[1:])


def test_logs_that_are_not_what_they_seem_are_named(tmp_path, few_records, made_up_gpus):
    (tmp_path / "autotvm.log").write_text('{"input": ["llvm", "dense.x86", [], {}], "config": {}, "result": []}\n' * 2)
    done = run("tkd_host", "records", tmp_path / "autotvm.log", "--json")
    assert json.loads(done.stdout)["skipped_lines"] == 2
    assert "found 2 lines that are AutoTVM's; give a log of Ansor's" in done.stderr

    (tmp_path / "mixed").write_bytes(encode_records(few_records[:9]) + (made_up_gpus / "wide" / "00.json").read_bytes())
    assert "mix CPU and GPU records" in run("tkd_host", "records", tmp_path / "mixed").stderr
    for command in (tkd_host.score, tkd_host.evaluate):
        with pytest.raises(tkd_host.InputError, match="mix CPU and GPU records"):
            command(SHIPPED_STUDENTS["cpu"], tmp_path / "mixed")
