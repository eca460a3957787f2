import socket

import pytest

from harness.distributed import DistContext
from harness.healing.machines import Pace
from harness.healing.scales import TREND_STEPS
from harness.step.result import StepResult
from tests.distributed import machine_scenarios
from tests.distributed.launching import Launch, by_rank, torchrun
from tests.helpers import log_of, strict_json

pytestmark = pytest.mark.further

MACHINE = f"{socket.gethostname()}, cpu"


@pytest.fixture(scope="session")
def machines(tmp_path_factory):
    return Launch(tmp_path_factory, machine_scenarios)


@pytest.mark.parametrize(("rank", "bit", "where"), machine_scenarios.FLIPS)
def test_a_flipped_bit_is_found_named_and_healed(rank, bit, where, machines):
    run = machines(f"{rank}-{bit}-{where}")
    (incident,) = log_of(run["run_dir"], "incidents")
    assert (incident["cause"], incident["rank"]) == ("corrupt_state", rank)
    assert run["weights_sha256"] == machines("clean")["weights_sha256"]
    if bit < 30:  # That one makes the weight so large that its step fails.
        assert "0.weight differs" in incident["message"]
        assert MACHINE in incident["message"]


def test_of_three_ranks_the_two_that_agree_outvote_the_third():
    assert torchrun(machine_scenarios.__file__, ranks=3) == [0]
    clean, healed = by_rank()[0].values()
    (incident,) = log_of(healed["run_dir"], "incidents")
    assert (incident["rank"], healed["weights_sha256"]) == (2, clean["weights_sha256"])


def test_replicas_that_differ_by_design_get_a_warning_and_no_verdict(machines):
    run = machines.ranks[0]["noisy"]
    assert (run["status"], run["incidents"]) == ("completed", {})
    assert sum("They differ in a replay too" in text for text in run["warnings"]) == 1


@pytest.mark.parametrize("name", ["kernel", "copy"])
def test_a_fault_that_stays_with_a_rank_costs_no_sample_and_no_cut(name, machines, engine):
    run = machines(f"{name} {engine == 'fsdp'}")
    assert (set(run["incidents"]), run["quarantined"], run["lr_scale"]) == ({"bad_machine"}, 0, 1)
    for incident in log_of(run["run_dir"], "incidents"):
        assert f"only on rank 1 ({MACHINE})" in incident["message"]
    final, clean = (log_of(each["run_dir"], "metrics")[-1] for each in (run, machines("clean")))
    assert final["loss"] == pytest.approx(clean["loss"], rel=0.1)


def test_a_machine_that_keeps_failing_stops_the_run_by_name(machines, engine):
    folder = machines.folder / f"broken {engine == 'fsdp'}"
    manifest = strict_json((folder / "postmortem/bundle.json").read_text())
    assert (manifest["cause"], manifest["rank"], manifest["suspects"]) == ("bad_machine", 1, [])
    assert f"rank 1 ({MACHINE})" in manifest["reason"]
    assert {row["cause"] for row in log_of(folder, "incidents")} == {"bad_machine", "unhealable"}


def test_the_slowest_rank_is_named(machines):
    assert any(f"rank 1 ({MACHINE}) was the slowest" in t for t in machines("slow")["warnings"])


@pytest.mark.parametrize(
    ("seconds", "is_named"),
    [
        (lambda step: [1, 1, 1.5], True),
        (lambda step: [1, 1, 1.1], False),
        (lambda step: [0.001, 0.001, 0.005], False),
        (lambda step: [1, 1 + step % 3, 1.5], False),
    ],
)
def test_a_rank_is_slow_only_by_a_margin_and_nearly_always(seconds, is_named):
    pace = Pace(DistContext(machines=["a", "b", "c"]))
    said = [pace.observe(StepResult(step, seconds=seconds(step))) for step in range(TREND_STEPS)]
    assert ["rank 2 (c)" in text for text in filter(None, said)] == [True] * is_named
