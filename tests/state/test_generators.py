import numpy as np
import pytest
import torch

from harness.state.generators import RandomState

DRAWS = [np.random.rand, np.random.randn, lambda: np.random.rand(312), lambda: np.random.seed(5)]


@pytest.mark.parametrize("draw", DRAWS, ids=["one", "cached normal", "a whole key", "seeding"])
def test_every_change_of_numpys_generator_is_seen(draw):
    random = RandomState(torch.device("cpu"))
    for _ in range(4):
        random.state_dict()
        draw()
        np.testing.assert_equal(random.state_dict()["host"][1], np.random.get_state())
