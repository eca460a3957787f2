"""The copies of a loop's batches."""

import pytest
import torch

from harness.state.stash import BatchStasher, unstash


def test_a_tensor_that_comes_again_is_kept_once():
    stasher, graph = BatchStasher(), torch.randn(4096, 8).index_fill(0, torch.tensor(3), torch.nan)
    first, second = (stasher.start([graph, torch.full([5], n)])[0] for n in (1.0, 2.0))
    assert first["values"][0] is second["values"][0]
    assert (first["bytes"], second["bytes"]) == (graph.nbytes + 20, 20)
    unstash(first)[0].zero_()
    torch.testing.assert_close(unstash(second), [graph, torch.full([5], 2.0)], equal_nan=True)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.data[123, 5].add_(1),
        lambda x: x.numpy().put(0, -0.0),
        lambda x: x.t_(),
        lambda x: x.resize_(512, 128),
    ],
)
def test_one_that_the_loop_has_changed_is_copied_again(edit):
    stasher, x = BatchStasher(), torch.arange(2.0**16).view(256, 256).clone()
    before, (first, _) = x.clone(), stasher.start(x)
    edit(x)
    for kept, then in (first, before), (stasher.start(x)[0], x):
        assert torch.equal(unstash(kept).view(torch.int32), then.view(torch.int32))
