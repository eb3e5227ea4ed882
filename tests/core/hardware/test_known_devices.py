import pytest

from tkd_core.errors import InputError
from tkd_core.hardware.known_devices import known_limits


def test_a_users_table_adds_devices_and_corrects_ours(tmp_path, monkeypatch):
    assert known_limits("TX2")["block_registers"] == 32768
    assert known_limits("board") == {}
    (tmp_path / "devices.json").write_text('{"Board": {"l2_bytes": 4096}, "orin": {"multiprocessors": 8}}', "utf-16")
    monkeypatch.setenv("TKD_DEVICES", str(tmp_path / "devices.json"))
    assert known_limits("board") == {"l2_bytes": 4096}
    assert (known_limits("orin")["multiprocessors"], known_limits("orin")["resident_threads"]) == (8, 1536)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"a": {"legs": 4}}', "'legs' is not a limit"), ('{"a": {"cores": 0}}', "out of range"), ("[", "not a table")],
)
def test_a_bad_table_is_refused_by_name(tmp_path, monkeypatch, text, cause):
    (tmp_path / "devices.json").write_text(text)
    monkeypatch.setenv("TKD_DEVICES", str(tmp_path / "devices.json"))
    with pytest.raises(InputError, match=cause):
        known_limits("v100")
