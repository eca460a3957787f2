# One step is NaN for as long as the LR is not lowered.
faults: [unstable]
