import os
import threading

import pytest

from samples import wait_until
from tkd_core.errors import Interrupted
from tkd_core.system import lock


@pytest.fixture
def impatient(tmp_path, monkeypatch):
    """A stop that is already set: taking the lock either works at once or is interrupted."""
    monkeypatch.setenv("TKD_LOCK", str(tmp_path / "lock"))
    stop = threading.Event()
    stop.set()
    return stop


@pytest.mark.parametrize(
    ("held", "wanted"), [(lock.timing, lock.working), (lock.working, lock.timing), (lock.timing, lock.timing)]
)
def test_timing_excludes_all_else(impatient, held, wanted):
    with held(), pytest.raises(Interrupted), wanted(impatient):
        pass


def test_a_taken_lock_is_seen_without_waiting():
    with lock.working():
        assert lock.is_taken()
    assert not lock.is_taken()


def test_work_is_shared_and_released(impatient):
    entered = []
    with lock.working(), lock.working(impatient):
        entered.append("both")
    with lock.timing(impatient):
        entered.append("alone")
    assert entered == ["both", "alone"]


def test_new_work_waits_behind_a_waiting_timing(impatient):
    def time_something():
        with lock.timing():
            pass

    def refused():
        try:
            with lock.working(impatient):
                return False
        except Interrupted:
            return True

    timer = threading.Thread(target=time_something)
    with lock.working():
        timer.start()
        wait_until(refused, seconds=20)
    timer.join()
    assert not refused()


def test_every_user_may_open_the_lock_whatever_its_makers_umask(impatient, tmp_path):
    (tmp_path / "lock").touch(0o600)  # as an earlier release left it
    usual = os.umask(0o077)
    try:
        with lock.working():
            assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o644, 0o644]
    finally:
        os.umask(usual)


def test_a_file_that_the_lock_only_links_to_keeps_its_mode(impatient, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "lock").symlink_to("private")
    with lock.working():
        assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
