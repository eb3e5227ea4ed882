import os
from pathlib import Path

import pytest
from hypothesis import settings

from samples import CPU_RECORDS, tiny_network
from tkd_core.records import by_task, read_logs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def records():
    return read_logs([CPU_RECORDS]).records


@pytest.fixture(scope="session")
def few_records(records):
    return [record for group in by_task(records)[::10] for record in group[:24]]


@pytest.fixture(scope="session")
def gpu_records():
    folder = os.environ.get("TKD_GPU_RECORDS")
    if not folder:
        pytest.skip("set TKD_GPU_RECORDS to a folder of Ansor logs from a GPU")
    return read_logs(sorted(Path(folder).glob("*.json*"))[::12]).records


@pytest.fixture
def tiny(tmp_path):
    path = tmp_path / "tiny.onnx"
    path.write_bytes(tiny_network())
    return path
