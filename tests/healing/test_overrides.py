"""What the branches of a trial share."""

from harness.data.weighing import AS_A_SUM, BY_SAMPLES
from harness.healing.overrides import Overrides


def test_a_split_that_a_dropped_branch_has_found_keeps_its_weighing():
    run = Overrides()
    branch = run.fork(0, lr_scale=0.1)
    branch.size_limits[5], branch.weighing = 8, AS_A_SUM
    assert (run.size_limits, run.weighing, run.lr_scale(5)) == ({5: 8}, AS_A_SUM, 1)


def test_a_weighing_that_is_only_tried_stays_out_of_the_run():
    run = Overrides()
    run.weighing = AS_A_SUM
    assert (run.trying(BY_SAMPLES).weighing, run.trying(None).weighing) == (BY_SAMPLES, None)
    assert run.weighing == AS_A_SUM
