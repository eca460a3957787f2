"""The `Trainer` of Transformers, with healing. docs/trainers.md has the details."""

from harness.errors import import_extra

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

from harness.loops.trainers.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
