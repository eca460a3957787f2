"""What no other device has: cuDNN's CTC, torch's count of syncs, and NCCL."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import harness
from harness.numerics.kernels import KernelLog
from tests import helpers
from tests.helpers import ROOT, TINY_SPEECH, Blobs, fit, log_of

pytestmark = pytest.mark.only_on("cuda")


def ctc(targets, frames, backend, **options):
    """The kernel that ran, the losses and their gradient."""
    logits = torch.randn(600, len(targets), 6, generator=torch.Generator().manual_seed(0))
    logits, kernels = logits.to("cpu" if backend is None else "cuda").requires_grad_(), KernelLog()
    flat = torch.tensor([label for target in targets for label in target])
    with kernels.active():
        losses = harness.ctc_loss(
            logits,
            flat,
            frames,
            list(map(len, targets)),
            0,
            "none",
            backend=backend or "native",
            **options,
        )
    return kernels.last, losses.cpu(), torch.autograd.grad(losses.sum(), logits)[0].cpu()


@pytest.mark.parametrize(
    ("targets", "frames", "kernel"),
    [
        ([[1, 2, 2], [3]], [600, 600], "cuDNN"),
        ([[1, 2, 2], [3]], [40, 7], "cuDNN"),
        ([[1, 1, 1], [3]], [4, 7], "cuDNN"),  # The first is infeasible by its repeats alone.
        ([[], [3]], [9, 7], "native"),
        ([[1, 2] * 128, [3]], [600, 7], "native"),
    ],
)
def test_each_ctc_kernel_gives_the_cpus_values_and_gradients(targets, frames, kernel):
    _, *on_cpu = ctc(targets, frames, None)
    for backend, expected in (("auto", kernel), ("native", "native")):
        ran, *on_gpu = ctc(targets, frames, backend)
        assert ran == expected
        torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=1e-3)
    if kernel == "native":
        with pytest.raises(harness.InputError, match="cuDNN CTC kernel cannot run"):
            ctc(targets, frames, "cudnn")


def test_a_healthy_step_waits_for_the_device_once():
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def loss(model, batch):
            counts.append(sum("synchroniz" in str(w.message) for w in caught))
            return helpers.loss_fn(model, batch)

        torch.cuda.set_sync_debug_mode("warn")
        try:
            fit(loss, Blobs(), device="cuda", max_steps=99)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert counts[96] - counts[66] == 30  # The checks for mistakes read the first steps' data.


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_heal_as_one_over_nccl():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = [*TINY_SPEECH, "trainer.max_steps=60", "drill=three_faults", "drill.rank=1"]
    subprocess.run([*command, ROOT / "train.py", *options, "hydra.run.dir=run"], check=True)
    assert {incident["rank"] for incident in log_of(Path("run"), "incidents")} == {1}
