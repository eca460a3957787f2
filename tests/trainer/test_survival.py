"""Interrupts, crashes and storage faults."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from harness.config import TrainerConfig
from harness.state import checkpoints
from tests import helpers
from tests.helpers import ROOT, TINY_VISION, Blobs, fit, log_of, on_calls, summary_of, train

VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=16"]


def sending(number):
    def fault(model, batch):
        os.kill(os.getpid(), number)
        return helpers.loss_fn(model, batch)

    return fault


def in_a_process(*arguments, **options):
    return helpers.in_a_process(fit, *arguments, **options)


@pytest.fixture
def usr1():
    """`fit` passes a signal on once the run is saved."""
    received, before = [], signal.getsignal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    yield received
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), ("1h 30m", 5400), ("01:30:00", 5400), ("1-00:00:10", 86410), (2.5, 2.5)],
)
def test_the_time_limit_as_people_write_it(text, seconds):
    assert TrainerConfig(max_time=text).max_seconds == seconds


@pytest.mark.parametrize("text", ["soon", "1:30", "-5", "0"])
def test_an_unclear_time_limit_is_refused(text):
    with pytest.raises(harness.InputError, match="max_time"):
        TrainerConfig(max_time=text)


@pytest.mark.further
def test_auto_starts_continues_and_then_leaves_a_finished_run_alone(capsys):
    options = *VISION, "trainer.max_steps=30", "resume=auto"
    assert train(*options, "trainer.max_time=0.001", code=75)["status"] == "interrupted"
    finished = train(*options)
    assert finished["weights_sha256"] == train(*options, folder="whole")["weights_sha256"]
    written = Path("run/summary.json").stat().st_mtime_ns
    assert train(*options) == finished
    assert Path("run/summary.json").stat().st_mtime_ns == written


@pytest.mark.further
def test_a_signal_in_the_middle_of_a_trial(usr1):
    whole = fit(lr=30, max_steps=200)
    loss = on_calls({25}, sending(signal.SIGUSR1))
    stopped = fit(loss, lr=30, max_steps=200, run_dir="run")
    assert (stopped.status, stopped.incidents, usr1) == ("interrupted", {}, [signal.SIGUSR1])
    assert stopped.steps + stopped.extra_steps <= 26
    resumed = fit(lr=30, max_steps=200, resume="run")
    assert (resumed.weights_sha256, resumed.lr_scale) == (whole.weights_sha256, whole.lr_scale)
    assert whole.lr_scale < 1


def test_a_validation_that_a_signal_cuts_short_is_made_up_for(usr1):
    options = {"valid": Blobs(64), "validate_every_steps": 20, "max_steps": 40}
    stopped = fit(on_calls({21}, sending(signal.SIGUSR1)), run_dir="run", **options)
    assert (stopped.status, stopped.steps) == ("interrupted", 20)
    fit(resume="run", **options)
    assert [r["step"] for r in log_of("run", "metrics") if r["split"] == "valid"] == [20, 40]


def test_a_second_ctrl_c_ends_the_process_at_once():
    twice = on_calls({5}, lambda *a: sum(sending(signal.SIGINT)(*a) for _ in range(2)))
    assert in_a_process(twice, run_dir="run") == -signal.SIGINT
    assert not Path("run/summary.json").exists()


def test_after_a_kill_the_logs_and_tensorboard_hold_each_step_once():
    options = {"run_dir": "run", "resume": "auto", "checkpoint_every_steps": 30}
    assert in_a_process(on_calls({85}, sending(signal.SIGKILL)), **options) == -signal.SIGKILL
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"loss": 0.')
    assert fit(**options).weights_sha256 == fit().weights_sha256
    assert [row["step"] for row in log_of("run", "metrics")] == list(range(10, 130, 10))
    points = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [point.step for point in points] == list(range(10, 130, 10))


def test_a_crash_loop_ends_in_a_postmortem_that_names_the_batch():
    data = Blobs(spoil={7: lambda x, y: os.kill(os.getpid(), signal.SIGKILL)})
    options = {"run_dir": "run", "resume": "auto"}
    assert [in_a_process(data=data, **options) for _ in range(5)] == [-signal.SIGKILL] * 3 + [1, 1]
    assert "died here in 3 attempts in a row" in summary_of("run")["error"]
    assert 7 in helpers.strict_json(Path("run/postmortem/bundle.json").read_text())["suspects"]
    assert fit(resume="run").status == "completed"


def test_a_damaged_checkpoint_is_reported_and_passed_over():
    fit(run_dir="run", max_steps=60, checkpoint_every_steps=20)
    newest = Path("run/checkpoints/step-00000060.pt")
    newest.write_bytes(newest.read_bytes()[:-99])
    resumed = fit(resume="run")
    assert resumed.weights_sha256 == fit().weights_sha256
    assert f"{newest.name} is damaged" in resumed.warnings[0]


@pytest.mark.further
@pytest.mark.parametrize("full", [{40, 60}, {80, 100, 120}])
def test_a_full_disk_destroys_no_checkpoint(full, monkeypatch):
    def save(path, content, real=checkpoints.save_tensors):
        if content["state"]["step"] in full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", save)
        if 120 in full:
            with pytest.raises(harness.InputError, match="No space left"):
                fit(run_dir="run", checkpoint_every_steps=20)
        else:
            assert "No space left" in fit(run_dir="run", checkpoint_every_steps=20).warnings[0]
    assert fit(resume="run").weights_sha256 == fit().weights_sha256


@pytest.mark.further
def test_a_file_size_limit_is_a_real_failed_write():
    import resource

    def loss(model, batch):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        return helpers.loss_fn(model, batch)

    fit(run_dir="run", max_steps=40)
    assert in_a_process(loss, resume="run", checkpoint_every_steps=10, keep_checkpoints=2) == 1
    assert log_of("run", "metrics")
    assert fit(resume="run").weights_sha256 == fit().weights_sha256


def test_resume_says_what_differs(capsys):
    helpers.class_folders("photos")
    options = *VISION, "data.train=photos", "data.valid=photos", "resume=auto"
    train(*options, "trainer.max_steps=2")
    Path("photos/red/1.JPG").unlink()
    train(*options, "trainer.max_steps=4", code=2)
    assert "the number of samples: was 20, is 19" in capsys.readouterr().err
    Path("photos/red").rename("photos/rose")
    train(*options, "trainer.max_steps=4", code=2)
    assert "new ['rose'], gone ['red']" in capsys.readouterr().err


@pytest.mark.further
def test_a_short_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "6"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "6 kills" in result.stdout


def test_a_resume_never_reports_the_scores_of_other_validation_data():
    first = fit(run_dir="run", valid=Blobs(32, seed=1))
    other = fit(resume="run", valid=Blobs(40, seed=2))
    assert other.metrics == other.best["metrics"] != first.metrics
    assert other.metrics == fit(valid=Blobs(40, seed=2)).metrics
