"""What the healer may do with a step. It leaves out the experiments and remedies that need more."""

from typing import NamedTuple


class Capabilities(NamedTuple):
    replay: bool = True  # Take earlier steps again.
    redo: bool = True  # Take the present step again.
    split: bool = True  # Compute a batch in parts.
    lower_lr: bool = True  # False if the step updates the weights without an optimizer.
    compare_losses: bool = True  # False if a lower loss is no better model: a GAN's, or none.
    shrink_batches: bool = True  # If not, another sample replaces one that is left out.
    return_nothing: bool = True  # False if the caller expects a value from every step.
    # False if a change that a replay does not reproduce may be a deliberate edit by the user's
    # loop.
    undo_any_change: bool = True
