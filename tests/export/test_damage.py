"""A damaged cost model, in either format, loads as a working one or is refused in one line."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError
from tkd_host.learning.storage import load_model, to_safetensors

BUNDLE = SHIPPED_STUDENTS["cpu"].read_bytes()
FILES = {"bundle": BUNDLE, "safetensors": to_safetensors(load_model(BUNDLE, "shipped"))}


@pytest.mark.parametrize("kind", FILES)
@settings(max_examples=100)
@given(data=st.data())
def test_damage_is_refused_or_harmless(few_records, kind, data):
    content = FILES[kind]
    described = content.index(b"architecture")  # most of a file is weights, where damage is least telling
    place = data.draw(
        st.integers(0, 9000) | st.integers(described - 20, described + 250) | st.integers(0, len(content))
    )
    noise = data.draw(st.binary(min_size=1, max_size=3) | st.sampled_from([b"0", b"-1", b"9", b"[]"]))
    damaged = content[:place] + noise + content[place + len(noise) :] * data.draw(st.sampled_from([1, 1, 1, 0]))
    schedules, device = [few_records[0].schedule], few_records[0].device
    with suppress(InputError):
        model = load_model(damaged, "damaged")
        assert model.score(model.info.featurize(schedules, device)).shape == (1,)
    with suppress(InputError):
        assert np.isfinite(Predictor(damaged).score(schedules, device)).all()
