"""Everything that needs a CUDA device: `make test ARGS="-m gpu"`."""

import multiprocessing
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import harness
from harness import nest
from harness.numerics.kernels import KernelLog
from tests import helpers
from tests.helpers import ROOT, TINY_SPEECH, Blobs, fit, log_of, make_model, on_calls, summary_of

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fault", [helpers.nan_weight, helpers.nan_gradient])
def test_a_replay_draws_the_same_dropout_in_every_precision(precision, fault):
    clean = fit(device="cuda", precision=precision)
    healed = fit(on_calls({91}, fault), device="cuda", precision=precision)
    assert log_of(clean, "metrics")[-1]["loss"] < 0.8
    if precision == "fp16" and fault is helpers.nan_gradient:  # It may pass for an overflow.
        assert healed.overflows + len(healed.incidents) > 0
    else:
        assert (healed.status, healed.weights_sha256) == ("healed", clean.weights_sha256)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_speech_recipe_heals_in_half_precision(precision):
    from harness.cli import main

    options = [*TINY_SPEECH, "trainer.max_steps=60", f"trainer.precision={precision}"]
    assert main(["train", *options, "drill=three_faults", "hydra.run.dir=run"]) == 0
    assert set(summary_of("run")["incidents"]) == {"bad_sample", "corrupt_state", "out_of_memory"}


def test_a_real_lack_of_memory_splits_the_batch():
    per_sample = torch.cuda.mem_get_info()[0] // 12

    def greedy(model, batch):
        ballast = torch.empty(per_sample * len(batch[0]), dtype=torch.uint8, device="cuda")
        return helpers.loss_fn(model, batch) + 0 * ballast[0]

    run = fit(greedy, device="cuda", max_steps=20)
    torch.cuda.empty_cache()
    assert (run.steps, run.incidents, run.quarantined) == (20, {"out_of_memory": 1}, 0)


def asserting(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1] + 100)


def run_into_a_device_assert():
    fit(on_calls({91}, asserting), device="cuda", precision="fp32", run_dir="run")


def test_a_device_assert_leaves_a_postmortem_and_a_run_that_resumes():
    process = multiprocessing.get_context("spawn").Process(target=run_into_a_device_assert)
    process.start()
    process.join(300)
    assert "device-side assert" in summary_of("run")["error"]
    assert harness.replay("run", make_model(), asserting).observed.startswith("IndexError")
    resumed = fit(device="cuda", precision="fp32", resume="run")
    assert resumed.weights_sha256 == fit(device="cuda", precision="fp32").weights_sha256


def test_snapshots_are_in_pinned_host_memory():
    weights = make_model().cuda().state_dict()
    copied = nest.host_copy(weights)
    assert all(tensor.is_pinned() for tensor in copied.values())
    torch.testing.assert_close(copied, weights, check_device=False)


def test_a_healthy_step_waits_for_the_device_once():
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def loss(model, batch):
            counts.append(sum("synchroniz" in str(w.message) for w in caught))
            return helpers.loss_fn(model, batch)

        torch.cuda.set_sync_debug_mode("warn")
        try:
            fit(loss, Blobs(), device="cuda", max_steps=40)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert counts[35] - counts[5] == 30


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_heal_as_one_over_nccl():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = [*TINY_SPEECH, "trainer.max_steps=60", "drill=three_faults", "drill.rank=1"]
    subprocess.run([*command, ROOT / "train.py", *options, "hydra.run.dir=run"], check=True)
    assert {incident["rank"] for incident in log_of(Path("run"), "incidents")} == {1}
