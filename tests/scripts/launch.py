"""Write a script, and run it with `python` or with `harness run`."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests.helpers import HANG_S

SET_UP = """
import hashlib, math, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
Y = torch.arange(320) % 4
X = torch.randn(320, 8) + 2 * F.one_hot(Y, 8)
if "nan" in sys.argv:
    X[37, 3] = math.nan
loader = DataLoader(TensorDataset(X, Y), 16, shuffle=True)


def make(lr=1e-2):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    return model, torch.optim.Adam(model.parameters(), lr)


def show(model):
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    accuracy = (model.eval()(X).argmax(1) == Y).float().mean()
    print(hashlib.sha256(weights.numpy().tobytes()).hexdigest(), f"{accuracy:.2f}")
"""


def write(text, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(SET_UP + textwrap.dedent(text))


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=HANG_S, **options)


def harness_run(*arguments, **options):
    return python("-m", "harness", "run", *arguments, **options)


def as_without_us(*arguments, flags=("--run-dir", "run")):
    """The script has to print the same, and to exit alike. Returns what the harness said."""
    arguments = arguments or ["train.py"]
    plain, ours = python(*arguments), harness_run(*flags, *arguments)
    assert plain.stdout, plain.stderr
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode), ours.stderr
    return ours.stderr


def accuracy_in(process):
    assert process.returncode == 0, process.stderr
    return float(process.stdout.split()[-1])
