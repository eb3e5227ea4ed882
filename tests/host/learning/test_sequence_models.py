"""What defines the Mamba, BiLSTM and TLP cost models."""

import itertools
import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tkd_core.costmodel.metrics import evaluate_scores
from tkd_core.features import hardware, primitives
from tkd_host.data.examples import measured_examples
from tkd_host.learning import transfer
from tkd_host.learning.architectures import TEACHERS, layers, tlp
from tkd_host.learning.architectures.bilstm import _Bidirectional, _reversal
from tkd_host.learning.architectures.mamba import selective_scan
from tkd_host.learning.losses import root_mean_square_error
from tkd_host.learning.transfer import new_model, seeded


def test_tlp_learns_from_distinct_rows_what_it_would_from_all(few_records, monkeypatch):
    model = new_model(TEACHERS["tlp"], "cpu", seed=0).double()
    features = torch.from_numpy(measured_examples(few_records, model.info)[0].all_features()).double()
    assert len(layers.distinct_rows(features)[0]) < features.any(2).sum() / 2

    def scores_and_gradients():
        scores = model(features)
        return scores, *torch.autograd.grad(scores.square().sum(), list(model.parameters()))

    shared = scores_and_gradients()
    monkeypatch.setattr(tlp, "distinct_rows", lambda rows: (rows, layers.unchanged))
    torch.testing.assert_close(shared, scores_and_gradients())


def test_the_scan_matches_a_plain_loop():
    with seeded(0):
        (signal, step), (write, read), decay = torch.rand(2, 2, 6, 3), torch.randn(2, 2, 6, 4), -torch.rand(4, 3)
    expected = np.zeros(signal.shape)
    for program, channel, slot in itertools.product(range(2), range(3), range(4)):
        state = 0.0
        for row in range(6):
            size, value = step[program, row, channel].item(), signal[program, row, channel].item()
            state = math.exp(size * decay[slot, channel]) * state + size * write[program, row, slot].item() * value
            expected[program, row, channel] += read[program, row, slot].item() * state
    np.testing.assert_allclose(selective_scan(signal, step, decay, write, read), expected, atol=1e-5)


def test_mamba_has_the_published_size_and_looks_only_backwards():
    model = new_model(TEACHERS["mamba"], "gpu", seed=0)
    assert sum(map(torch.numel, model.parameters())) == pytest.approx(90_000, rel=0.01)
    features = torch.ones(2, 12, 22)
    features[1, 3] = 4
    differs = model.encode(features).diff(dim=0)[0].abs().amax(1) > 1e-6
    assert differs.tolist() == [False] * 3 + [True] * 9  # further than the window of four reaches


def test_each_layer_is_torchs_bidirectional_lstm_whatever_the_padding():
    with seeded(0):
        ours, theirs, rows = (
            _Bidirectional(8),
            torch.nn.LSTM(8, 4, batch_first=True, bidirectional=True),
            torch.randn(2, 5, 8),
        )
    backwards = {f"{name}_reverse": weight for name, weight in ours.backwards.state_dict().items()}
    theirs.load_state_dict({**ours.forwards.state_dict(), **backwards})
    found = ours(rows, _reversal(torch.tensor([[1.0] * 5, [1, 1, 1, 0, 0]])))
    for program, length in enumerate((5, 3)):
        assert torch.allclose(found[program, :length], theirs(rows[program, :length])[0], atol=1e-6)


def test_the_bilstm_reads_the_hardware_and_learns_by_rmse(few_records):
    model, device = new_model(TEACHERS["bilstm"], "cpu", seed=0), few_records[0].device
    schedules, larger = [record.schedule for record in few_records[:4]], replace(device, cores=64)
    assert np.array_equal(*(primitives.extract(schedules, each) for each in (device, larger)))
    assert not np.allclose(*(model.score(hardware.extract(schedules, each)) for each in (device, larger)))

    recipe = transfer.from_scratch(model, measured_examples(few_records, model.info), 0).recipe
    assert (recipe.rmse, recipe.ranking, recipe.regression) == (1, 0, 0)
    scores, labels, real = torch.tensor([[[0.7, 0.9, 5.0]], [[1.0, 0.5, 0.0]], [[1, 1, 0]]])
    assert root_mean_square_error(scores, labels, real).item() == pytest.approx(math.sqrt((0.09 + 0.16) / 2))


@pytest.mark.parametrize("arch", ["mamba", "bilstm"])
def test_it_learns_to_rank(few_records, arch):
    start = new_model(replace(TEACHERS[arch], width=32), "cpu", seed=0)
    examples = measured_examples(few_records[:48], start.info)
    models = start, transfer.from_scratch(start, examples, 0).run()
    before, after = (
        evaluate_scores((model.score(task.all_features()), 1 / task.labels) for task in examples) for model in models
    )
    assert after.tau > max(before.tau, 0) + 0.2
