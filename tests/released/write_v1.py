"""Write v1/: run folders from the release e2b39bb, and what the release itself made of them.

They stand for the runs on users' disks, so never write them again to make a test pass. To add one,
run this against a checkout of the release, and commit only what is new:

    git worktree add ../release e2b39bb
    PYTHONPATH=../release python tests/released/write_v1.py

The release records absolute paths and the host's name, and has no setting against that. So `scrub`
replaces them afterwards, in text files, in checkpoints and in the names of TensorBoard's files.
It also deletes the empty lock files. Every other byte is the release's own.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir, suppress
from pathlib import Path

import scenarios
import torch
from scenarios import FINISHED, SWEEP, TINY, V1, new_model, points, read_json, read_log, run
from torch.optim.optimizer import register_optimizer_step_post_hook

import harness

RELEASE = "e2b39bb"
CHECKOUT = Path(harness.__file__).parent.parent


def stop_after(folder, step):
    """A context in which the run is told to stop at the first update after it has logged `step`."""

    def hook(*arguments):
        if any(row["step"] >= step for row in read_log(folder, "metrics")):
            signal.raise_signal(signal.SIGUSR1)

    return register_optimizer_step_post_hook(hook)


def write_interrupted():
    options = [
        *("trainer.max_steps=140", "trainer.validate_every_steps=50"),
        *("trainer.checkpoint_every_steps=20", "heal.snapshot_every_steps=10"),
        "drill.faults=[nan_gradient,fragile_op,memory_limit,unstable,nan_sample]",
        *("drill.at=0.3", "drill.share=0.006", "hydra.run.dir=interrupted"),
    ]
    with stop_after("interrupted", 110):
        run("train", *TINY["vision"], *options, code=75)


def write_finished():
    scenarios.write_photos()
    for recipe, arguments in FINISHED.items():
        length = "trainer.max_steps=20", "trainer.validate_every_steps=10"
        run("train", *arguments, *length, f"hydra.run.dir={recipe}")
    shutil.rmtree("photos")


def write_fit():
    def tracker(event, record):  # This leaves a warning in the run.
        raise ConnectionError("the tracker is down")

    with stop_after("fit", 120):
        scenarios.fit(new_model(), callback=tracker)


def write_sweep():
    """The first job finishes. The second is interrupted, at a step that depends on timing."""

    def stop_the_second_job():
        log = Path("sweep/1/metrics.jsonl")
        while not (log.exists() and log.stat().st_size):
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=stop_the_second_job, daemon=True).start()
    run("train", *SWEEP, code=75)
    assert read_json("sweep/1/summary.json")["steps"] < 20, "The signal came late. Try again."


def write_failed():
    options = "drill=nan_sample", "heal.enabled=false", "trainer.max_steps=20"
    run("train", *TINY["vision"], *options, "hydra.run.dir=failed", code=1)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    options = {"batch_size": 16, "heal": False, "device": "cpu", "run_dir": "failed_fit"}
    with suppress(harness.TrainingFailed):
        harness.fit(model, optimizer, scenarios.broken_loss, points(160, seed=0), **options)


def write_guard():
    model, data = new_model(), points(160, seed=0)
    data[7][0][2] = float("nan")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    loader = torch.utils.data.DataLoader(data, batch_size=16)
    with harness.Guard(model, optimizer, scenarios.plain_loss, loader, run_dir="guard") as guard:
        for _epoch in range(2):
            for _loss in guard:
                pass


def in_two_processes(argument):
    script = Path(__file__).with_name("two_processes.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, script, argument], check=True)


def write_two_processes():
    Path("two").mkdir()
    with chdir("two"):
        in_two_processes("start")


def resume_two_processes():
    shutil.copytree(V1 / "two/fit", "fit")
    in_two_processes("resume")
    return read_json("outcome.json")


def scrub(folder):
    neutral = {folder: "/runs", Path(__file__).parent: "/program", CHECKOUT: "/release"}
    longest_first = sorted(neutral, key=lambda path: -len(str(path)))

    def scrubbed(value):
        if isinstance(value, str):
            for path in longest_first:
                value = value.replace(str(path), neutral[path])
        elif isinstance(value, dict):
            value.update({key: scrubbed(item) for key, item in value.items()})
        elif isinstance(value, list | tuple):
            value = type(value)(map(scrubbed, value))
        return value

    for path in list(folder.rglob("*")):
        if path.name == ".lock":
            path.unlink()
        elif ".tfevents." in path.name:
            path.rename(path.with_name(path.name.replace(f".{socket.gethostname()}.", ".host.")))
        elif path.suffix in (".json", ".jsonl", ".yaml", ".md", ".csv", ".txt"):
            path.write_bytes(scrubbed(path.read_bytes().decode()).encode())
        elif path.suffix == ".pt" and any(bytes(old) in path.read_bytes() for old in neutral):
            content = scrubbed(torch.load(path, weights_only=True))
            with path.open("wb") as file:
                torch.save(content, file)


def apart(scenario, *arguments):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return scenario(*arguments)


def write_json(name, content):
    """With each innermost list or record on one line."""
    innermost = r"\[[^\[\]{}]*\]|\{[^\[\]{}]*\}"
    text = re.sub(innermost, lambda m: json.dumps(json.loads(m[0])), json.dumps(content, indent=1))
    (V1 / name).write_text(text + "\n")


def write_results():
    results = {
        "resume": apart(scenarios.resume),
        "resume_into_a_rollback": apart(scenarios.resume_into_a_rollback),
        "resume_fit": apart(scenarios.resume_fit, new_model()),
        "continue_sweep": apart(scenarios.continue_sweep),
    }
    for scenario in (scenarios.extend, scenarios.start_from, scenarios.predict):
        results[scenario.__name__] = {recipe: apart(scenario, recipe) for recipe in FINISHED}
    write_json("expected.json", results)
    write_json("two/expected.json", apart(resume_two_processes))
    write_json("loss_curves.json", {recipe: apart(scenarios.loss_curve, recipe) for recipe in TINY})


def main():
    same_code = ["git", "diff", "--quiet", RELEASE, "--", "harness", "recipes", "conf"]
    if subprocess.run(same_code, cwd=CHECKOUT).returncode:
        raise SystemExit(f"{CHECKOUT} is not {RELEASE}. Put a checkout of that on PYTHONPATH.")
    torch.set_num_threads(1)
    signal.signal(signal.SIGUSR1, lambda *arguments: None)  # `fit` raises it again, once saved.
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=f"{temporary}/cache")
        runs = Path(temporary, "runs").resolve()
        runs.mkdir()
        with chdir(runs):
            write_interrupted()
            write_finished()
            write_fit()
            write_sweep()
            write_failed()
            write_guard()
            write_two_processes()
        scrub(runs)
        shutil.rmtree(V1, ignore_errors=True)
        shutil.copytree(runs, V1)
        write_results()


if __name__ == "__main__":
    main()
