# One step's gradient is NaN, and fine when it is redone.
faults: [nan_gradient]
