"""Under torchrun: `start` leaves the folder `fit` as an interrupted run, and `resume` ends it."""

import json
import os
import signal
import sys
from pathlib import Path

import scenarios
import torch


def stop_late(event, record):
    if record.get("step", 0) >= 120:
        signal.raise_signal(signal.SIGUSR1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    signal.signal(signal.SIGUSR1, lambda *arguments: None)  # `fit` raises it again, once saved.
    model = scenarios.new_model()
    if sys.argv[1] == "start":
        scenarios.fit(model, callback=stop_late)
    else:
        scenarios.fit(model, resume=True, **dict.fromkeys(sys.argv[2:], True))
        if os.environ["RANK"] == "0":
            Path("outcome.json").write_text(json.dumps(scenarios.outcome("fit")))
