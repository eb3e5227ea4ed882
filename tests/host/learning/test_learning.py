import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tkd_core.costmodel.metrics import evaluate
from tkd_core.errors import InputError
from tkd_core.records.logs import by_task
from tkd_host.data.examples import measured_examples
from tkd_host.learning import transfer
from tkd_host.learning.architectures import TEACHERS, teacher_architecture
from tkd_host.learning.losses import attention_distance, attention_map, lambda_rank, offset_error
from tkd_host.learning.recipes import TrainingRecipe
from tkd_host.learning.storage import digest, load_model, to_safetensors
from tkd_host.learning.training import _Objective
from tkd_host.learning.transfer import cut_down, new_model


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
    assert lambda_rank(torch.tensor(scores), torch.tensor(labels), torch.ones(3)).item() == pytest.approx(expected)


@pytest.mark.parametrize("loss", [lambda_rank, offset_error])
def test_padding_a_list_changes_no_loss(loss):
    scores, labels, real = torch.tensor([[0.3, 1.2, -0.5, 9.0], [1.0, 0.5, 0.25, 0.0], [1, 1, 1, 0]])
    assert loss(scores, labels, real).item() == pytest.approx(loss(scores[:3], labels[:3], real[:3]).item())


def test_an_attention_map_is_the_unit_sum_of_squares():
    rows = torch.tensor([[[1.0, 2.0], [math.sqrt(2), 0.0]]])
    assert attention_map(rows).tolist() == [pytest.approx([0.6, 0.8])]
    assert attention_distance(rows * 5, rows).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("arch", TEACHERS)
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_padding_changes_no_score_and_a_student_is_smaller(arch, kind):
    teacher = new_model(teacher_architecture(arch, kind), kind, seed=0)
    features = torch.rand(5, 2, teacher.info.input_shape[-1])
    assert torch.allclose(teacher(features), teacher(torch.cat([features, 0 * features], dim=1)), atol=1e-5)
    assert sum(map(torch.numel, cut_down(teacher).parameters())) < sum(map(torch.numel, teacher.parameters()))


@pytest.mark.parametrize("arch", TEACHERS)
def test_a_loss_makes_no_tensor_off_its_models_device(arch):
    """Torch's `meta` device computes nothing, but refuses a CPU tensor as a GPU would."""
    teacher = new_model(teacher_architecture(arch, "gpu"), "gpu", seed=0)
    objective = _Objective(cut_down(teacher), teacher, TrainingRecipe(1, 1.0, regression=1.0, imitation=1.0)).to("meta")
    batch = torch.ones(6, *teacher.info.input_shape), torch.ones(2, 3), torch.arange(6).reshape(2, 3)
    assert objective(*(tensor.to("meta") for tensor in batch)).is_meta


def test_a_crowded_band_of_latency_is_drawn_less_often(few_records):
    crowded = [replace(record, latency=1.0 if n else 8.0) for n, record in enumerate(few_records[:24])]
    (task,) = measured_examples(crowded, new_model(TEACHERS["tiles"], "cpu", seed=0).info)
    rng = np.random.default_rng(0)
    assert np.mean([task.draw(4, rng) == 0 for _ in range(200)]) == pytest.approx(1 / (1 + 23**0.25), abs=0.05)


def test_a_teacher_and_its_student_rank_tasks_that_they_never_saw(records):
    groups = by_task(records)
    unseen = [record for group in groups[::4] for record in group]
    seen = [record for n, group in enumerate(groups) if n % 4 for record in group[:20]]
    start = new_model(TEACHERS["tiles"], "cpu", seed=0)
    examples = measured_examples(seen, start.info)
    teacher = transfer.from_scratch(start, examples, seed=0).run()
    student = transfer.from_teacher(teacher, examples, seed=0).run()
    assert evaluate(scorer(teacher), unseen).tau > 0.3
    assert evaluate(scorer(student), unseen).tau > 0.3
    assert sum(map(torch.numel, student.parameters())) < 0.75 * sum(map(torch.numel, teacher.parameters()))
    assert student.info.parent == digest(teacher)
    assert set(student.info.tasks) == {record.task for record in seen}


def test_distilling_keeps_a_student_nearer_its_teacher_than_fine_tuning_does(few_records):
    teacher = new_model(TEACHERS["tiles"], "cpu", seed=0)
    features = torch.from_numpy(teacher.info.featurize([r.schedule for r in few_records], few_records[0].device))
    examples, taught = measured_examples(few_records, teacher.info), teacher.trace(features).layers[0]
    distilled, tuned = (transfer.update(cut_down(teacher), examples, 1, each).run() for each in (teacher, None))
    near, far = (attention_distance(student.trace(features).layers[0], taught) for student in (distilled, tuned))
    assert near < far


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file[:-100], "damaged"),
        (lambda file: file[:-4] + b"\xff\xff\xff\x7f", "damaged"),
        (lambda file: file.replace(b'\\"width\\":64', b'\\"width\\":32'), "damaged"),
        (lambda file: file.replace(b'{\\"version\\":1', b'{\\"version\\":7'), "version 7"),
        (lambda file: file.replace(b"attention", b"telepathy"), "unknown network 'telepathy'"),
        (lambda file: b"\x80\x04pickle", "not a TKD cost model"),
    ],
)
def test_a_damaged_model_file_is_refused(damage, cause):
    model = new_model(TEACHERS["tiles"], "cpu", seed=0)
    assert digest(load_model(to_safetensors(model), "teacher")) == digest(model)
    with pytest.raises(InputError, match=cause):
        load_model(damage(to_safetensors(model)), "teacher")
