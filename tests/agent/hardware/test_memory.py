import threading

import pytest

from samples import tiny_network
from tkd_agent.hardware.memory import builders_that_fit, free_bytes
from tkd_agent.jobs.preparing import store_to_tune
from tkd_agent.measure.pool import WorkerPool
from tkd_core.errors import InputError
from tkd_core.jobs.specs import TuneJob

MB = 1 << 20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def leave_free(root, megabytes):
    write(root, {"proc/meminfo": f"MemTotal: 4000000 kB\nMemAvailable:   {megabytes << 10} kB\nSwapFree: 0 kB\n"})


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/system.slice/tkd", "system.slice", ("memory.max", "memory.current", "file")),
        ("4:memory:/tkd", "memory/tkd", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")),
    ],
)
def test_a_services_limit_counts_and_its_cached_files_do_not(tx2, line, folder, names):
    leave_free(tx2, 3000)
    assert free_bytes() == 3000 * MB
    limit, used, cached = names
    write(tx2, {"proc/self/cgroup": f"{line}\n"})
    write(tx2 / "sys/fs/cgroup" / folder, {limit: 1000 * MB, used: 900 * MB, "memory.stat": f"{cached} {600 * MB}\n"})
    assert free_bytes() == 700 * MB


def test_builders_are_as_many_as_fit_beside_the_model(tx2, tmp_path):
    leave_free(tx2, 1600)
    assert [builders_that_fit(6, weights * MB) for weights in (0, 400, 900)] == [4, 2, 1]
    assert WorkerPool(tmp_path, "cpu", 1, threading.Event(), weight_bytes=900 * MB).builders == 1


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tx2, tmp_path):
    leave_free(tx2, 1000)
    (small := tmp_path / "small").write_bytes(tiny_network())
    assert store_to_tune(TuneJob(names=("small",)), [small], tmp_path).inputs
    with (tmp_path / "large").open("wb") as large:
        large.truncate(500 * MB)
    with pytest.raises(InputError, match=r"large takes at least 1\.5 GB of memory, and the agent has 1\.0 GB free"):
        store_to_tune(TuneJob(names=("large",)), [tmp_path / "large"], tmp_path)
