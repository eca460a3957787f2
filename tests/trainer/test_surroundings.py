"""Accidents around a run: its output, its terminal and its folder."""

import errno
import io
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from harness.cli import main
from harness.state import checkpoints
from harness.state.run_folder import RunFolder
from harness.trainer import folder_keeper
from tests import helpers
from tests.helpers import ROOT, TINY_VISION, Blobs, fit, log_of, on_calls, summary_of, train

VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=16", "trainer.max_steps=60"]
# It prints at each step, and waits at the fifth until the test has done its part.
CALLBACK = """
import os, time
def told(event, record):
    print(event, flush=True)
    while event == "train" and record["step"] == 5 and not os.path.exists("go"):
        open("waiting", "w").close()
        time.sleep(0.01)
"""


def launch(**options):
    Path("mine.py").write_text(CALLBACK)
    command = [sys.executable, ROOT / "train.py", *VISION, "trainer.device=cpu"]
    command += ["hydra.run.dir=run", "callback=mine.told", "trainer.log_every_steps=1"]
    process = subprocess.Popen(command, **options)
    while not Path("waiting").exists():
        assert process.poll() is None
        time.sleep(0.05)
    return process


def assert_it_ends_as_an_unbroken_run(status):
    assert summary_of("run")["status"] == status
    ended = summary_of("run") if status == "completed" else train("resume=run", "callback=null")
    assert ended["weights_sha256"] == train(*VISION, folder="whole")["weights_sha256"]


@pytest.mark.further
@pytest.mark.parametrize(
    ("ctrl_c", "code", "status"), [(0, 0, "completed"), (1, 75, "interrupted")]
)
def test_a_pipe_whose_reader_has_gone(ctrl_c, code, status):
    process = launch(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    if ctrl_c:
        process.send_signal(signal.SIGINT)
    Path("go").touch()
    assert process.wait() == code
    assert ctrl_c or "The console lacks some of this run" in summary_of("run")["warnings"][0]
    assert_it_ends_as_an_unbroken_run(status)


@pytest.mark.further
@pytest.mark.parametrize(
    ("hangup", "code", "status"),
    [(signal.SIG_DFL, 75, "interrupted"), (signal.SIG_IGN, 0, "completed")],
)
@pytest.mark.new_interpreters
def test_a_terminal_that_goes_away(hangup, code, status):
    def take_the_terminal():
        os.login_tty(terminal)
        signal.signal(signal.SIGHUP, hangup)

    screen, terminal = pty.openpty()
    process = launch(preexec_fn=take_the_terminal)
    os.close(terminal)
    os.close(screen)
    Path("go").touch()
    assert process.wait() == code
    assert_it_ends_as_an_unbroken_run(status)


def test_output_on_a_full_disk_does_not_fail_a_step_that_prints(monkeypatch):
    def loss(model, batch):
        print("a step", flush=True)
        return helpers.loss_fn(model, batch)

    whole = fit()
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(full, write_through=True))
        run = fit(loss, quiet=False)
    assert (run.status, run.weights_sha256) == ("completed", whole.weights_sha256)


def doing(action, at=45):
    return on_calls({at}, lambda model, batch: (action(), helpers.loss_fn(model, batch))[1])


@pytest.mark.further
def test_a_failing_tensorboard_writer_and_callback_cost_a_warning_each(capfd):
    def block():
        shutil.rmtree("run/tensorboard")
        Path("run/tensorboard").touch()

    run = fit(doing(block), run_dir="run", callback=lambda *_: 1 / 0, log_every_steps=1)
    assert (run.status, run.weights_sha256) == ("completed", fit().weights_sha256)
    assert [warning.split()[:2] for warning in run.warnings] == [
        ["The", "callback"],
        ["TensorBoard", "lacks"],
    ]
    assert "Traceback" not in capfd.readouterr().err


def empty():
    for path in Path("run").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


ACCIDENTS = {
    "deleted": lambda: shutil.rmtree("run"),
    "renamed": lambda: os.rename("run", "kept"),
    "emptied": empty,
}


@pytest.mark.further
@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_folder_that_goes_is_made_anew_at_once_and_whole(accident, monkeypatch):
    monkeypatch.setattr(folder_keeper, "LOOK_EVERY_S", 0)
    data = Blobs(spoil={7: lambda x, y: (x * float("nan"), y)})
    loss = doing(lambda: (time.sleep(0.2), ACCIDENTS[accident]()), at=60)
    kill = on_calls({100}, lambda *_: (time.sleep(0.5), os.kill(os.getpid(), signal.SIGKILL)), loss)
    assert helpers.in_a_process(fit, kill, data, run_dir="run") == -signal.SIGKILL
    (saved,) = Path("run/checkpoints").glob("step-*.pt")
    assert 30 < int(saved.stem[5:]) <= 61
    assert (
        [row["id"] for row in log_of("run", "quarantine")],
        len(log_of("run", "incidents")),
    ) == ([7], 1)
    assert fit(data=data, resume="run").weights_sha256 == fit(data=data).weights_sha256


def test_the_summary_says_that_the_folder_went_and_the_best_is_one_that_exists():
    run = fit(
        doing(ACCIDENTS["renamed"], 118), run_dir="run", valid=Blobs(16), validate_every_steps=100
    )
    assert "was deleted, emptied or renamed. It was made anew" in "".join(run.warnings)
    assert (summary_of("run")["status"], run.best["step"]) == ("completed", 120)
    assert Path("run/checkpoints/best.pt").exists()


