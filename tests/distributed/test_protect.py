import pytest

from tests.distributed import protect_scenarios
from tests.distributed.launching import Launch
from tests.helpers import log_of

pytestmark = pytest.mark.further


@pytest.fixture(scope="session")
def loops(tmp_path_factory):
    return Launch(tmp_path_factory, protect_scenarios)


@pytest.mark.parametrize(
    ("name", "stock", "incidents"),
    [
        *[(name, "stock", {}) for name in ("healthy", "resumed")],
        *[(name, "stock", {cause: 1}) for name, (_, cause) in protect_scenarios.FAULTS.items()],
        ("accumulating", "stock, accumulating", {}),
        ("GAN", "stock GAN", {"transient": 1}),
    ],
)
def test_the_weights_and_each_ranks_loss_are_the_stock_loops(name, stock, incidents, loops):
    assert loops(name)["incidents"] == incidents
    assert loops(name)["weights_sha256"] == loops(stock)["weights_sha256"]
    assert [own[name]["last"] for own in loops.ranks] == [own[stock]["last"] for own in loops.ranks]


def test_a_bad_sample_is_named_with_its_rank(loops):
    (row,) = log_of(loops("bad sample")["run_dir"], "quarantine")
    assert row["id"] == "call 20 of rank 1, row 5"


def test_a_step_that_skips_backward_on_one_rank_is_told_so(loops):
    assert all("Call backward on all" in own["skips"]["error"] for own in loops.ranks)
