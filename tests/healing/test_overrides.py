"""What the branches of a trial share."""

from harness.data.weighing import AS_A_SUM
from harness.healing.overrides import Overrides


def test_a_split_that_a_dropped_branch_has_found_keeps_its_weighing():
    run = Overrides()
    branch = run.fork(0, lr_scale=0.1)
    branch.size_limits[5], branch.weighing = 8, AS_A_SUM
    assert (run.size_limits, run.weighing, run.lr_scale(5)) == ({5: 8}, AS_A_SUM, 1)
