"""Commands of a user whose home cannot be written, or who has none, as in a container with a made-up user."""

import os
import pwd
import subprocess
import sys

import pytest

from tkd_agent.cli import main as agent_main
from tkd_agent.hardware.cpu import tvm_environment
from tkd_host.cli import main


@pytest.fixture
def homeless(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


@pytest.mark.parametrize(
    ("command", "words"),
    [(main, "keys list"), (main, "keys revoke ann"), (agent_main, "serve --host ipc://nobody"), (agent_main, "doctor")],
)
def test_a_default_under_no_home_gets_one_line(homeless, capsys, command, words):
    assert command(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "there is no home folder for ~/" in line


def test_status_needs_no_home(site, homeless, monkeypatch):
    monkeypatch.setattr("tkd_host.commands.fleet.DEFAULT_ADDRESS", site.start().address)
    assert main(["status"]) == 0


@pytest.mark.engine
def test_a_worker_loads_its_engine_with_no_home_that_it_can_write(homeless):
    code = (
        "import os, pwd; from tkd_agent.engines.protocol import load_compiler; pwd.getpwuid = {}.__getitem__; "
        "os.environ['HOME'] += 'dev/null'; load_compiler()"  # under which not even root can make a folder
    )
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **tvm_environment(1)}, check=True)
