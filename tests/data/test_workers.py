import multiprocessing
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from harness.data.workers import Workers
from tests.helpers import Blobs, fit, log_of


def die(x, y):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(x, y):
    time.sleep(1000)


def once(fault):
    def spoil(x, y):
        if not Path("struck").exists():
            Path("struck").touch()
            fault(x, y)
        return x, y

    return spoil


def test_results_follow_any_order_of_requests():
    with closing(Workers(abs, 2, 30)) as workers:
        for job in (-1, -2, -3, -2, -9, -1, -10):
            assert workers.result(job, range(job - 1, -99, -1)) == -job


@pytest.mark.further
@pytest.mark.parametrize(("fault", "word"), [(die, "died"), (hang, "hung")])
def test_a_lost_worker_is_replaced_and_the_weights_do_not_change(fault, word):
    run = fit(data=Blobs(spoil={7: once(fault)}), workers=2, worker_timeout_s=2, max_steps=30)
    assert run.weights_sha256 == fit(max_steps=30).weights_sha256
    assert word in log_of(run, "incidents")[0]["symptom"]


@pytest.mark.further
@pytest.mark.parametrize("fault", [die, hang])
def test_a_sample_that_takes_down_every_worker_is_set_aside(fault):
    run = fit(data=Blobs(spoil={7: fault}), workers=1, worker_timeout_s=1, max_steps=45)
    assert [row["id"] for row in log_of(run, "quarantine")] == [7]


def flake(x, y):
    raise OSError("a passing fault")


@pytest.mark.parametrize(("fault", "workers"), [(die, 1), (flake, 1), (flake, 0)])
def test_a_validation_sample_that_fails_once_is_scored(fault, workers):
    def run(**options):
        return fit(batch_size=2, max_steps=2, **options)

    struck = run(valid=Blobs(3, spoil={2: once(fault)}), workers=workers)
    assert Path("struck").exists()
    assert (struck.metrics, struck.warnings) == (run(valid=Blobs(3)).metrics, [])


def test_data_that_loads_only_outside_the_workers_blames_no_sample_or_device():
    def only_here(x, y):
        return flake(x, y) if multiprocessing.parent_process() else (x, y)

    data = Blobs(spoil=dict.fromkeys(range(320), only_here))
    run, clean = fit(data=data, valid=data, workers=1, max_steps=9), fit(valid=data, max_steps=9)
    assert (run.status, run.metrics) == ("completed", clean.metrics)
    assert "Loading without workers" in run.warnings[-1]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError("too many open files"), "transient"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out_of_memory"),
        (MemoryError(), "out_of_memory"),
    ],
)
def test_a_worker_that_can_load_no_more_is_replaced(error, cause):
    loaded = []

    def worn_out(x, y):
        if multiprocessing.parent_process():
            loaded.append(1)
        if len(loaded) > 100:
            raise error
        return x, y

    run = fit(data=Blobs(spoil=dict.fromkeys(range(320), worn_out)), workers=1, max_steps=9)
    assert run.weights_sha256 == fit(max_steps=9).weights_sha256
    assert list(run.incidents) == [cause] and not run.quarantined and not run.warnings


def test_a_validation_sample_that_takes_down_its_worker_is_tried_in_one_validation_only():
    def count_and_die(x, y):
        with open("deaths", "a") as file:
            file.write("x")
        die(x, y)

    run = fit(valid=Blobs(16, spoil={7: count_and_die}), workers=1, max_steps=60)
    assert Path("deaths").read_text() == "xxx"  # In its batch, and twice alone.
    assert "1 validation sample" in run.warnings[0]


class FailsToUnpickle(Blobs):
    def __setstate__(self, state):
        raise AttributeError("its class was defined in a notebook")


@pytest.mark.further
@pytest.mark.parametrize("data", [Blobs(spoil={0: lambda *item: item}), FailsToUnpickle()])
def test_workers_that_cannot_start_cost_no_sample(data, monkeypatch, caplog):
    spawn = torch.multiprocessing.get_context("spawn")
    monkeypatch.setattr(torch.multiprocessing, "Process", spawn.Process)
    run = fit(data=data, workers=1, max_steps=5)
    assert (run.status, run.weights_sha256) == ("completed", fit(max_steps=5).weights_sha256)
    assert "Loading without workers, because they cannot be started" in caplog.text
