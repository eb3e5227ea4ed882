"""What people type, and what they write in a configuration."""

import argparse
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.cli.config import read_config
from tkd_core.cli.options import _shape
from tkd_core.errors import InputError


@pytest.mark.parametrize(
    "sizes", ["1,3,224", "1x3x224", "1X3X224", "[1, 3, 224]", "(1,3,224,)", "1 3 224", "1 \u00d7 3*224"]
)
@pytest.mark.parametrize(
    ("start", "name"),
    [("x=", "x"), ("", ""), ("x: ", "x"), ("a/b:0 = ", "a/b:0"), ("'in:0':", "in:0"), ("a=b=", "a=b")],
)
def test_a_shape_as_people_type_it(start, name, sizes):
    assert _shape(start + sizes) == (name, (1, 3, 224))


@pytest.mark.parametrize("text", ["x=", "x", "x=0", "x=-1,3", "x=1.5", "x=1,,3", "[1,", "x=1,3,N", "x=" + "9" * 11])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as"):
        _shape(text)


@pytest.mark.parametrize(
    "content",
    [
        b"host = a:1\nname = my board",
        b"[agent]\r\n; where\r\nHOST=a:1 ; here\r\n\r\nname='my board'\r\nkey =\r\n\x1a",
        b"host: a:1\n\t--name=my board  # caf\xe9\nkey = # none\n" + bytes(4096),
        'host\u00a0=\u00a0a:1\nname = "my board"'.encode("utf-16"),
    ],
    ids=range(4),
)
def test_a_variant_of_a_configuration_gives_the_same_options(tmp_path, content):
    (tmp_path / "conf").write_bytes(content)
    assert read_config(tmp_path / "conf") == ["--host=a:1", "--name=my board"]


@given(st.binary() | st.text("ab=:#; '\"\n[]").map(str.encode))
def test_any_configuration_gives_options_or_is_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "conf"
    path.write_bytes(content)
    with suppress(InputError):
        assert all(option.startswith("--") and "\0" not in option for option in read_config(path))
