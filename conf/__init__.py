"""Hydra finds these configs as a package, in a checkout and in a wheel alike."""
