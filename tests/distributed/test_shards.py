"""A sharded run on two processes."""

from pathlib import Path

import pytest

from tests.distributed.launching import torchrun
from tests.helpers import ROOT, TINY_SPEECH, summary_of
from tests.recipes.packing import speech_shard


@pytest.mark.further
def test_a_rollback_and_a_kill_end_with_the_unbroken_runs_weights():
    for number in range(4):
        speech_shard(f"set/{number}.tar", range(20 * number, 20 * number + 20))
    options = *TINY_SPEECH, "data.train=set", "data.batch_size=4", "trainer.device=cpu"
    options += "trainer.max_steps=40", "trainer.checkpoint_every_steps=7", "resume=auto"
    assert torchrun(ROOT / "train.py", *options, "hydra.run.dir=unbroken") == [0]
    faults = "drill=nan_weight", "callback=tests.recipes.packing.kill_at_step_30", "data.workers=2"
    assert torchrun(ROOT / "train.py", *options, *faults, "hydra.run.dir=run", restarts=3) == [0]
    run = summary_of("run")
    assert Path("struck").exists() and set(run["incidents"]) == {"corrupt_state"}
    assert run["weights_sha256"] == summary_of("unbroken")["weights_sha256"]
