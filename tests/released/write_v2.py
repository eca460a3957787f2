"""Write v2/: what the release 74daf89 stored, and what that release itself made of it.

They stand for the runs on users' disks, so never write them again to make a test pass. Checksums
cover the paths in these files, so nothing can be replaced afterwards. To add one, work where these
three folders can be made, such as in a container, and commit only what is new:

    git clone . /release && git -C /release checkout 74daf89
    mkdir /program /runs && cp -r tests /program
    cd /program && PYTHONPATH=/release:/program python -P -m tests.released.write_v2

Write `sharded` on torch 2.14: on 2.16, that release never updates a sharded model.
It deletes the empty lock files, and takes the machine's name out of those of TensorBoard's files.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import harness
from tests.released import scenarios, scenarios_v2
from tests.released.scenarios import CURVES, TINY, new_model, outcome, read_log, run
from tests.released.scenarios_v2 import COMMANDS, OWN_MODEL, PROGRAMS, SHARDED, STOP_AT, V2

RELEASE, CHECKOUT, RUNS = "74daf89", Path("/release"), Path("/runs")


def stop_after(folder, step):
    """A context in which the run is told to stop at the first update after it has logged `step`."""

    def hook(*arguments):
        if any(row["step"] >= step for row in read_log(folder, "metrics")):
            signal.raise_signal(signal.SIGUSR1)

    return register_optimizer_step_post_hook(hook)


def in_two_processes(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, CHECKOUT / "train.py", *arguments], check=True)


def write_recipes():
    for recipe, command in COMMANDS.items():
        with stop_after(recipe, 20):
            run("train", *command, f"hydra.run.dir={recipe}", code=75)
    in_two_processes(*SHARDED, "hydra.run.dir=sharded")
    run("train", *OWN_MODEL, "trainer.max_steps=10", "hydra.run.dir=own_model")
    broken = "drill=nan_sample", "heal.enabled=false", "trainer.max_steps=20"
    run("train", *TINY["ctc_speech"], *broken, "hydra.run.dir=failed", code=1)


def write_both_releases():
    """This release has continued a run of the first, whose config it stores as it found it."""
    shutil.copytree(scenarios.V1 / "ctc_speech", "both_releases")
    shutil.rmtree("both_releases/tensorboard")
    run("train", "resume=both_releases", "trainer.max_steps=25")


def write_programs():
    with stop_after("fit", 40):
        scenarios_v2.fit(new_model())
    for program in (scenarios_v2.protect, scenarios_v2.guard):
        with suppress(KeyboardInterrupt):
            program(new_model(), STOP_AT)
    scenarios_v2.lightning(new_model(), epochs=4)
    scenarios_v2.transformers_trainer(new_model(), STOP_AT)


def extend_sharded():
    in_two_processes(f"resume={scenarios_v2.copy('sharded')}", "trainer.max_steps=20")
    return outcome("sharded")


def apart(scenario, *arguments):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return scenario(*arguments)


def write_results():
    results = {recipe: apart(scenarios_v2.resume_recipe, recipe) for recipe in COMMANDS}
    results |= {name: apart(scenarios_v2.resume_program, name) for name in PROGRAMS}
    results |= {name: apart(scenarios_v2.extend, name) for name in ("own_model", "both_releases")}
    results["sharded"] = apart(extend_sharded)
    results["loss_curves"] = {recipe: apart(scenarios.loss_curve, recipe) for recipe in CURVES}
    lines = (f" {json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    (V2 / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    same_code = ["git", "diff", "--quiet", RELEASE, "--", "harness", "recipes", "conf"]
    is_imported = Path(harness.__file__).is_relative_to(CHECKOUT)
    if not is_imported or subprocess.run(same_code, cwd=CHECKOUT).returncode:
        raise SystemExit(f"Put a checkout of {RELEASE} in {CHECKOUT}, and that on PYTHONPATH.")
    torch.set_num_threads(1)
    signal.signal(signal.SIGUSR1, lambda *arguments: None)  # `fit` raises it again, once saved.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=cache)
        with chdir(RUNS):
            write_recipes()
            write_both_releases()
            write_programs()
        for path in list(RUNS.rglob(".lock")):
            path.unlink()
        for path in list(RUNS.rglob("*.tfevents.*")):
            path.rename(path.with_name(path.name.replace(f".{socket.gethostname()}.", ".host.")))
        shutil.rmtree(V2, ignore_errors=True)
        shutil.copytree(RUNS, V2)
        write_results()


if __name__ == "__main__":
    main()
