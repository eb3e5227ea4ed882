import itertools
import os
import random
import shutil

import pytest
from hypothesis import settings

from hosting import Site
from sample_board import write_tx2
from samples import CPU_RECORDS, ENGINE, convolution, log_line, made_up_cost, retiled, sample_gpu_programs, tiny_network
from tkd_core.client import Client
from tkd_core.records.logs import by_task, read_logs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

NEED = {
    "ansor": ["core/ir/test_gpu_programs.py", "agent/engines/test_gpu.py", "agent/engines/test_student.py"],
    "metaschedule": ["agent/engines/test_metaschedule.py"],
    "either": [
        "agent/engines/test_converters.py",
        "agent/graph/test_assembly.py",
        "agent/graph/test_narrow.py",
        "agent/measure/test_measurer.py",
        "agent/runtime/test_gpu_text.py",
        "agent/verify/test_planted_faults.py",
    ],
}
collect_ignore = [
    file for need, files in NEED.items() if not ENGINE or need not in (ENGINE, "either") for file in files
]


@pytest.fixture(scope="session")
def records():
    return read_logs([CPU_RECORDS]).records


@pytest.fixture(scope="session")
def few_records(records):
    return [record for group in by_task(records)[::10] for record in group[:24]]


@pytest.fixture(scope="session")
def made_up_gpus(tmp_path_factory):
    """Folders of GPU logs with made-up latencies: `wide` likes large blocks, and `slim` small ones."""
    folder, rng = tmp_path_factory.mktemp("gpus"), random.Random(0)
    if ENGINE != "ansor":
        pytest.skip("their programs are sampled by Ansor")
    _, (sampled,), _ = sample_gpu_programs(convolution, "NCHW", 16, 8, 32, 3, 1, count=1)
    for number, (size, inputs, outputs) in enumerate(itertools.product((12, 16), (8, 24), (16, 32, 48))):
        extents = 2, outputs, size, size, inputs, 3, 3
        programs = [retiled(sampled, extents, rng) for _ in range(50)]
        for name, threads in (("wide", 512), ("slim", 4)):
            (folder / name).mkdir(exist_ok=True)
            lines = [log_line(program, made_up_cost(program, threads)) for program in programs]
            (folder / name / f"{number:02}.json").write_text("".join(lines))
    return folder


@pytest.fixture
def tiny(tmp_path):
    path = tmp_path / "tiny.onnx"
    path.write_bytes(tiny_network())
    return path


@pytest.fixture(scope="session", autouse=True)
def own_machine_lock(tmp_path_factory):
    """No test relies on a clean timing, so none need wait for another process's."""
    os.environ["TKD_LOCK"] = str(tmp_path_factory.mktemp("lock") / "machine.lock")


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "host") as opened:
        yield opened


@pytest.fixture
def client(site):
    with Client(site.start().address) as opened:
        yield opened


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("install chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    flags = [
        "headless",
        "no-first-run",
        f"user-data-dir={tmp_path / 'browser'}",
        *(f"disable-{name}" for name in quiet),
    ]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def tx2(tmp_path, monkeypatch):
    monkeypatch.setenv("TKD_SYSROOT", str(tmp_path / "tx2"))
    return write_tx2(tmp_path / "tx2")
