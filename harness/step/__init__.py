"""Running one step: the TrainModule interface, and the modules that implement it."""
