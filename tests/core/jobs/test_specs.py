import numpy as np
import pytest

from tkd_core.errors import InputError
from tkd_core.jobs.specs import TuneJob, make_job


def test_numpy_numbers_and_whole_floats_are_taken():
    job = make_job(TuneJob, names=["m"], shapes={"x": tuple(np.array([2, 4])), "y": np.array([3])}, trials=1e2)
    assert job == TuneJob(names=("m",), shapes={"x": (2, 4), "y": (3,)}, trials=100)


@pytest.mark.parametrize("fields", [{"shapes": {"x": (-1, 4)}}, {"trials": 1.5}, {"threads": object()}, {"seed": -1}])
def test_a_wrong_argument_is_bad_input(fields):
    with pytest.raises(InputError):
        make_job(TuneJob, names=["m"], **fields)
