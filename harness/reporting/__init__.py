"""Console, TensorBoard, logs and summary. Reporting only observes."""

import random
from importlib import import_module

# This import draws from Python's generator, which a user's script may have seeded by now.
_state = random.getstate()
import_module("rich.style")
random.setstate(_state)
