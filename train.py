"""Train a recipe: `python train.py recipe=ctc_speech optim.lr=1e-3`."""

import sys

from harness.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
