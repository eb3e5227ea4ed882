import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samples import ROOT
from tkd_core.errors import InputError
from tkd_core.hardware.known_boards import BOARDS, known_board

PI3 = {"processor": "cortex-a53", "cores": 4, "glibc": "2.31"}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("TKD_BOARDS", str(tmp_path / "boards.json"))
    return tmp_path / "boards.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_table_adds_boards_and_corrects_them(table, encoding):
    table.write_text(json.dumps({"Pi3": PI3, "orin": {**PI3, "cores": 6}}), encoding)
    assert (known_board("PI3").processor, known_board("orin").cores) == ("cortex-a53", 6)
    assert known_board("tx2").glibc == "2.27"


def test_an_unknown_board_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="choose from pi4, pi5, nano, tx2, xavier, orin, rk3588"):
        known_board("pi9")


@pytest.mark.parametrize(
    "wrong", [{"processor": "a -mattr=+sve"}, {"glibc": 2.3}, {"cores": 0}, {"cache": 1}, {"machine": "riscv64"}]
)
def test_a_bad_entry_is_refused_by_its_field(table, wrong):
    table.write_text(json.dumps({"pi3": {**PI3, **wrong}}))
    with pytest.raises(InputError, match=f"is not a table of boards .*{next(iter(wrong))}"):
        known_board("pi3")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 80), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_table_is_refused_or_is_a_table(table, place, cut, noise):
    text = json.dumps({"pi3": PI3}).encode()
    table.write_bytes(text[:place] + noise + text[place + cut :])
    with suppress(InputError):
        assert known_board("pi3").cores > 0


def test_the_manual_has_the_table():
    rows = (ROOT / "docs/compiling.md").read_text()
    for name, board in BOARDS.items():
        sizes = f"{board.cores} | {board.l1_bytes >> 10} KiB | {board.l2_bytes >> 10} KiB | {board.glibc}"
        assert f"| `{name}` | `{board.processor}` | {sizes} |" in rows
