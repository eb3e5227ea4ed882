import math

from tkd_agent.jobs.profiler import Profiler
from tkd_core.hardware.device import Device
from tkd_core.jobs.profile import KernelProfile, Part
from tkd_core.protocol import frames
from tkd_core.protocol import messages as m

DEVICE = Device("a57", "cpu", "llvm")


def test_predictions_are_relative_to_their_round_and_failures_are_counted_by_cause():
    profiler = Profiler()
    profiler.compare([(5.0, 1.0), (3.0, math.e**2), (-math.inf, 1.0)])
    profiler.compare([(1.0, 1.0)])
    for name in "ab":
        profiler.fail("build failed", f"cannot link /work/kernel-{name}.so")
    account = profiler.profile(["net"], DEVICE, 0)
    assert account.predictions == [(0.5, 1.0), (-0.5, -1.0)]
    assert account.failures == {"build failed: cannot link ...": 2}


def test_the_account_of_a_very_long_job_fits_one_frame():
    profiler = Profiler()
    for number in range(2000):
        profiler.mark(number, 1 / 3)
        profiler.compare([(n / 7, n / 3) for n in range(1, 8)])
        profiler.fail("run failed", f"{number}" + "\1" * 999)
        profiler.notices.append("\1" * 4000)
    parts = [Part("n" * 120, "s" * 120, "winograd", 9, 1 / 3, True, 1e9, 99, "a source schedule")] * 2000
    account = profiler.profile(
        ["\1" * 4000] * 99, DEVICE, 0, parts, 0, [KernelProfile("\1" * 999, ["\1" * 999] * 99, 0.5)] * 2000
    )
    assert sum(kernel.ms for kernel in account.kernels) == 1000
    assert (account.moments[-1].trials, sum(account.failures.values())) == (1999, 2000)
    finish = m.Finish(board="b", job="j", outcome=m.JobResult(account=account))
    assert len(frames.encode(finish)[1]) < frames.FRAME_BYTES * 3 // 4
    assert frames.decode_request(frames.encode(finish)).message == finish
