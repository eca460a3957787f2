"""A PyTorch trainer that finds the cause of a fault, heals it, and says what it did.

The names in `__all__` are the public Python interface; see docs/python.md.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import BadSample, InputError, TrainingFailed

if TYPE_CHECKING:
    from harness.data.samples import Samples
    from harness.loops.guard import Guard
    from harness.loops.protect import protect
    from harness.numerics.ctc import ctc_loss
    from harness.postmortem.replay import replay
    from harness.reporting.summary import Summary
    from harness.tasks.recipe import Corpus, Recipe, Task
    from harness.tracing.explain import explain
    from harness.trainer.fit import fit

__version__ = "0.1.0"

__all__ = [
    "BadSample",
    "Corpus",
    "Guard",
    "InputError",
    "Recipe",
    "Samples",
    "Summary",
    "Task",
    "TrainingFailed",
    "ctc_loss",
    "explain",
    "fit",
    "protect",
    "replay",
]

# Importing torch takes seconds, which `harness --help` should not wait for.
_LAZY = {
    "fit": "trainer.fit",
    "Guard": "loops.guard",
    "protect": "loops.protect",
    "Corpus": "tasks.recipe",
    "Recipe": "tasks.recipe",
    "Task": "tasks.recipe",
    "Samples": "data.samples",
    "ctc_loss": "numerics.ctc",
    "replay": "postmortem.replay",
    "Summary": "reporting.summary",
    "explain": "tracing.explain",
}

# A wheel holds `conf/` and `recipes/` inside this package; a checkout holds them beside it.
# Either way they are `harness.conf` and `harness.recipes`.
if not (Path(__file__).parent / "recipes").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_LAZY[name]}"), name)
