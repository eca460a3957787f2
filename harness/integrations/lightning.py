"""Lightning's `Trainer`, with healing. docs/trainers.md has the details."""

from harness.errors import import_extra

import_extra("lightning", "lightning")

from harness.loops.trainers.lightning.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
