"""An error that ends the device's context: the run is saved, and goes on in a new process."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import harness
from harness.cli import main
from harness.step.asserts import HostAsserts
from tests import helpers
from tests.device import losing
from tests.device.simulated import sim
from tests.device.test_loops import own_loop
from tests.device.test_recipes import RECIPES
from tests.distributed.launching import torchrun
from tests.helpers import HANG_S, ROOT, Blobs, fit, log_of, on_calls, strict_json, summary_of, train

pytestmark = pytest.mark.only_on("sim", "cuda")
VISION = [*RECIPES["vision"], "trainer.max_steps=70", "trainer.device=sim"]


def script(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], timeout=HANG_S).returncode


@pytest.mark.further
def test_a_script_resumes_by_itself_and_ends_with_the_clean_weights(device):
    assert script(losing.__file__, device, 1) == 0
    clean = fit(data=losing.marked(), device=device, **losing.OPTIONS)
    (incident,), summary = log_of("run", "incidents"), summary_of("run")
    assert (summary["status"], summary["weights_sha256"]) == ("healed", clean.weights_sha256)
    assert (incident["cause"], incident["step"]) == ("device_lost", 56)
    assert incident["evidence"] == {"batch": list(range(896, 912)), "resumes_from": 50}


@pytest.mark.further
def test_it_gives_up_after_max_crashes(device):
    assert script(losing.__file__, device, 99) == 1
    assert len(list(Path().glob("lost-*"))) == 3
    assert "3 attempts in a row" in summary_of("run")["error"]
    assert 900 in strict_json(Path("run/postmortem/bundle.json").read_text())["batch"][0]


@pytest.mark.further
def test_bad_labels_cost_one_restart_and_are_then_found_as_on_the_cpu(device):
    assert script(losing.__file__, device, "bad_labels") == 0
    assert summary_of("run")["incidents"] == {"device_lost": 1, "bad_sample": 2}
    assert tuple(row["id"] for row in log_of("run", "quarantine")) == losing.BAD
    replayed = harness.replay("run", helpers.make_model(), helpers.loss_fn)
    assert replayed.observed.startswith("IndexError")


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("how", ["alone", "in a sweep", "under torchrun"])
@pytest.mark.further
def test_the_command_resumes_by_itself(how):
    command = ROOT / "train.py", *VISION, "callback=tests.device.losing.callback"
    if how == "under torchrun":
        assert torchrun(*command, PYTHONPATH=os.environ["PYTHONPATH"]) == [0]
    else:
        assert script(*command, *["--multirun"] * (how == "in a sweep")) == 0
    (summary,) = Path("runs").rglob("summary.json")
    assert summary_of(summary.parent)["incidents"] == {"device_lost": 1}
    if how == "alone":
        clean = train(*VISION, device="sim")
        assert summary_of(summary.parent)["weights_sha256"] == clean["weights_sha256"]


def losing_in_a_library(model, batch):
    sim.lost = "CUDA error: an illegal instruction was encountered"
    raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")


@pytest.mark.one_in(2)
@pytest.mark.only_on("sim")
@pytest.mark.parametrize("entry", ["Guard", "protect"])
def test_an_own_loop_is_saved_for_its_next_start(entry):
    with pytest.raises(harness.TrainingFailed, match="illegal instruction"):
        own_loop(entry, "sim", on_calls({55}, losing_in_a_library), steps=60, run_dir="run")
    sim.reset()
    weights, summary = own_loop(entry, "sim", steps=60, run_dir="run", resume=True)
    assert summary.incidents == {"device_lost": 1}
    torch.testing.assert_close(weights, own_loop(None, "sim", steps=60)[0], rtol=0, atol=0)


@pytest.mark.only_on("sim")
def test_a_loss_in_validation_names_no_training_batch():
    def metrics(model, batch):
        losing.lose(batch[0].device)

    _, bundle = helpers.failure_of(device="sim", workers=0, valid=Blobs(8), metrics_fn=metrics)
    assert (bundle["cause"], bundle["batch"], bundle["suspects"]) == ("device_lost", [], [])


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, i: F.cross_entropy(x, i),
        lambda x, i: F.cross_entropy(x[:, :, None, None], i[:, None, None], label_smoothing=0.1),
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: x[:, i],
        lambda x, i: x.index_put((i,), x),
        lambda x, i: x.scatter(1, i[:, None], 1.0),
        lambda x, i: F.binary_cross_entropy(x[0] * i, x[0]),
        lambda x, i: torch.multinomial(x[0] * (2 - i), 2, replacement=True),
    ],
)
def test_what_a_kernel_would_assert_is_raised_on_the_host(operation, device):
    values = torch.full((2, 2), 0.5).to(device)
    with HostAsserts() as asserts:
        operation(values, torch.tensor([0, 1]).to(device))
        assert not asserts.has_caught
        with pytest.raises((IndexError, RuntimeError), match=r"out of|between|probability"):
            operation(values, torch.tensor([0, 7]).to(device))
    assert asserts.has_caught and values.sum().item() == 2


@pytest.mark.only_on("sim")  # `make gpu-check` runs it on a real one.
@pytest.mark.further
def test_the_doctor_passes(capsys):
    assert main(["doctor", "--device", "sim"]) == 0
    assert "resumed in a new process" in capsys.readouterr().out


@pytest.mark.only_on("sim")
def test_no_tensor_is_freed_once_the_device_is_lost():
    pinned = [torch.ones(2).pin_memory()]
    alive = weakref.ref(pinned[0])
    with pytest.raises(harness.TrainingFailed, match="illegal instruction"):
        own_loop("protect", "sim", on_calls({5}, losing_in_a_library))
    pinned.clear()
    gc.collect()
    assert alive() is not None
