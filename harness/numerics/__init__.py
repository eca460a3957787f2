"""Precision, clipping, optimizers and losses. They work the same with healing on and off."""

from harness.numerics.ctc import CTC

CHECKED_LOSSES = (CTC,)
