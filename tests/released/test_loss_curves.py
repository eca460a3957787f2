"""A new run of each recipe, with the settings of the release, learns as it did there."""

import pytest

from tests.released.comparing import (
    FORMER_START,
    FORMER_TRAINING,
    RECIPES_TO_TRAIN,
    assert_matches,
)
from tests.released.scenarios import V1, loss_curve, read_json

CURVES = read_json(V1 / "loss_curves.json")


@pytest.mark.one_in(3)
@pytest.mark.parametrize("recipe", RECIPES_TO_TRAIN)
def test_the_losses_are_those_of_the_release(recipe):
    former = *FORMER_START.get(recipe, ()), *FORMER_TRAINING[recipe]
    assert_matches(loss_curve(recipe, *former), CURVES[recipe])
