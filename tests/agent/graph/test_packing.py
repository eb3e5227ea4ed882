import numpy as np
import pytest

from tkd_agent.graph.packing import Layout


def test_a_layout_splits_and_reorders_the_axes():
    weights = np.arange(6 * 8).reshape(6, 8)
    packed = Layout(shape=(2, 1, 6, 4), strides=(4, 0, 8, 1)).packed(weights)
    assert np.array_equal(packed, [weights[:, :4], weights[:, 4:]])


def test_a_layout_that_would_repeat_an_element_is_refused():
    with pytest.raises(ValueError, match="no reordering"):
        Layout(shape=(2, 6, 4), strides=(2, 8, 1)).validate(48)
