"""What a step changes, and how that is kept: in memory, in checkpoints and in the run folder."""
