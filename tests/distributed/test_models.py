"""Two ranks train what one process trains with the doubled batch, whatever the model is like."""

import pytest

from tests.distributed import model_scenarios
from tests.distributed.conftest import skip_without_sharding
from tests.distributed.launching import Launch

CASES = [(engine, each) for engine, all_ in model_scenarios.MODELS.items() for each in all_]


@pytest.mark.one_in(17)
@pytest.mark.parametrize(("name", "function"), CASES)
def test_the_weights_are_those_of_one_process(name, function, tmp_path_factory):
    if name == "fsdp":
        skip_without_sharding()
    launch, alone = Launch(tmp_path_factory, model_scenarios, name), function(16)
    run = launch(function.__name__)
    assert run["weights"] == pytest.approx(alone["weights"], abs=5e-5)
    faults = {"transient": 1} if function is model_scenarios.a_sync_batchnorm_layer else {}
    assert run["incidents"] == alone["incidents"] | faults
    assert run.get("later") == launch.ranks[1][function.__name__].get("later")


def test_a_healthy_step_sends_gradients_during_its_backward_pass_and_then_votes_once(
    tmp_path_factory,
):
    steps = Launch(tmp_path_factory, model_scenarios, "ddp")("collectives")["steps"]
    early, late = ["all_reduce", "all_reduce"], ["all_reduce", "all_to_all_single"]
    assert steps == [[*early, "first layer", *late]] * 7
