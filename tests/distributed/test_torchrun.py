import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
from filelock import FileLock

from tests.cli.test_drills import CAUSES
from tests.distributed import scenarios
from tests.helpers import HANG_S, ROOT, fit, log_of, summary_of

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, nodes=1, restarts=0, **variables):
    """Two processes in all, on loopback. Returns each node's exit code."""
    common = [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}", f"--max-restarts={restarts}"]
    common += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]
    variables["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    launched = [
        subprocess.Popen(
            [*TORCHRUN, *common, f"--rdzv-conf=is_host={int(node == 0)}", *map(str, arguments)],
            env=os.environ | ENVIRONMENT | variables,
        )
        for node in range(nodes)
    ]
    try:
        return [process.wait(HANG_S) for process in launched]
    finally:
        for process in launched:
            process.terminate()


def by_rank(folder=Path()):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The folder of the one launch, which parallel test processes share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two-processes"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            with chdir(folder), pytest.MonkeyPatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
                scenarios.uneven(16, run_dir="alone", max_steps=12)
                assert torchrun(scenarios.__file__, "all") == [0]
    return folder


@pytest.fixture
def result(shared):
    """A scenario's result, which both processes must agree on."""

    def get(name):
        first, second = (results[name] for results in by_rank(shared))
        for key in ("weights_sha256", "incidents", "metrics", "lr_scale", "quarantined", "code"):
            assert first.get(key) == second.get(key), key
        return first

    return get


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("drill", CAUSES)
def test_a_drill_aimed_at_one_rank_ends_as_in_one_process(drill, rank, result):
    run = result(f"{drill}-{rank}")
    assert (run["code"], set(run["incidents"])) == (0, CAUSES[drill])
    assert (run["lr_scale"] < 1) == (drill == "unstable")
    assert {incident["rank"] for incident in log_of(run["run_dir"], "incidents")} <= {rank}
    if drill == "overflow":
        assert run["overflows"] > 0
    if drill in ("nan_gradient", "nan_weight", "blown_layer", "oom_once"):
        assert run["weights_sha256"] == result("clean")["weights_sha256"]


@pytest.mark.parametrize("recipe", scenarios.RECIPES)
def test_the_other_recipes(recipe, result):
    assert (result(recipe)["code"], result(recipe)["steps"]) == (0, 12)


def test_two_processes_match_one_with_the_doubled_batch_and_resume_as_each_other(result, shared):
    alone = scenarios.uneven(16)
    shrunk = scenarios.uneven(8, resume=shared / "half")
    for run in (result("uneven"), result("grown"), shrunk):
        assert run["weights"] == pytest.approx(alone["weights"], abs=1e-5)
        assert run["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
        assert run["quarantined"] == 2


@pytest.mark.parametrize(
    ("name", "cause"), [("nudged", "corrupt_state"), ("backward", "transient")]
)
def test_faults_that_would_break_a_ddp_wrapper(name, cause, result):
    assert result(name)["incidents"] == {cause: 1}
    assert result(name)["weights_sha256"] == result("fit")["weights_sha256"]
    assert "rank 1" in log_of(result(name)["run_dir"], "incidents")[0]["message"]


def test_processes_that_get_the_same_samples_are_warned(result):
    assert result("same")["warnings"][0].endswith("[same_samples]")
    assert not [text for text in result("fit")["warnings"] if "same_samples" in text]


def test_trials_run_in_step(result):
    assert result("too_fast")["lr_scale"] < 0.1


@pytest.mark.parametrize("name", ["bug", "hopeless", "validation"])
def test_one_ranks_failure_ends_both_with_a_postmortem_that_names_it(name, shared):
    assert all("raised" in results[name] for results in by_rank(shared))
    assert summary_of(shared / name)["status"] == "failed"
    report = (shared / name / "postmortem/report.md").read_text()
    assert "on rank 1" in report.splitlines()[0]
    assert ("## Traceback" in report) == (name != "hopeless")


def test_two_nodes_share_one_run_folder():
    assert torchrun(ROOT / "train.py", *scenarios.VISION, nodes=2) == [0, 0]
    (folder,) = Path("runs/vision").iterdir()
    assert summary_of(folder)["status"] == "completed"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_with_one_rank_killed_restarts_and_finishes(nodes, result):
    assert (
        torchrun(scenarios.__file__, signal.SIGKILL.value, nodes=nodes, restarts=3) == [0] * nodes
    )
    assert Path("struck").exists()
    assert {run["weights_sha256"] for run in by_rank()} == {result("fit")["weights_sha256"]}


def test_a_restart_by_torchrun_does_not_restart_the_clock(monkeypatch):
    def steps(restarts, an_hour_later=False):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(time, "time", lambda: now + 3600 * an_hour_later)
        length = 5 + (Path("run").exists() and summary_of("run")["steps"])
        return fit(run_dir="run", resume="auto", max_time="30m", max_steps=length).steps

    now = time.time()
    assert [steps(0), steps(1), steps(2, True), steps(0, True)] == [5, 10, 10, 15]


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGTERM])
def test_a_rank_that_hangs_or_is_told_to_stop_ends_the_attempt(how):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    address["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    command = [sys.executable, scenarios.__file__, str(how.value)]
    leader, other = (
        subprocess.Popen(command, env=os.environ | ENVIRONMENT | address | {"RANK": rank})
        for rank in "01"
    )
    try:
        leader.wait(HANG_S)
    finally:
        leader.kill()
        other.kill()
    summary = summary_of("run")
    assert (summary["status"], summary["steps"]) == ("interrupted", 70 + (how == signal.SIGTERM))
    assert ("rank_timeout_s" in str(summary["error"])) == (how == signal.SIGSTOP)
