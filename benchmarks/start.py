"""The time from the command to the end of its first step, beside what torch itself needs."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.jobs import print_table

ROUNDS = 7
TORCH_ALONE = (
    "import torch; torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()); print('step 1/')"
)


def seconds_to_step_one(*arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        next(line for line in process.stdout if line.startswith("step 1/"))
        took = time.perf_counter() - start
        process.stdout.read()
    return took


def of_a_recipe(name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = f"recipe={name}", "trainer.max_steps=1", f"hydra.run.dir={folder}/run"
        return seconds_to_step_one("-m", "harness", "train", *options)


def main() -> None:
    rounds = [
        (seconds_to_step_one("-c", TORCH_ALONE), of_a_recipe("ctc_speech"), of_a_recipe("vision"))
        for _ in range(ROUNDS)
    ]
    header = "Importing torch, and an optimizer", "`ctc_speech`", "`vision`"
    print_table(header, [[f"{median(each):.1f} s" for each in zip(*rounds, strict=True)]])


if __name__ == "__main__":
    main()
