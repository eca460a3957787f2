"""Two processes under a library's own DistributedDataParallel."""

import pytest

from tests.distributed import trainer_scenarios
from tests.distributed.launching import by_rank, torchrun

pytestmark = pytest.mark.further


def launch(library):
    """The results by name, on which both ranks agree."""
    assert torchrun(trainer_scenarios.__file__, library) == [0]
    first, second = by_rank()
    for results in first, second:
        del results["hopeless"]["sha"]
    assert first == second
    return first


def check_common(results):
    causes = "transient", "transient", "corrupt_state", "out_of_memory", "out_of_memory"
    for accumulate in 1, 2:
        clean, healthy = results[f"stock {accumulate}"]["sha"], results[f"healthy {accumulate}"]
        assert (healthy["sha"], healthy["status"]) == (clean, "completed")
        for name, cause in zip(trainer_scenarios.PASSING, causes, strict=True):
            healed = results[f"{name} {accumulate}"]
            assert (healed["sha"], healed["incidents"]) == (clean, {cause: 1}), name
        assert results[f"NaN loss {accumulate}"]["ranks"] == [1]
        assert results[f"NaN gradient {accumulate}"]["ranks"] == [None]  # It reached both.
        bad = results[f"bad samples {accumulate}"]
        assert (bad["quarantined"], set(bad["incidents"])) == ([3, 77, 150], {"bad_sample"})
    assert results["at the start"]["sha"] == results["stock 1"]["sha"]
    assert results["a rank without samples"]["quarantined"] == [3]
    assert results["high rate"]["lr_scale"] < 0.1
    assert results["hopeless"]["status"] == "failed"


def test_two_processes_heal_together_under_lightning():
    check_common(results := launch("lightning"))
    assert results["GAN"]["sha"] == results["stock GAN"]["sha"]
    assert results["GAN"]["incidents"] == {"transient": 2}
    assert results["GAN with a bad sample"]["quarantined"] == [9]


def test_two_processes_heal_together_under_transformers():
    check_common(results := launch("transformers"))
    clean, healed = results["stock tokens"], results["tokens with a bad sample"]
    assert results["tokens"]["sha"] == clean["sha"]
    assert healed["quarantined"] == [7]
    assert healed["weights"] == pytest.approx(clean["weights"], abs=2e-4)
