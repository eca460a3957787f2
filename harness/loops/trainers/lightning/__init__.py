"""Adapts the loop of Lightning's `Trainer`."""

import sys

from harness.errors import InputError

package = "lightning.pytorch"  # `pytorch_lightning` has the same code, but classes of its own.


def choose(name: str) -> None:
    """Choose which of Lightning's two packages to heal. Call it before importing the adapter."""
    global package
    if name != package and f"{__name__}.adapter" in sys.modules:
        raise InputError(f"This process already heals the trainers of {package}")
    package = name
