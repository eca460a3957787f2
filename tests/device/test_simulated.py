"""The simulated device is as strict as it claims. Otherwise the other tests would prove nothing."""

import pytest
import torch
import torch.nn.functional as F

from tests.device.simulated import sim
from tests.helpers import fit, loss_fn

pytestmark = pytest.mark.only_on("sim")


def test_a_tensor_left_on_the_host_is_caught():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weight=torch.ones(4))

    assert fit(loss, max_steps=2).status == "completed"
    with pytest.raises(RuntimeError, match="same device"):
        fit(loss, device="sim", max_steps=2)


def test_it_computes_what_the_cpu_does_but_draws_its_own_numbers():
    values = torch.randn(5, 3)
    assert torch.equal((values.to("sim") @ values.T.to("sim")).cpu(), values @ values.T)
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(3, device="sim"), torch.rand(3, device="sim"))
    assert torch.equal(torch.get_rng_state(), before)


def test_it_counts_reads_and_finishes_a_copy_late():
    ones, reads = torch.ones(3, device="sim"), sim.reads
    copied = ones.to("cpu", non_blocking=True)
    assert (sim.reads, copied.tolist()) != (reads, [1, 1, 1])
    assert (ones.sum().item(), sim.reads, copied.tolist()) == (3, reads + 1, [1, 1, 1])


def test_it_has_a_cap_and_no_float64(memory):
    memory.limit(memory.held() + 1000)
    held = torch.zeros(200, device="sim")
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert len(torch.zeros(200, device="sim")) == 200
    with pytest.raises(TypeError, match="float64"):
        torch.zeros(2, device="sim").double()


def test_a_bad_label_ends_it():
    batch = torch.zeros(2, 4, device="sim"), torch.tensor([0, 9]).to("sim")
    for action in (lambda: loss_fn(torch.nn.Identity(), batch), lambda: batch[0] + 1):
        with pytest.raises(RuntimeError, match="device-side assert"):
            action()
