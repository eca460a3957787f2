"""The public names of the trainers that heal. Their code is in `loops/`."""
