"""A run that leaks under a real limit ends with the clean run's weights, or names the cause."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.devices import cgroup
from harness.errors import TrainingFailed
from harness.watchdog import kills
from tests.helpers import HANG_S, ROOT, fit, in_a_process, log_of, loss_fn, own_recipe, summary_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limits")

SOURCE = ROOT / "tests/resources/leaky.py"
NAMES = "clean", "run"
LINE = 1 + next(n for n, text in enumerate(SOURCE.read_text().splitlines()) if "kept.app" in text)


def run(*command, leaks=True):
    """It needs `new_interpreters`, since a fork could leak into the free heap that it inherits."""
    environment = os.environ | {"LEAK": "1" * leaks, "PYTHONPATH": f"{ROOT}:."}
    return subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=HANG_S
    )


def assert_healed(*launch):
    clean, leaking = (run(*(w.format(name) for w in launch), leaks=name == "run") for name in NAMES)
    assert (clean.returncode, leaking.returncode) == (0, 0), leaking.stdout + leaking.stderr
    summary = summary_of("run")
    assert summary["weights_sha256"] == summary_of("clean")["weights_sha256"]
    assert summary_of("clean")["status"] == "completed"
    assert (summary["status"], list(summary["incidents"])) == ("healed", ["host_memory"])
    assert log_of("run", "incidents")[0]["evidence"]["line"].endswith(f"mine.py:{LINE}")
    return leaking.stdout + leaking.stderr


@pytest.fixture
def script():
    shutil.copy(SOURCE, "mine.py")


@pytest.fixture
def recipe():
    arguments = own_recipe()
    shutil.copy(SOURCE, "mine.py")
    return [*arguments, "trainer.max_steps=340", "data.batch_size=16", "hydra.run.dir={}"]


@pytest.mark.new_interpreters
@pytest.mark.one_in(3)
@pytest.mark.parametrize("way", ["careless", "guard"])
def test_a_script_that_may_resume_goes_on_in_a_new_process(script, way):
    output = assert_healed("mine.py", way, "{}", "auto")
    assert "in a new process" in output and "[memory_growth]" in output


@pytest.mark.new_interpreters
def test_a_loop_under_protect_is_saved_and_never_restarted(script):
    """It might come back at another step, and then repeat some."""
    done = run("mine.py", "protect", "run", "auto")
    summary = summary_of("run")
    assert "Resuming" not in done.stderr and summary["status"] == "failed"
    assert any("The run is saved in" in warning for warning in summary["warnings"])


@pytest.mark.new_interpreters
@pytest.mark.further
def test_a_recipe_whose_data_leaks_goes_on_in_a_new_process(recipe):
    assert_healed("-m", "harness", "train", *recipe)


@pytest.mark.new_interpreters
@pytest.mark.further
def test_all_ranks_go_on_in_new_processes(recipe):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    assert_healed(*torchrun, "-m", "harness", "train", *recipe)


@pytest.mark.new_interpreters
def test_workers_that_have_grown_are_replaced(recipe):
    """The rate is so low that no alarm begins a trial, whose steps would leak too."""
    slow = "data.workers=2", "trainer.max_steps=600", "optim.lr=1e-3"
    assert "new process" not in assert_healed("-m", "harness", "train", *recipe, *slow)


@pytest.mark.new_interpreters
@pytest.mark.parametrize("way", ["fit", "between steps"])
def test_any_other_script_is_saved_in_time_and_its_post_mortem_has_the_curve(script, way):
    done = run("mine.py", way, "run", "no")
    summary, report = summary_of("run"), Path("run/postmortem/report.md").read_text()
    assert done.returncode == 1 and summary["status"] == "failed" and not summary["quarantined"]
    assert any("The run is saved in" in warning for warning in summary["warnings"])
    assert json.loads(Path("run/postmortem/bundle.json").read_text())["cause"] == "host_memory"
    assert f"mine.py:{LINE}" in report and report.count(" MB #") > 5
    newest = max(int(path.stem[5:]) for path in Path("run/checkpoints").glob("step-*.pt"))
    assert newest > 0.5 * summary["steps"]


@pytest.fixture
def counter(tmp_path, monkeypatch):
    """The system's count of its kills. The watchdog's process reads the same file."""
    path = tmp_path / "memory.events"
    path.write_text("oom 0\noom_kill 0\n")
    monkeypatch.setattr(cgroup, "kill_counter", lambda: path)
    return path


def killed_at(step, counter=None):
    calls = iter(range(step))

    def loss(model, batch):
        if next(calls, None) is None:
            if counter:
                counter.write_text(f"oom 1\noom_kill {cgroup.kills(counter) + 1}\n")
            os.kill(os.getpid(), signal.SIGKILL)
        return loss_fn(model, batch)

    return loss


def die(loss):
    assert in_a_process(fit, loss, run_dir="run", resume="auto") == -signal.SIGKILL


def wait_for(condition):
    end = time.monotonic() + HANG_S
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)


def test_a_run_that_the_system_has_killed_says_so_and_records_it_when_it_resumes(counter):
    die(killed_at(30, counter))
    wait_for(Path("run/postmortem/report.md").exists)
    assert kills.KILLED in Path("run/postmortem/report.md").read_text()
    summary = fit(run_dir="run", resume="auto")
    assert summary.incidents == {"host_memory": 1}
    assert summary.weights_sha256 == fit().weights_sha256


def test_another_kill_is_not_put_down_to_memory(counter):
    die(killed_at(30))
    assert fit(run_dir="run", resume="auto").status == "completed"
    assert not Path("run/postmortem").exists()


def test_a_step_that_is_killed_each_time_stops_with_that_cause(counter):
    for attempt in range(3):
        die(killed_at(30, counter))
        wait_for(lambda count=attempt: len(list(Path("run").glob("postmortem*/report.md"))) > count)
    with pytest.raises(TrainingFailed, match=kills.KILLED):
        fit(run_dir="run", resume="auto")
    assert json.loads(Path("run/postmortem/bundle.json").read_text())["cause"] == "host_memory"


@pytest.mark.parametrize(("has_died", "count", "found"), [(1, 1, 1), (1, 0, 0), (0, 1, 0)])
def test_a_kill_that_took_the_watchdog_too_is_learned_from_the_count(
    counter, has_died, count, found
):
    kills.write(Path("memory"), kills.blank("1.json", 7, None) | {"share": 0.9})
    counter.write_text(f"oom_kill {count}\n")
    assert [note["ending"] for note in kills.settle(Path("memory"), has_died)] == ["killed"] * found
