"""Imports run one way, and the heavy libraries stay where they belong."""

import ast
import subprocess
import sys

import pytest

from samples import ROOT

FORBIDDEN = {
    "core": {"tkd_agent", "tkd_export", "tkd_host", "torch", "tvm"},
    "agent": {"tkd_export", "tkd_host", "torch", "tvm"},
    "export": {"tkd_agent", "tkd_host", "tvm"},
    "host": {"tkd_agent", "tvm"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports_run_one_way(part):
    files = list((ROOT / part).rglob("*.py"))
    assert files
    for path in files:
        allowed = {"tvm"} if "engines" in path.relative_to(ROOT).parts else set()
        assert not set(imported(path)) & (FORBIDDEN[part] | {"pickle"}) - allowed, path


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import tkd_host.cli, tkd_agent.cli", {"numpy", "torch", "tvm", "zmq"}),
        ("import tkd_agent.jobs.standalone, tkd_agent.hardware.doctor, tkd_agent.measure.serve", {"torch", "tvm"}),
        ("import tkd_agent.service.service, tkd_host.serving.server", {"onnx", "onnxruntime", "torch", "tvm"}),
        pytest.param("import tkd_agent.engines.protocol as e; e.load_compiler()", {"torch"}, marks=pytest.mark.engine),
        ("import tkd_host; tkd_host.summarize('data/cpu-records.json.gz')", {"torch", "tvm"}),
    ],
)
def test_heavy_libraries_are_not_loaded(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not set(subprocess.check_output(command, text=True, cwd=ROOT).split()) & absent
