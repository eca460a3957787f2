"""A fault of the disk or the network is no sample's."""

import errno
from pathlib import Path
from urllib.error import HTTPError

import pytest
import torch

import harness
from tests.helpers import Blobs, failure_of, fit, log_of, loss_fn, plain_mlp, summary_of

STALE = OSError(errno.ESTALE, "Stale file handle")
BUSY = HTTPError("shard.tar", 503, "Service Unavailable", None, None)
MISSING = FileNotFoundError(errno.ENOENT, "No such file")
BRIEFLY = {"max_storage_wait_s": 0.3}


def failing(error, reads):
    """Fails in these of its reads, counted from 0."""
    count = iter(range(10**9))

    def read(x, y):
        if next(count) in reads:
            raise error
        return x, y

    return read


def wrapped():
    error = RuntimeError("cannot decode")
    error.__cause__ = STALE
    return error


@pytest.mark.one_in(6)
@pytest.mark.parametrize(
    "error", [STALE, ConnectionResetError(), TimeoutError(), wrapped(), BUSY, MISSING]
)
def test_one_file_that_is_away_for_a_while_comes_back(error):
    run = fit(data=Blobs(spoil={9: failing(error, range(4))}), max_steps=40)
    assert (run.incidents, run.quarantined) == ({"storage": 1}, 0)
    assert run.weights_sha256 == fit(max_steps=40).weights_sha256


def test_reads_that_fail_now_and_then_convict_no_one():
    flaky = failing(STALE, range(5, 10**6, 13))
    run = fit(data=Blobs(spoil=dict.fromkeys(range(320), flaky)), max_steps=12)
    assert set(run.incidents) == {"storage"}
    assert run.weights_sha256 == fit(max_steps=12).weights_sha256


@pytest.mark.further
@pytest.mark.parametrize("error", [STALE, MISSING])
def test_a_lasting_outage_stops_a_run_that_can_be_resumed(error):
    down = failing(error, range(16 * 90, 10**9))
    report, manifest = failure_of(data=Blobs(spoil=dict.fromkeys(range(320), down)), heal=BRIEFLY)
    assert (manifest["cause"], log_of("failed", "quarantine")) == ("storage", [])
    assert "resume the run" in report
    assert fit(resume="failed").weights_sha256 == fit().weights_sha256


def test_one_file_that_stays_away_is_named():
    _, manifest = failure_of(data=Blobs(spoil={9: failing(STALE, range(10**9))}), heal=BRIEFLY)
    assert (manifest["suspects"], "data.exclude" in manifest["reason"]) == ([9], True)


@pytest.mark.parametrize("cycle", [False, True])
def test_a_corrupt_file_behind_a_timeout_is_still_a_bad_sample(cycle):
    def read(x, y):
        error = ValueError("corrupt JPEG")
        try:
            raise TimeoutError("the cache")
        except TimeoutError:
            raise error from (error if cycle else None)

    assert fit(data=Blobs(spoil={9: read}), max_steps=20).incidents == {"bad_sample": 1}


def test_validation_waits_too():
    valid = Blobs(32, {9: failing(STALE, range(3))})
    run = fit(valid=valid, max_steps=10)
    assert (run.metrics, run.warnings) == (fit(valid=Blobs(32), max_steps=10).metrics, [])


@pytest.mark.parametrize("caught", [False, True])
def test_a_streams_error_is_a_failure_with_a_postmortem_unless_the_loop_catches_it(caught):
    def stream():
        yield from torch.utils.data.DataLoader(Blobs(64), 16)
        raise ConnectionResetError("the server has gone")

    model = plain_mlp()
    optimizer = torch.optim.Adam(model.parameters())
    guard = harness.Guard(model, optimizer, loss_fn, stream(), run_dir="run", quiet=True)
    if caught:
        with guard, pytest.raises(ConnectionResetError):
            list(guard)
    else:
        with pytest.raises(ConnectionResetError), guard:
            list(guard)
        assert "the server has gone" in Path("run/postmortem/report.md").read_text()
    assert summary_of("run")["status"] == ("completed" if caught else "failed")


class ClientError(Exception):
    pass


@pytest.mark.parametrize(("error", "every"), [(ClientError("slow down"), 1), (MISSING, 4)])
def test_an_outage_is_waited_out_whatever_it_raises_and_however_few_files_it_takes(error, every):
    busy = failing(error, range(800 // every, 800 // every + 120 // every))
    run = fit(data=Blobs(spoil=dict.fromkeys(range(0, 320, every), busy)), max_steps=70)
    assert (set(run.incidents), run.weights_sha256) == (
        {"storage"},
        fit(max_steps=70).weights_sha256,
    )


def test_a_sample_that_did_not_load_comes_back_by_itself():
    away, reads = failing(ClientError("gone"), range(8)), []

    def read(x, y):
        reads.append(away(x, y))
        return x, y

    run = fit(
        data=Blobs(spoil={9: read, 20: failing(ClientError("gone"), range(10**6))}), max_steps=500
    )
    assert (run.incidents, run.quarantined) == ({"bad_sample": 2, "storage": 1}, 1)
    assert ([row["id"] for row in log_of(run, "quarantine")], len(reads) > 2) == ([20], True)
