import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import harness
from harness.errors import EXIT_INTERRUPTED
from harness.watchdog import processes, reports, stacks
from tests.distributed.launching import ENVIRONMENT, torchrun
from tests.helpers import HANG_S, fit, log_of, summary_of
from tests.watchdog import stuck
from tests.watchdog.stuck import TIMEOUT_S, line_of

HANGS = Path("run/hangs")
needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")


@contextmanager
def started(*arguments, **options):
    command = [sys.executable, stuck.__file__, *map(str, arguments)]
    options |= {"env": os.environ | ENVIRONMENT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + HANG_S
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def clean_weights():
    return fit(max_steps=stuck.OPTIONS["max_steps"]).weights_sha256


@pytest.mark.one_in(6)
@pytest.mark.parametrize(
    ("name", "workers", "where", "code"),
    [
        ("sleeps", 0, "step", EXIT_INTERRUPTED),
        ("holds_the_gil", 0, "step", -signal.SIGKILL),
        ("deadlocks", 0, "loader", EXIT_INTERRUPTED),
        pytest.param("deadlocks", 1, "loader", EXIT_INTERRUPTED, marks=needs_proc),
    ],
)
def test_a_hang_names_its_line_and_the_resumed_run_is_exact(name, workers, where, code):
    with started(name, TIMEOUT_S, workers, stderr=subprocess.PIPE) as process:
        said = process.communicate(timeout=HANG_S)[1]
    (hang,) = reports.read(HANGS)
    assert (process.returncode, hang["where"], hang["line"]) == (code, where, line_of(name))
    assert line_of(name) in said and hang["step"] == 30 + (name == "deadlocks")
    assert (HANGS / hang["file"]).read_text().count("most recent call first") > 1 + workers
    run = fit(**stuck.OPTIONS)
    assert (run.status, run.incidents) == ("healed", {"hang": 1})
    assert line_of(name) in log_of(run, "incidents")[0]["message"]
    assert run.weights_sha256 == clean_weights()
    assert fit(**stuck.OPTIONS | {"max_steps": 70}).incidents == {"hang": 1}


@pytest.mark.further
def test_a_stuck_rank_is_named_and_torchrun_goes_on():
    os.mkdir("clean")
    assert torchrun(stuck.__file__, "sleeps", TIMEOUT_S, restarts=1) == [0]
    (incident,), healed = log_of("run", "incidents"), summary_of("run")
    assert (incident["cause"], incident["rank"], incident["step"]) == ("hang", 1, 30)
    assert incident["evidence"]["line"] == line_of("sleeps")
    os.chdir("clean")
    assert torchrun(stuck.__file__, "runs_clean", 0) == [0]
    assert healed["weights_sha256"] == summary_of("run")["weights_sha256"]


@pytest.mark.further
def test_without_a_timeout_a_hang_is_only_reported():
    os.mkfifo("wake")
    with started("naps", 0) as process:
        (hang,) = wait_until(lambda: reports.read(HANGS))
        Path("wake").write_text("")
        assert process.wait(HANG_S) == 0
    run = summary_of("run")
    assert (hang["line"], run["status"]) == (line_of("naps"), "completed")
    assert line_of("naps") in run["warnings"][0] and run["weights_sha256"] == clean_weights()


@pytest.mark.further
@needs_proc
def test_a_guard_reports_the_line_in_its_loaders_worker():
    with started("guarded", 0):
        (hang,) = wait_until(lambda: reports.read(HANGS))
    assert (hang["where"], hang["line"], hang["exits"]) == ("loader", line_of("deadlocks"), False)


@pytest.mark.further
def test_the_report_goes_to_the_folder_that_the_run_has_moved_to():
    with started("moves", TIMEOUT_S) as process:
        assert process.wait(HANG_S) == EXIT_INTERRUPTED
    (moved,) = Path().glob("run-continued-*")
    assert [hang["line"] for hang in reports.read(moved / "hangs")] == [line_of("sleeps")]
    assert not HANGS.exists()


@pytest.mark.further
@pytest.mark.new_interpreters
def test_a_debugger_is_no_hang():
    with started("debugs", TIMEOUT_S, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert "debugs()" in process.stdout.readline()
        time.sleep(2 * TIMEOUT_S)
        process.communicate("continue\n", HANG_S)
    assert process.returncode == 0 and not HANGS.exists()


@pytest.mark.further
@needs_proc
@pytest.mark.parametrize("with_its_watcher", [False, True])
def test_a_suspended_run_is_no_hang(with_its_watcher):
    with started("is_suspended", TIMEOUT_S) as process:
        wait_until(lambda: processes.state_of(process.pid) in processes.STOPPED)
        if with_its_watcher:
            os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(2 * TIMEOUT_S)
        os.killpg(process.pid, signal.SIGCONT)
        assert process.wait(HANG_S) == 0
    assert not HANGS.exists()


@pytest.mark.further
def test_a_hang_that_comes_back_ends_in_a_post_mortem():
    with started("sleeps", TIMEOUT_S) as process:
        process.wait(HANG_S)
    Path("run/.running").write_text(Path("run/.running").read_text().replace(" -1 0 ", " 30 2 "))
    (hang,) = reports.read(HANGS)
    for copy in "ab":
        reports.write(HANGS, hang | {"file": f"{copy}.txt"}, "")
    with pytest.raises(harness.TrainingFailed, match="3 attempts in a row") as failure:
        stuck.main("sleeps", float(TIMEOUT_S))
    assert line_of("sleeps") in str(failure.value)


def test_the_watcher_ends_with_the_run():
    before = processes.children_of(os.getpid())
    fit(max_steps=2)
    assert processes.children_of(os.getpid()) == before


def test_compiling_counts_as_slow_work():
    def look():
        frames = [stacks.Frame(f.filename, f.lineno, f.name) for f in traceback.extract_stack()]
        seen.append(stacks.shows(stacks.SLOW_WORK, frames))

    def backend(graph, inputs):
        look()
        return lambda *arguments: look() or graph(*arguments)

    seen = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [True, False]


def test_a_path_in_any_script_is_read_back():
    dump = 'Thread 0x0a (most recent call first):\n  File "/d\\xe9ad/\\u8a9e.py", line 3 in f\n'
    assert stacks.parse(dump) == {10: [stacks.Frame("/déad/語.py", 3, "f")]}
