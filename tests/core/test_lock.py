import threading

import pytest

from tkd_core import lock
from tkd_core.errors import Interrupted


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


def test_work_is_shared_and_released(impatient):
    entered = []
    with lock.working(), lock.working(impatient):
        entered.append("both")
    with lock.timing(impatient):
        entered.append("alone")
    assert entered == ["both", "alone"]
