"""What defines continual distillation, Moses and multi-task learning. The two made-up GPUs like opposite blocks."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

import tkd_host
from tkd_core.costmodel import metrics
from tkd_host.data.examples import measured_examples
from tkd_host.data.logs import stream_records
from tkd_host.learning import recipes, transfer
from tkd_host.learning.architectures import TEACHERS, teacher_architecture
from tkd_host.learning.methods import METHODS, continual, moses, multitask
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.storage import digest, load_model, read_model, to_bundle
from tkd_host.learning.training import TrainingRun


def go_on(_):
    return True


def tau(model, examples):
    return metrics.evaluate_scores((model.score(task.all_features()), 1 / task.labels) for task in examples).tau


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.fixture(scope="module")
def move(made_up_gpus):
    """From a V100 that likes wide blocks to a Nano that likes slim ones."""
    old, new = (
        list(stream_records(f"{name}={made_up_gpus / log}")) for name, log in (("v100", "wide"), ("nano", "slim"))
    )
    start = transfer.new_model(replace(teacher_architecture("tiles", "gpu"), members=2), "gpu", 0)
    source, target = (measured_examples(records, start.info) for records in (old, new))
    teacher = transfer.from_scratch(start, source, 0).run()
    return SimpleNamespace(teacher=teacher, source=source, target=target, new=new, pool=Pool.of(new, teacher.info))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("arch", ["tkd", "tlp", "mamba", "bilstm"])
def test_every_method_takes_every_network_and_leaves_its_teacher_alone(few_records, name, arch, monkeypatch):
    monkeypatch.setattr(continual, "_PAIRS", 2)
    teacher, records = transfer.new_model(replace(TEACHERS[arch], width=16), "cpu", 0), few_records[:30]
    before, examples = digest(teacher), measured_examples(records, teacher.info)
    adapted = METHODS[name](teacher, examples, Pool.of(records, teacher.info), 0, lambda done: done < 0.01)
    assert digest(teacher) == before == adapted.info.parent != digest(adapted)
    assert (type(adapted), flat(adapted).shape) == (type(teacher), flat(teacher).shape)


def test_the_column_starts_as_the_base_which_stays_frozen_and_is_heard(move):
    training, features = continual.progress(move.teacher, move.target, 0), move.target[0].all_features()
    assert training.model.score(features) == pytest.approx(move.teacher.score(features))
    column = training.run()
    assert digest(column.base) == digest(move.teacher) != digest(column.column)
    assert column.score(features) != pytest.approx(column.column.score(features), abs=1e-3)


def test_consolidation_holds_the_weights_that_mattered(move):
    importance, moved = continual.importance(move.teacher, move.pool.earlier, 0), []
    recipe = dataclasses.replace(recipes.compress(move.teacher.info.architecture), steps=40)
    for strength in (0, 100):
        model = copy.deepcopy(move.teacher)
        TrainingRun(continual.Elastic(model, strength * importance), move.target, recipe, None, 0).run()
        moved.append((flat(model) - flat(move.teacher))[importance > importance.quantile(0.99)].abs().mean())
    assert moved[1] < moved[0] / 3


def test_a_folded_device_is_learned_and_the_earlier_one_kept_without_its_records(move):
    folded = load_model(to_bundle(continual.adapt(move.teacher, move.target, move.pool, 0, go_on)), "folded")
    tuned = transfer.update(move.teacher, move.target, 0).run()
    assert tau(folded, move.target) > tau(move.teacher, move.target) + 0.3
    assert tau(folded, move.source) > tau(tuned, move.source) + 0.3
    assert [device.multiprocessors for device in folded.info.hardware] == [1, 80]


def test_a_model_file_that_only_names_its_devices_recalls_them_from_the_table(move):
    earlier = Pool.of(move.new, replace(move.teacher.info, hardware=())).earlier
    assert {task.group.device.multiprocessors for task in earlier} == {80}


def test_another_device_of_the_same_name_is_still_recalled(move):
    namesakes = [dataclasses.replace(record, device=replace(record.device, name="v100")) for record in move.new]
    assert {task.group.device.multiprocessors for task in Pool.of(namesakes, move.teacher.info).earlier} == {80}


def test_only_a_device_that_the_features_tell_apart_is_rehearsed(move):
    twin = replace(move.teacher.info, devices=("twin",), hardware=(replace(move.new[0].device, name="twin"),))
    assert (len(move.pool.distinguishable), Pool.of(move.new, twin).distinguishable) == (12, [])


def test_moses_trains_the_winning_half_and_the_rest_only_decays(move):
    training = transfer.update(move.teacher, move.target, 0)
    wins = torch.cat([part.flatten() for part in moses.draw_ticket(training)])
    before, after = flat(move.teacher), flat(moses.adapt(move.teacher, move.target, move.pool, 0, go_on))
    merits = (before * torch.cat([gradient.flatten() for gradient in training.gradients(8)])).abs()
    assert wins.float().mean() == pytest.approx(0.5, abs=0.01)
    assert merits[wins].min() > merits[~wins].max()
    assert torch.allclose(after[~wins], before[~wins] * (1 - moses.DECAY) ** training.recipe.steps, rtol=1e-4)
    assert (after - before)[wins].abs().median() > 1e-3


def test_the_critic_descends_its_error_and_the_model_climbs_it(move):
    features = torch.from_numpy(move.target[0].all_features())
    with transfer.seeded(0):
        opposed = moses.Opposed(copy.deepcopy(move.teacher), torch.randn(20, 64))
    for part, sign in ((opposed.critic, -1), (opposed.model, 1)):
        opposed.zero_grad()
        (before := opposed.trace(features).penalty).backward()
        torch.optim.SGD(part.parameters(), lr=0.5).step()
        assert (opposed.trace(features).penalty - before).sign() == sign


def test_heads_share_one_trunk_and_each_learns_its_own_device(move):
    blind = [task._replace(features=same.features) for task, same in zip(move.target, move.source)]
    training = transfer.from_scratch(move.teacher, move.source + blind, 0)
    heads = multitask.jointly(training, blind[0].group.device).run()
    (other,) = heads.others
    assert other.blocks is heads.main.blocks and other.head is not heads.main.head
    assert tau(heads.main, blind) > 0.6 and tau(other, move.source) > 0.6 > tau(heads.main, move.source)


def test_multitask_training_keeps_the_last_devices_head(made_up_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("tkd_host.learning.checkpoint.SECONDS", 0.5)
    wide, slim = (f"{name}={made_up_gpus / name / '00.json'}" for name in ("wide", "slim"))
    tkd_host.train([wide, slim], tmp_path / "model.onnx", transfer="multitask")
    assert (
        tkd_host.evaluate(tmp_path / "model.onnx", slim).tau
        > 0.6
        > tkd_host.evaluate(tmp_path / "model.onnx", wide).tau
    )
    assert read_model(tmp_path / "model.onnx").info.devices == ("slim", "wide")
