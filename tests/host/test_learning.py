import dataclasses
import math

import numpy as np
import pytest
import torch

from tkd_core.errors import InputError
from tkd_core.metrics import evaluate
from tkd_core.records import by_task
from tkd_host.architectures import TEACHERS
from tkd_host.learning.losses import attention_distance, attention_map, lambda_rank
from tkd_host.learning.storage import digest, load_model, to_safetensors
from tkd_host.learning.transfer import cut_down, from_batches, from_logs, new_model


def scorer(model):
    return lambda pool: model.score(model.info.featurize([record.schedule for record in pool], pool[0].device))


def test_lambda_rank_is_the_formula():
    scores, labels, ranks = [0.3, 1.2, -0.5], [1.0, 0.5, 0.25], [2, 1, 3]
    best = sum((2**y - 1) / math.log2(1 + r) for r, y in enumerate(labels, 1))
    expected = -sum(
        abs(1 / math.log2(1 + ranks[i]) - 1 / math.log2(1 + ranks[j]))
        * (2 ** labels[i] - 2 ** labels[j])
        / best
        * math.log2(1 / (1 + math.exp(scores[j] - scores[i])))
        for i, j in [(0, 1), (0, 2), (1, 2)]
    )
    assert lambda_rank(torch.tensor(scores), torch.tensor(labels)).item() == pytest.approx(expected)


def test_an_attention_map_is_the_unit_sum_of_squares():
    rows = torch.tensor([[[1.0, 2.0], [math.sqrt(2), 0.0]]])
    assert attention_map(rows).tolist() == [pytest.approx([0.6, 0.8])]
    assert attention_distance(rows * 5, attention_map(rows)).item() == pytest.approx(0, abs=1e-6)


def test_padding_changes_no_score(few_records):
    model = new_model(TEACHERS["tiles"], "cpu", seed=0)
    features = model.info.featurize([record.schedule for record in few_records], few_records[0].device)
    assert np.allclose(model.score(features), model.score(np.pad(features, [(0, 0), (0, 3), (0, 0)])), atol=1e-5)


def test_a_teacher_and_its_student_rank_tasks_that_they_never_saw(records):
    groups = by_task(records)
    unseen = [record for group in groups[::4] for record in group]
    seen = [record for n, group in enumerate(groups) if n % 4 for record in group[:20]]
    teacher = from_logs(seen, TEACHERS["tiles"], seed=0).run()
    student = from_logs(seen, teacher, seed=0).run()
    assert evaluate(scorer(teacher), unseen).tau > 0.3
    assert evaluate(scorer(student), unseen).tau > 0.3
    assert sum(map(torch.numel, student.parameters())) < 0.75 * sum(map(torch.numel, teacher.parameters()))
    assert student.info.parent == digest(teacher)
    assert set(student.info.tasks) == {record.task for record in seen}


def test_distilling_keeps_a_student_nearer_its_teacher_than_fine_tuning_does(few_records):
    teacher = new_model(TEACHERS["tiles"], "cpu", seed=0)
    features = torch.from_numpy(teacher.info.featurize([r.schedule for r in few_records], few_records[0].device))
    taught, distances = attention_map(teacher.trace(features).encoded), {}
    for transfer in ("distill", "finetune", "scratch"):
        student = from_batches(few_records, cut_down(teacher), teacher, transfer, seed=1).run()
        distances[transfer] = attention_distance(student.trace(features).encoded, taught).item()
    assert distances["distill"] < distances["finetune"] < distances["scratch"]


@pytest.mark.parametrize(
    ("change", "cause"), [({"latency": None}, "no valid measurement"), ({"latency": 1.0}, "different latency")]
)
def test_logs_that_rank_nothing_are_refused(few_records, change, cause):
    with pytest.raises(InputError, match=cause):
        from_logs([dataclasses.replace(record, **change) for record in few_records], TEACHERS["tiles"], seed=0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file[:-100], "damaged"),
        (lambda file: file[:-4] + b"\xff\xff\xff\x7f", "damaged"),
        (lambda file: file.replace(b'\\"width\\":64', b'\\"width\\":32'), "damaged"),
        (lambda file: file.replace(b'{\\"version\\":1', b'{\\"version\\":7'), "version 7"),
        (lambda file: b"\x80\x04pickle", "not a TKD cost model"),
    ],
)
def test_a_damaged_model_file_is_refused(damage, cause):
    model = new_model(TEACHERS["tiles"], "cpu", seed=0)
    assert digest(load_model(to_safetensors(model), "teacher")) == digest(model)
    with pytest.raises(InputError, match=cause):
        load_model(damage(to_safetensors(model)), "teacher")
