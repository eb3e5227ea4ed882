from types import SimpleNamespace

import pytest

from tkd_agent.jobs.shipping import choose_library
from tkd_agent.verify.compare import Comparison, Verdict


@pytest.mark.parametrize("converged", [False, True])
def test_more_minutes_are_advised_only_if_the_search_would_use_them(converged):
    comparison, notes = Comparison(3.0, "CPU", [Verdict(1.0, 0.0, None), Verdict(2.0, 0.0, None)]), []
    assert choose_library(SimpleNamespace(name="model"), comparison, notes.append, converged) == 0
    (note,) = notes
    assert "is slower" in note
    assert ("more --minutes" in note) != converged
