import threading

import pytest

from tkd_agent.measure.pool import WorkerPool


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with WorkerPool(tmp_path_factory.mktemp("work"), "cpu", None, threading.Event()) as opened:
        yield opened