def test_a_new_run_in_the_place_of_a_deleted_one_is_left_alone():
    def start_another():
        shutil.rmtree("run")
        other = RunFolder(Path("run"))
        other.claim().release()
        other.write_config({"seed": 5})

    run = fit(doing(start_another, 119), run_dir="run")
    assert f"The run goes on in {run.run_dir}" in "".join(run.warnings)
    assert RunFolder(Path("run")).read_config() == {"seed": 5}
    assert not Path("run/checkpoints").exists()
    assert fit(resume=run.run_dir).weights_sha256 == fit().weights_sha256


@pytest.mark.further
@pytest.mark.parametrize("stops", [False, True])
def test_a_last_save_that_cannot_go_there_goes_elsewhere(stops, capsys):
    def block():
        time.sleep(0.2)
        os.rename("run/checkpoints", "moved")
        Path("run/checkpoints").touch()
        if stops:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if stops else nullcontext():
        fit(doing(block, 100), run_dir="run", quiet=False)
    folder = re.search(r"The run was saved in (\S+) instead", capsys.readouterr().out)[1]
    assert summary_of(folder)["status"] == ("interrupted" if stops else "completed")
    assert log_of(folder, "metrics")[0]["step"] == 10
    assert fit(resume=folder).weights_sha256 == fit().weights_sha256


@pytest.mark.further
def test_no_way_to_resume_sends_the_user_to_another(capsys):
    whole = train(*VISION)
    for again in ["resume=run"], [*VISION, "resume=auto"]:
        Path("run/config.yaml").unlink()
        Path("run/summary.json").unlink()
        assert train(*again)["weights_sha256"] == whole["weights_sha256"]
    shutil.rmtree("run/checkpoints")
    Path("run/config.yaml").unlink()
    capsys.readouterr()
    for again in ["resume=run"], [*VISION, "resume=auto"], VISION:
        train(*again, code=2)
    (message,) = set(capsys.readouterr().err.splitlines())
    assert message.endswith("Remove it, or choose another folder.")


@pytest.mark.further
@pytest.mark.parametrize("name", ["${oc.env:HOME}", "a\\${x}"])
def test_a_folders_name_is_never_interpolated(name, monkeypatch, capsys):
    Path(name).mkdir()
    monkeypatch.chdir(name)
    helpers.class_folders("photos")
    Path("photos/red").rename("photos/${red}")
    options = *VISION, f"data.train={Path.cwd()}/photos", "data.valid=photos", "schedule=constant"
    options += "schedule.warmup_steps=0", "trainer.max_steps=4"
    whole = train(*options, "trainer.max_steps=8", folder=Path.cwd() / "whole")
    assert train(*options)["run_dir"] == str(Path.cwd() / "run")
    assert train("resume=run", "trainer.max_steps=8")["weights_sha256"] == whole["weights_sha256"]
    assert main(["evaluate", "run"]) == main(["evaluate", "run", f"{Path.cwd()}/photos"]) == 0
    assert "recall/${red}" in capsys.readouterr().out


def test_a_working_folder_that_hydra_cannot_parse_is_named(monkeypatch, capsys):
    Path("a${b").mkdir()
    monkeypatch.chdir("a${b")
    train(*VISION, code=2)
    assert f"Hydra cannot start in {Path.cwd()}" in capsys.readouterr().err


@pytest.mark.further
def test_escapes_in_names_reach_no_terminal_and_no_report(capsys):
    helpers.class_folders("photos")
    Path("photos/red").rename(evil := "photos/\x1b]0;red\x07\x9b2J")
    Path(evil, "0.JPG").write_text("")
    options = *VISION, "data.train=photos", "data.valid=photos", "trainer.max_steps=4"
    train(*options)
    train(*options, "heal.enabled=false", folder="failed", code=1)
    for command in (
        ["check", *options],
        ["evaluate", "run"],
        ["predict", "run", "photos"],
        ["report", "run"],
    ):
        main(command)
        shown = "".join(capsys.readouterr()) + Path("failed/postmortem/report.md").read_text()
        assert "x1b]0;red" in shown
        assert not set("\x1b\x07\x9b") & set(shown)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ["config.yaml", ".lock"])
def test_losing_one_file_costs_neither_the_folder_nor_the_best(name):
    options = {"valid": Blobs(16), "validate_every_steps": 10, "best_mode": "max"}
    run = fit(doing(Path("run", name).unlink, 100), run_dir="run", **options)
    assert (run.run_dir, run.best) == (str(Path("run").absolute()), fit(**options).best)
    assert "lost some files" in "".join(run.warnings)
    assert Path("run", name).exists() or name == ".lock"


def test_if_no_place_takes_the_last_save_the_run_stays_where_its_checkpoints_are(monkeypatch):
    def save(path, content, real=checkpoints.save_tensors):
        if content["state"]["step"] > 40:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, content)

    def stop():
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save_tensors", save)
    with pytest.raises(KeyboardInterrupt):
        fit(doing(stop, 100), run_dir="run", checkpoint_every_steps=20)
    assert "No space left" in summary_of("run")["error"]
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert not Path("run/.running").exists()
