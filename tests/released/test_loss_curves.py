"""A new run of each recipe learns as it did in the release."""

import pytest

from tests.released.comparing import RECIPES_TO_TRAIN, assert_matches
from tests.released.scenarios import V1, loss_curve, read_json

CURVES = read_json(V1 / "loss_curves.json")


@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_the_losses_are_those_of_the_release(recipe):
    assert_matches(loss_curve(recipe), CURVES[recipe])
