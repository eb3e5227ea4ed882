"""A Python whose path begins with folders that look like some TVM."""

import os
import subprocess
import sys

import pytest

NEW = {"tvm/s_tir/meta_schedule/__init__.py": "", "tvm/_version.py": "__version__ = version = '0.27.0.post1'"}
OLD = {"tvm/auto_scheduler/__init__.py": "", "tvm/_ffi/libinfo.py": '__version__ = "0.19.0"'}


def ffi(version):
    return {f"apache_tvm_ffi-{version}.dist-info/METADATA": f"Name: apache-tvm-ffi\nVersion: {version}\n"}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (OLD, "ansor 0.19.0"),
        ({**NEW, **ffi("0.1.14.post1")}, "metaschedule 0.27.0.post1"),
        ({**NEW, **ffi("0.1.16")}, "pip install apache-tvm-ffi==0.1.14.post1"),
        ({**OLD, **NEW}, "give each its own environment"),
        ({}, "TKD drives TVM 0.19 and 0.27"),
    ],
)
def test_the_engine_follows_the_tvm_and_a_pair_that_crashes_is_named(tmp_path, files, words):
    for name, text in {"tvm/__init__.py": "raise SystemExit('loaded')", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    code = "from tkd_agent.engines.installed import *; print(installed_engine(), tvm_version())"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert words in (done.stdout or done.stderr.splitlines()[-1])
