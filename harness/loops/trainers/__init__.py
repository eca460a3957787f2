"""Other trainers' loops. Each has an `Adapter`, and hands its batches to a `TrainerLink`."""
