"""Run under torchrun: the run folder goes, and later it takes no more checkpoints."""

import shutil
import sys
import time
from dataclasses import asdict
from pathlib import Path

from tests.distributed.launching import RANK, report
from tests.helpers import Blobs, fit


def accidents(event, record):
    if event == "train" and record["step"] in (30, 110):
        time.sleep(0.5)  # No checkpoint is being written then.
        shutil.rmtree("run" if record["step"] == 30 else "run/checkpoints")
        if record["step"] == 110:
            Path("run/checkpoints").touch()


def scenarios(shard):
    options = {"shard": shard, "valid": Blobs(16), "validate_every_steps": 40}
    yield "whole", asdict(fit(run_dir="whole", **options))
    troubled = fit(run_dir="run", callback=None if RANK else accidents, **options)
    yield "troubled", asdict(troubled)
    yield "resumed", asdict(fit(resume=troubled.run_dir, **options))


if __name__ == "__main__":
    report(scenarios(shard=sys.argv[1] != "ddp"))
