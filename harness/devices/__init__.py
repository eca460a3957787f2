"""What differs on an accelerator: choosing it, copying to and from it, and losing it."""
