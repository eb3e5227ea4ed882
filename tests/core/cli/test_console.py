from msgspec.structs import replace

from hosting import RESULT
from tkd_core.cli.console import print_tuned


def test_a_library_that_loses_is_called_slower(capsys):
    print_tuned(replace(RESULT, latency_ms=1.3, untuned_ms=2.6, onnxruntime_ms=1.0), "out")
    _, untuned, onnxruntime, *_ = capsys.readouterr().out.splitlines()
    assert (untuned[-12:], onnxruntime[-12:]) == ("2.00x faster", "1.30x slower")
