import os

import onnx
import pytest
from onnx import numpy_helper

from samples import tiny_network
from tkd_core.errors import InputError
from tkd_core.jobs.networks import read_network
from tkd_core.system.limits import NETWORK_BYTES


def weights_of(content):
    return [numpy_helper.to_array(weight).tolist() for weight in onnx.load_from_string(content).graph.initializer]


@pytest.fixture
def split(tmp_path):
    (tmp_path / "home").mkdir()
    path = tmp_path / "home" / "net.onnx"
    onnx.save(onnx.load_from_string(tiny_network()), str(path), save_as_external_data=True, location="weights")
    return path


def test_external_weights_are_read_from_the_models_folder(split):
    assert split.stat().st_size < 1000
    assert weights_of(read_network(split)) == weights_of(tiny_network())


def test_a_hubs_cache_may_link_both_files_into_one_folder(split, tmp_path):
    (tmp_path / "snapshot").mkdir()
    split.with_name("weights").rename(split.with_name("4f2a"))
    (tmp_path / "snapshot" / "weights").symlink_to(split.with_name("4f2a"))
    (tmp_path / "snapshot" / "net.onnx").symlink_to(split)
    assert weights_of(read_network(tmp_path / "snapshot" / "net.onnx")) == weights_of(tiny_network())


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("location", "../outside", "outside its folder"),
        ("location", "{}/outside", "outside its folder"),
        ("location", "link", "outside its folder"),
        ("location", "absent", "is missing"),
        ("location", "pipe", "is missing"),
        ("offset", "-1", "does not say where"),
        ("length", "9" * 15, "is shorter than"),
    ],
)
def test_weights_from_anywhere_else_are_refused(split, tmp_path, key, value, words):
    (tmp_path / "outside").write_bytes(split.with_name("weights").read_bytes())
    split.with_name("link").symlink_to(tmp_path / "outside")
    os.mkfifo(split.with_name("pipe"))
    model = onnx.load_from_string(split.read_bytes())
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value.format(tmp_path)
    split.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=words):
        read_network(split)


def test_a_model_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(NETWORK_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 2,048 MB"):
        read_network(tmp_path / "huge.onnx")
