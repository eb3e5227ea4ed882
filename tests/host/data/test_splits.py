"""Pruning a training set, and `tkd eval --split`."""

import json

import numpy as np
import pytest

import tkd_host
from samples import run
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device
from tkd_host.data.cache import Group
from tkd_host.data.examples import count_programs, examples_of
from tkd_host.data.pruning import prune
from tkd_host.data.splits import split

LATENCIES = np.geomspace(1, 50, 400)


def task(name, latencies=LATENCIES, device="a", operator="conv", arithmetic=1e9, fingerprint=None, programs=None):
    """A program's one feature is its number."""
    programs = np.arange(len(latencies)) if programs is None else programs
    group = Group(Device(device, "gpu", "cuda"), name, fingerprint, operator, arithmetic)
    return examples_of(group, latencies, programs.__getitem__, programs)


def test_pruning_takes_its_share_from_each_device_and_keeps_programs_with_their_latencies():
    left = prune([task("x"), task("y"), task("x", 100 * LATENCIES, device="b")], 0.45, seed=0)
    assert (count_programs(left[:2]), count_programs(left[2:])) == (440, 220)
    np.testing.assert_allclose(left[0].best / left[0].labels, LATENCIES[left[0].all_features()], rtol=1e-5)


def test_a_task_far_below_its_kinds_flops_loses_more_and_a_slow_kind_does_not():
    tasks = [task("fast"), task("slow", 256 * LATENCIES), task("pool", 256 * LATENCIES, operator="pool")]
    fast, slow, pool = (len(each.labels) for each in prune(tasks, 0.6, seed=0))
    assert fast == pytest.approx(pool, rel=0.2)
    assert slow < fast / 2


def test_a_crowd_of_like_latencies_is_thinned_first():
    (left,) = prune([task("x", np.concatenate([LATENCIES[40::9], np.linspace(1, 1.05, 360)]))], 0.45, seed=0)
    assert set(range(40)) - set(left.all_features()) == set()


def test_pruning_everything_is_refused():
    with pytest.raises(InputError, match="smaller --prune-share"):
        prune([task("x", LATENCIES[:3])], 0.9, seed=0)


def test_within_a_task_a_repeated_program_stays_on_one_side_and_only_the_pool_judges():
    (learned,), (held_out,) = split([task("x", programs=np.arange(400) % 200)], "within_task", seed=0)
    assert len(learned.labels) == 300
    assert sorted(held_out.all_features()) == sorted(set(range(128)) - set(learned.all_features()))


def test_a_task_is_held_out_on_every_device_under_any_key():
    tasks = [task(f"{device}{n}", device=device, fingerprint=str(n)) for device in "ab" for n in range(8)]
    learned, held_out = ({each.group.fingerprint for each in part} for part in split(tasks, "by_task", seed=0))
    assert (len(learned), len(held_out), learned & held_out) == (6, 2, set())


def test_by_target_holds_out_the_last_device_and_needs_two():
    tasks = [task("x", device=device) for device in "bca"]
    assert [[each.group.device.name for each in part] for part in split(tasks, "by_target", 0)] == [["b", "c"], ["a"]]
    with pytest.raises(InputError, match="two devices"):
        split(tasks[:1], "by_target", seed=0)


def test_the_command_trains_on_one_device_and_is_judged_on_the_other(made_up_gpus):
    logs = [f"{name}={made_up_gpus / name / '00.json'}" for name in ("wide", "slim")]
    done = run("tkd_host", "eval", "tiles", "--prune", *logs, "--split", "by_target", "--json")
    assert "kept 28 of 50 records" in done.stderr
    assert json.loads(done.stdout)["pairwise"] < 0.45  # they like opposite blocks


def test_a_last_device_with_nothing_to_rank_is_refused_and_not_replaced(made_up_gpus, tmp_path):
    (tmp_path / "one").write_text((made_up_gpus / "slim" / "00.json").read_text().splitlines()[0])
    logs = [*(f"{name}={made_up_gpus / name / '00.json'}" for name in ("wide", "slim")), f"nano={tmp_path / 'one'}"]
    with pytest.raises(InputError, match="nano, has no task"):
        tkd_host.evaluate("tiles", logs, split="by_target")
    with pytest.raises(InputError, match="nano, has no task"):
        tkd_host.train(logs, tmp_path / "model", transfer="multitask")
