"""The Slurm template, with small scripts in the place of Slurm's commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.launching import ENVIRONMENT, free_port
from tests.distributed.scenarios import VISION
from tests.helpers import ROOT, summary_of

SLURM = {
    "srun": 'echo $$ > step.pid; echo "$1" > cpus; shift; exec "$@"',
    "scancel": 'kill -TERM "$(cat step.pid)"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > asked; fi',
}


@pytest.mark.further
def test_the_template_saves_and_requeues_at_the_time_limit():
    Path("bin").mkdir()
    for name, body in SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = os.pathsep.join(
        [str(Path("bin").absolute()), str(Path(sys.executable).parent), os.defpath]
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "here"}
    own = {
        "PATH": path,
        "SLURM_CPUS_PER_TASK": "32",
        "PROCESSES_PER_NODE": "1",
        "PORT": str(free_port()),
        "PYTHONUNBUFFERED": "1",
    }
    command = ["bash", ROOT / "scripts/train.sbatch", *VISION, "trainer.max_steps=100000"]
    environment = os.environ | ENVIRONMENT | job | own
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as script:
        next(line for line in script.stdout if b"samples/s" in line)
        script.send_signal(signal.SIGUSR1)
        script.stdout.read()
    assert Path("cpus").read_text() == "--cpus-per-task=32\n"
    summary = summary_of("runs/slurm/7")
    assert (summary["status"], Path("asked").read_text()) == ("interrupted", "requeue 7\n")
    assert Path(f"runs/slurm/7/checkpoints/step-{summary['steps']:08d}.pt").exists()
