"""A command that waits for its job while things go wrong around it. The test plays the board, or none is needed."""

import os
import queue
import shutil
import sys
import threading
from concurrent.futures import Future

import psutil
import pytest

import tkd_host
from samples import is_gone, start, wait_until
from tkd_core.errors import TkdError
from tkd_core.system import files

# The real agent, with a job that does nothing until it is stopped.
IDLE_AGENT = """#!{python}
import sys
from tkd_agent.service import work

def idle(inputs, link, folder):
    (folder / "begun").touch()
    link.stop.wait()
    raise work.Interrupted

work.tune_or_adapt = idle
from tkd_agent.cli import main
sys.exit(main(sys.argv[3:]))
"""


@pytest.fixture
def board(site, client):
    return site.board("board")


@pytest.fixture
def tune(site, board, tiny, tmp_path):
    """Starts the command in a thread, and returns its future, its job and its notices."""

    def begin():
        ended, notices = Future(), queue.Queue()

        def hear(progress):
            if progress.notice:
                notices.put(progress.notice)

        def command():
            try:
                ended.set_result(
                    tkd_host.tune(tiny, tmp_path / "out", host=site.address, without=["updates"], progress=hear)
                )
            except Exception as error:
                ended.set_exception(error)

        threading.Thread(target=command, daemon=True).start()
        wait_until(lambda: board.hello().job, seconds=30)
        return ended, board.hello().job, notices

    return begin


def test_a_command_waits_while_the_hosts_disk_is_full(board, tune, monkeypatch):
    ended, job, notices = tune()
    with monkeypatch.context() as patch:
        patch.setattr(files, "ROOM", 1 << 62)
        assert "the job waits, because the host's disk is full" in notices.get(timeout=30)
    wait_until(lambda: board.hello().job == job)
    board.finish(job, b"library")
    assert ended.result(30).trials == 4


def test_the_same_command_starts_anew_if_the_host_has_lost_the_library(site, board, tune, monkeypatch):
    ended, job, _ = tune()
    with monkeypatch.context() as patch:
        patch.setattr("tkd_host.storage.chunks.Chunks.put", lambda *_: None)
        patch.setattr("tkd_host.storage.chunks.Chunks.require", lambda *_: None)
        board.finish(job, b"library")
    with pytest.raises(TkdError, match="submit the job again"):
        ended.result(30)
    ended, job, _ = tune()
    board.finish(job, b"library")
    assert ended.result(30).trials == 4


def test_deleting_out_ends_the_command_and_cancels_its_job(client, tune, tmp_path):
    ended, job, _ = tune()
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(TkdError, match="out was deleted"):
        ended.result(30)
    assert (client.job(job).state in ("cancelling", "cancelled"), (tmp_path / "out").exists()) == (True, False)


@pytest.fixture
def private_command(tiny, tmp_path):
    """Yields `tkd tune` and its children, once its private agent has begun the job."""
    (tmp_path / "agent").write_text(IDLE_AGENT.format(python=sys.executable))
    (tmp_path / "agent").chmod(0o755)
    (tmp_path / "tmp").mkdir()
    environment = {**os.environ, "TKD_AGENT_PYTHON": str(tmp_path / "agent"), "TMPDIR": str(tmp_path / "tmp")}
    with start("tkd_host", "tune", tiny, "--out", "out", cwd=tmp_path, env=environment) as command:
        try:
            wait_until(lambda: (tmp_path / "out/.tkd/work/begun").exists(), seconds=60)
            yield command, psutil.Process(command.pid).children()
        finally:
            command.kill()


def test_deleting_out_ends_a_private_host_and_agent_with_one_line(private_command, tmp_path):
    command, children = private_command
    shutil.rmtree(tmp_path / "out")
    errors = command.communicate(timeout=60)[1]
    assert errors.splitlines()[-1] == "tkd: out was deleted or moved while the job ran; run the command again"
    assert (command.returncode, "Traceback" in errors, (tmp_path / "out").exists()) == (1, False, False)
    assert all(map(is_gone, children))


def test_a_killed_command_leaves_nothing_in_tmpdir(private_command, tmp_path):
    command, children = private_command
    command.kill()
    wait_until(lambda: all(map(is_gone, children)), seconds=60)
    assert not list((tmp_path / "tmp").iterdir())
