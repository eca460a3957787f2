import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import harness
from tests.cli.test_drills import CAUSES
from tests.distributed import scenarios
from tests.distributed.launching import ENVIRONMENT, by_rank, free_port, torchrun
from tests.helpers import HANG_S, ROOT, fit, log_of, strict_json, summary_of

pytestmark = pytest.mark.further


@pytest.mark.parametrize(("drill", "rank"), list(scenarios.drills()))
def test_a_drill_aimed_at_one_rank_ends_as_in_one_process(drill, rank, result, engine):
    run = result(f"{drill}-{rank}")
    assert (run["code"], set(run["incidents"])) == (0, CAUSES[drill])
    assert (run["lr_scale"] < 1) == (drill == "unstable")
    # Every rank computes with a blown-up shard, so nothing shows whose it is.
    expected = {None} if (engine, drill) == ("fsdp", "blown_layer") else {rank}
    assert {incident["rank"] for incident in log_of(run["run_dir"], "incidents")} <= expected
    if drill == "overflow":
        assert run["overflows"] > 0
    if drill in ("nan_gradient", "nan_weight", "blown_layer", "oom_once"):
        assert run["weights_sha256"] == result("clean")["weights_sha256"]


@pytest.mark.parametrize("recipe", scenarios.RECIPES)
def test_the_other_recipes(recipe, result):
    assert (result(recipe)["code"], result(recipe)["steps"]) == (0, 12)


def test_two_processes_match_one_with_the_doubled_batch_and_resume_as_each_other(result):
    alone = scenarios.uneven(16)
    shrunk = scenarios.uneven(8, resume=shutil.copytree(result.folder / "half", "half"))
    for run in (result("uneven"), result("grown"), shrunk):
        assert run["weights"] == pytest.approx(alone["weights"], abs=1e-5)
        assert run["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
        assert run["quarantined"] == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(("forward", "transient"), ("backward", "transient")),
        *(("update", "out_of_memory"), ("exchange", "out_of_memory")),
    ],
)
def test_a_rank_that_raises_between_collectives_is_healed(name, cause, result):
    assert result(name)["incidents"] == {cause: 1}
    assert result(name)["weights_sha256"] == result("fit")["weights_sha256"]
    assert "rank 1" in log_of(result(name)["run_dir"], "incidents")[0]["message"]


def test_processes_that_get_the_same_samples_are_warned(result, engine):
    def is_warned(name):
        return any(text.endswith("[same_samples]") for text in result(name)["warnings"])

    assert (is_warned("same"), is_warned("fit")) == (engine == "ddp", False)


def test_trials_run_in_step(result):
    assert result("too_fast")["lr_scale"] < 0.1


@pytest.mark.parametrize("name", ["bug", "bug in the update", "validation"])
def test_one_ranks_bug_ends_both_with_a_postmortem_that_names_it(name, result):
    assert [results[name]["raised"] for results in result.ranks] == ["TrainingFailed", "NameError"]
    assert summary_of(result.folder / name)["status"] == "failed"
    report = (result.folder / name / "postmortem/report.md").read_text()
    assert "on rank 1" in report.splitlines()[0]
    assert "## Traceback" in report


def test_a_postmortem_names_the_operation_and_replays_in_one_process(result):
    folder = result.folder / "hopeless"
    manifest = strict_json((folder / "postmortem/bundle.json").read_text())
    assert manifest["finding"]["operation"] == "log"
    assert harness.replay(
        folder, scenarios.counting_model(), scenarios.negative_logarithm
    ).reproduced


def test_a_bad_update_is_traced(result):
    manifest = strict_json((result.folder / "bad update/postmortem/bundle.json").read_text())
    assert (manifest["cause"], manifest["finding"]["pattern"]) == ("bad_update", "eps_is_zero")


@pytest.mark.new_interpreters
def test_two_nodes_share_one_run_folder():
    assert torchrun(ROOT / "train.py", *scenarios.VISION, nodes=2) == [0, 0]
    (folder,) = Path("runs/vision").iterdir()
    assert summary_of(folder)["status"] == "completed"


def test_a_job_with_one_rank_killed_restarts_and_finishes(result, engine):
    nodes = 2 if engine == "ddp" else 1
    codes = torchrun(scenarios.__file__, engine, signal.SIGKILL.value, nodes=nodes, restarts=3)
    assert codes == [0] * nodes
    assert Path("struck").exists()
    assert {run["weights_sha256"] for run in by_rank()} == {result("fit")["weights_sha256"]}


def test_a_rank_that_cannot_rejoin_ends_the_attempt_and_the_next_one_knows(result, engine):
    how, cause = ("device", "device_lost") if engine == "ddp" else ("exchange", "process_lost")
    assert torchrun(scenarios.__file__, engine, how, restarts=1) == [0]
    (incident,) = log_of("run", "incidents")
    assert (incident["cause"], incident["step"], incident["rank"]) == (cause, 50, 1)
    assert ("device-side assert" if engine == "ddp" else "OutOfMemoryError") in incident["message"]
    assert summary_of("run")["weights_sha256"] == result("fit")["weights_sha256"]


def test_a_restart_by_torchrun_does_not_restart_the_clock(monkeypatch):
    def steps(restarts, an_hour_later=False):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(time, "time", lambda: now + 3600 * an_hour_later)
        length = 5 + (Path("run").exists() and summary_of("run")["steps"])
        return fit(run_dir="run", resume="auto", max_time="30m", max_steps=length).steps

    now = time.time()
    assert [steps(0), steps(1), steps(2, True), steps(0, True)] == [5, 10, 10, 15]


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGTERM])
def test_a_rank_that_hangs_or_is_told_to_stop_ends_the_attempt(how, engine):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    address["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    command = [sys.executable, scenarios.__file__, engine, str(how.value)]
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
    assert (summary["status"], summary["steps"]) == ("interrupted", 50 + (how == signal.SIGTERM))
    assert ("rank_timeout_s" in str(summary["error"])) == (how == signal.SIGSTOP)
